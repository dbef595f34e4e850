"""Embeds a few texts."""

import argparse

from stoker import LLM, EngineArgs

TEXTS = ["Paris is the capital of France.", "Cats sleep all day."]


def main(args: argparse.Namespace) -> None:
    llm = LLM(**vars(args))
    for text, output in zip(TEXTS, llm.embed(TEXTS), strict=True):
        print(f"Text: {text!r}")
        print(f"Embedding starts: {output.outputs.embedding[:4]}")


if __name__ == "__main__":
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser(description=__doc__))
    parser.set_defaults(model="sentence-transformers/all-MiniLM-L6-v2", runner="pooling")
    main(parser.parse_args())
