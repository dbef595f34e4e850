"""Ranks documents by how well they answer a query."""

import argparse

from stoker import LLM, EngineArgs

QUERY = "What is the capital of France?"
DOCUMENTS = ["Cats sleep all day.", "Paris is the capital of France."]


def main(args: argparse.Namespace) -> None:
    llm = LLM(**vars(args))
    scores = [output.outputs.score for output in llm.score(QUERY, DOCUMENTS)]
    print(f"Query: {QUERY!r}")
    for score, document in sorted(zip(scores, DOCUMENTS, strict=True), reverse=True):
        print(f"Score: {score:.5f}")
        print(f"Document: {document!r}")


if __name__ == "__main__":
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser(description=__doc__))
    parser.set_defaults(model="cross-encoder/ms-marco-MiniLM-L6-v2", runner="pooling")
    main(parser.parse_args())
