"""Streams the replies to several prompts at once."""

import argparse
import asyncio

from stoker import AsyncEngineArgs, SamplingParams
from stoker.sampling_params import RequestOutputKind
from stoker.utils import random_uuid
from stoker.v1.engine.async_llm import AsyncLLM

PROMPTS = ["The capital of France is", "One, two, three,"]


async def stream(engine: AsyncLLM, prompt: str) -> None:
    params = SamplingParams(temperature=0, max_tokens=12, output_kind=RequestOutputKind.DELTA)
    async for output in engine.generate(prompt, params, request_id=random_uuid()):
        print(f"Piece: {(prompt, output.outputs[0].text)!r}", flush=True)


async def main(args: argparse.Namespace) -> None:
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs.from_cli_args(args))
    try:
        await asyncio.gather(*(stream(engine, prompt) for prompt in PROMPTS))
    finally:
        engine.shutdown()


if __name__ == "__main__":
    parser = AsyncEngineArgs.add_cli_args(argparse.ArgumentParser(description=__doc__))
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    asyncio.run(main(parser.parse_args()))
