"""Speculates by prompt lookup, and reads from the metrics how many drafts were accepted."""

import argparse

from stoker import LLM, EngineArgs, SamplingParams
from stoker.v1.metrics.reader import Counter, Vector

PROMPT = "red green blue, " * 6


def main(args: argparse.Namespace) -> None:
    llm = LLM(**vars(args))
    (output,) = llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=48))
    print(f"Text: {output.outputs[0].text!r}")

    for metric in llm.get_metrics():
        if isinstance(metric, Counter) and metric.name.endswith("_tokens"):
            print(f"{metric.name}: {metric.value}")
        elif isinstance(metric, Vector):
            print(f"{metric.name}: {metric.values}")


if __name__ == "__main__":
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser(description=__doc__))
    parser.set_defaults(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        speculative_config={"method": "ngram", "num_speculative_tokens": 3},
        disable_log_stats=False,
    )
    main(parser.parse_args())
