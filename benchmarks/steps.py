"""Time single steps of a model in this process, without HTTP: the tool for tuning kernels.

python benchmarks/steps.py HuggingFaceTB/SmolLM2-360M-Instruct
"""

import argparse
import itertools
import random
import statistics
import time
from array import array
from collections.abc import Iterator

from stoker.contract.messages import Capacity, Request
from stoker.contract.params import SamplingParams
from stoker.contract.settings import PAGE_TOKENS, Settings
from stoker.models.resolve import resolve
from stoker.schedule.scheduler import Chunk
from stoker.schedule.sequence import Sequence
from stoker.worker.loop import Worker

# name: sequences, tokens already cached in each, new tokens in each
SHAPES = {
    "decode": (1, 64, 1),
    "decode-4": (4, 1200, 1),
    "decode-16": (16, 128, 1),
    "depth": (1, 6000, 1),
    "prefill": (1, 0, 512),
    "prefill-deep": (1, 1536, 512),
}


def make_chunk(slot: int, cached: int, new: int, vocabulary: int, pages: Iterator[int]) -> Chunk:
    tokens = random.choices(range(vocabulary), k=cached + new)
    params = SamplingParams(temperature=0, max_tokens=None)
    sequence = Sequence(Request(0, tokens, len(tokens), params, 0, []))
    sequence.pages = array("i", itertools.islice(pages, len(tokens) // PAGE_TOKENS + 1))
    sequence.slot = slot
    return Chunk(sequence, cached, cached + new)


def time_step(worker: Worker, chunks: list[Chunk], vocabulary: int, seconds: float) -> list[float]:
    # Computing each page's first token commits its memory, which is all that timing needs.
    for sequence, cached, _ in chunks:
        firsts = [Chunk(sequence, start, start + 1) for start in range(0, cached, PAGE_TOKENS)]
        for group in range(0, len(firsts), 128):
            worker.runner.run(firsts[group : group + 128])
    times: list[float] = []
    while sum(times) < seconds or len(times) < 3:
        began = time.perf_counter()
        if worker.profile:
            worker.profile.begin_step()
        worker.runner.run(chunks)
        times.append(time.perf_counter() - began)
        if worker.profile:
            worker.profile.end_step(sum(end - start for _, start, end in chunks), idle=False)
        for sequence, start, end in chunks:  # new tokens each time, which choose new experts
            fresh = random.choices(range(vocabulary), k=end - start)
            sequence.tokens[start:] = array("i", fresh)
    if worker.profile:
        worker.profile.end_step(0, idle=True)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    for flag in ("--dtype", "--quantization", "--kv-cache-dtype"):
        parser.add_argument(flag, default="auto")
    parser.add_argument("--seconds", type=float, default=2, help="to spend on each shape")
    parser.add_argument("--profile", action="store_true", help="also print each op's share")
    args = parser.parse_args()

    messages: list[object] = []
    formats = {name: getattr(args, name) for name in ("dtype", "quantization", "kv_cache_dtype")}
    settings = Settings(model=args.model, enable_step_profile=args.profile, **formats)
    worker = Worker(settings, resolve(settings), messages.append)
    plan = messages[0]
    assert isinstance(plan, Capacity)
    print(f"{plan.backend}, {plan.dtype}\n{'':14}{'median ms':>10}{'best ms':>10}{'tokens/s':>10}")
    for name in args.shapes:
        sequences, cached, new = SHAPES[name]
        pages = itertools.count()
        chunks = [make_chunk(n, cached, new, plan.vocab_size, pages) for n in range(sequences)]
        times = time_step(worker, chunks, plan.vocab_size, args.seconds)
        median = statistics.median(times)
        print(
            f"{name:14}{1e3 * median:10.2f}{1e3 * min(times):10.2f}{sequences * new / median:10.1f}"
        )


if __name__ == "__main__":
    main()
