"""Gives the probability of each class for a few texts. --model names a classifier."""

import argparse

from stoker import LLM, EngineArgs

TEXTS = ["What a wonderful film.", "I want my money back."]


def main(args: argparse.Namespace) -> None:
    llm = LLM(**vars(args))
    for text, output in zip(TEXTS, llm.classify(TEXTS), strict=True):
        print(f"Text: {text!r}")
        print(f"Probabilities: {output.outputs.probs}")


if __name__ == "__main__":
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser(description=__doc__))
    parser.set_defaults(runner="pooling")
    main(parser.parse_args())
