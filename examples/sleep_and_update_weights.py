"""Frees the model's memory for a trainer, and wakes it with the trainer's new weights."""

import argparse

from stoker import LLM, EngineArgs, SamplingParams

PROMPT = "The capital of France is"


def main(args: argparse.Namespace) -> None:
    llm = LLM.from_engine_args(EngineArgs.from_cli_args(args))
    params = SamplingParams(temperature=0, max_tokens=12)
    print(f"Before: {llm.generate(PROMPT, params)[0].outputs[0].text!r}")

    llm.sleep(level=2)
    print(f"Sleeping: {llm.is_sleeping()}")

    # A trainer would run here, and save its weights.
    llm.wake_up(tags=["weights"])
    llm.update_weights(args.checkpoint)
    llm.wake_up(tags=["kv_cache"])
    print(f"After: {llm.generate(PROMPT, params)[0].outputs[0].text!r}")


if __name__ == "__main__":
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("checkpoint", help="a folder with new weights for the model")
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct", enable_sleep_mode=True)
    main(parser.parse_args())
