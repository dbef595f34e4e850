"""Answers one prompt with the base model and with each LoRA adapter, all in one batch."""

import argparse

from stoker import LLM, EngineArgs, SamplingParams
from stoker.lora.request import LoRARequest

PROMPT = "The capital of France is"


def main(args: argparse.Namespace) -> None:
    args.max_loras = len(args.adapters)
    llm = LLM.from_engine_args(EngineArgs.from_cli_args(args))
    requests: list[LoRARequest | None] = [None]
    for number, path in enumerate(args.adapters, start=1):
        requests.append(LoRARequest(f"adapter-{number}", number, path))

    params = SamplingParams(temperature=0, max_tokens=12)
    for output in llm.generate([PROMPT] * len(requests), params, lora_request=requests):
        name = output.lora_request.lora_name if output.lora_request else "base"
        print(f"{name}: {output.outputs[0].text!r}")


if __name__ == "__main__":
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("adapters", nargs="+", help="folders or Hub ids of adapters for the model")
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct", enable_lora=True)
    main(parser.parse_args())
