"""Answers two conversations, starting from the model's own sampling defaults."""

import argparse

from stoker import LLM, EngineArgs

SYSTEM = {"role": "system", "content": "Answer briefly."}
QUESTIONS = ["What is the capital of France?", "Name a blue fruit."]


def main(args: argparse.Namespace) -> None:
    llm = LLM(**vars(args))
    params = llm.get_default_sampling_params()
    params.temperature = 0
    params.max_tokens = 24

    conversations = [[SYSTEM, {"role": "user", "content": question}] for question in QUESTIONS]
    for output in llm.chat(conversations, params, use_tqdm=False):
        print(f"Prompt: {output.prompt!r}")
        print(f"Text: {output.outputs[0].text!r}")


if __name__ == "__main__":
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser(description=__doc__))
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    main(parser.parse_args())
