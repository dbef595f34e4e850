"""Measures a text's perplexity, and lists the most likely tokens after it."""

import argparse
import math

from stoker import LLM, EngineArgs, SamplingParams

TEXT = "The capital of France is"


def main(args: argparse.Namespace) -> None:
    llm = LLM(**vars(args))
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=3, prompt_logprobs=0)
    (output,) = llm.generate(TEXT, params)

    # The first token has no logprob, since nothing comes before it.
    positions = zip(output.prompt_token_ids, output.prompt_logprobs or [], strict=True)
    logprobs = [table[token].logprob for token, table in positions if table]
    print(f"Perplexity: {math.exp(-sum(logprobs) / len(logprobs)):.3f}")

    (alternatives,) = output.outputs[0].logprobs or []
    for token, entry in alternatives.items():
        print(f"Next: {(token, entry.decoded_token, round(entry.logprob, 4))!r}")


if __name__ == "__main__":
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser(description=__doc__))
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    main(parser.parse_args())
