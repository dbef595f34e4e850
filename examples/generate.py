"""Completes a few prompts in one batch."""

import argparse

from stoker import LLM, EngineArgs, SamplingParams

PROMPTS = ["The capital of France is", "One, two, three,", "Water boils at"]


def main(args: argparse.Namespace) -> None:
    llm = LLM(**vars(args))

    for output in llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=12)):
        print(f"Prompt: {output.prompt!r}")
        print(f"Text: {output.outputs[0].text!r}")


if __name__ == "__main__":
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser(description=__doc__))
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    main(parser.parse_args())
