"""Asks twice about one table. The second prompt finds the table in the prefix cache."""

import argparse

from stoker import LLM, EngineArgs, SamplingParams

TABLE = "".join(f"The square of {number} is {number**2}.\n" for number in range(12))


def main(args: argparse.Namespace) -> None:
    llm = LLM(**vars(args))
    params = SamplingParams(temperature=0, max_tokens=8)

    def ask(question: str) -> None:
        (output,) = llm.generate(TABLE + question, params, use_tqdm=False)
        print(f"Cached tokens: {output.num_cached_tokens}")
        print(f"Text: {output.outputs[0].text!r}")

    ask("The square of 7 is")
    ask("The square of 9 is")
    llm.reset_prefix_cache()
    ask("The square of 9 is")


if __name__ == "__main__":
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser(description=__doc__))
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    main(parser.parse_args())
