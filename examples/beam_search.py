"""Finds the most likely continuations of a prompt."""

import argparse

from stoker import LLM, EngineArgs, TextPrompt
from stoker.sampling_params import BeamSearchParams


def main(args: argparse.Namespace) -> None:
    llm = LLM(**vars(args))
    prompts = [TextPrompt(prompt="The capital of France is")]
    (output,) = llm.beam_search(prompts, BeamSearchParams(beam_width=3, max_tokens=6))
    for sequence in output.sequences:
        print(f"Logprob: {sequence.cum_logprob:.4f}")
        print(f"Text: {sequence.text!r}")


if __name__ == "__main__":
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser(description=__doc__))
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    main(parser.parse_args())
