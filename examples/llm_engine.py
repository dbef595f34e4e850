"""Drives the engine step by step, and adds a request at each step."""

import argparse

from stoker import EngineArgs, LLMEngine, SamplingParams

REQUESTS = {
    "greedy": ("The capital of France is", SamplingParams(temperature=0, max_tokens=12)),
    "sampled": ("Once upon a time", SamplingParams(n=2, temperature=0.8, seed=1)),
}


def main(args: argparse.Namespace) -> None:
    engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(args))
    waiting = list(REQUESTS.items())
    while waiting or engine.has_unfinished_requests():
        if waiting:
            request_id, (prompt, params) = waiting.pop(0)
            engine.add_request(request_id, prompt, params)
        for output in engine.step():
            if output.finished:
                print(f"{output.request_id}: {[choice.text for choice in output.outputs]!r}")


if __name__ == "__main__":
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser(description=__doc__))
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    main(parser.parse_args())
