"""Times single steps of a model in this process, without HTTP. Use it to tune kernels.

python benchmarks/steps.py HuggingFaceTB/SmolLM2-360M-Instruct
"""

import argparse
import random
import statistics
import time
from array import array
from typing import NamedTuple

from stoker.contract.messages import Capacity, Request
from stoker.contract.params import SamplingParams
from stoker.contract.settings import PAGE_TOKENS, Settings
from stoker.models.resolve import resolve
from stoker.schedule.plan import Chunk
from stoker.schedule.sequence import Sequence
from stoker.worker.loop import Worker


class Shape(NamedTuple):
    num_sequences: int
    num_cached_tokens: int  # in each sequence
    num_new_tokens: int  # in each sequence


SHAPES = {
    "decode": Shape(1, 64, 1),
    "decode-4": Shape(4, 1200, 1),
    "decode-16": Shape(16, 128, 1),
    "depth": Shape(1, 6000, 1),
    "prefill": Shape(1, 0, 512),
    "prefill-deep": Shape(1, 1536, 512),
}


def make_chunks(worker: Worker, shape: Shape) -> list[Chunk]:
    """Returns a step of random tokens. Its pages and slots are taken without the scheduler."""
    vocabulary = range(worker.declaration.model.config.vocab_size)
    length = shape.num_cached_tokens + shape.num_new_tokens
    pages_each = length // PAGE_TOKENS + 1
    params = SamplingParams(temperature=0, max_tokens=None)
    chunks = []
    for slot in range(shape.num_sequences):
        tokens = random.choices(vocabulary, k=length)
        request = Request(
            id=0, tokens=tokens, prompt_length=length, params=params, seed=0, stop_tokens=[]
        )
        sequence = Sequence(request)
        pages = range(slot * pages_each, (slot + 1) * pages_each)
        sequence.page_tables = [array("i", pages) for _ in worker.scheduler.cache.pools]
        sequence.state_slot = slot
        chunks.append(Chunk(sequence, shape.num_cached_tokens, length))
    return chunks


def time_step(worker: Worker, chunks: list[Chunk], *, seconds: float) -> list[float]:
    """Repeats the step for `seconds` and at least three times, and returns each run's seconds."""
    vocabulary = range(worker.declaration.model.config.vocab_size)
    # Computing each page's first token commits its memory, which is all that timing needs.
    for sequence, cached, _ in chunks:
        firsts = [Chunk(sequence, start, start + 1) for start in range(0, cached, PAGE_TOKENS)]
        for group in range(0, len(firsts), 128):
            worker.driver.run(firsts[group : group + 128])
    times: list[float] = []
    while sum(times) < seconds or len(times) < 3:
        began = time.perf_counter()
        if worker.profile:
            worker.profile.begin_step()
        worker.driver.run(chunks)
        times.append(time.perf_counter() - began)
        if worker.profile:
            worker.profile.end_step(sum(end - start for _, start, end in chunks), idle=False)
        for sequence, start, end in chunks:  # New tokens each time choose new experts.
            sequence.tokens[start:] = array("i", random.choices(vocabulary, k=end - start))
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
    worker = Worker.alone(settings, resolve(settings), messages.append)
    capacity = next(message for message in messages if isinstance(message, Capacity))
    print(f"{capacity.backend}, {capacity.dtype}")
    print(f"{'':14}{'median ms':>10}{'best ms':>10}{'tokens/s':>10}")
    for name in args.shapes:
        shape = SHAPES[name]
        times = time_step(worker, make_chunks(worker, shape), seconds=args.seconds)
        median = statistics.median(times)
        rate = shape.num_sequences * shape.num_new_tokens / median
        print(f"{name:14}{1e3 * median:10.2f}{1e3 * min(times):10.2f}{rate:10.1f}")


if __name__ == "__main__":
    main()
