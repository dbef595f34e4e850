"""Time per decoded token, and memory, as one sequence's context grows.

The context's pages are filled with random numbers, and only its last 512 tokens are prefilled.

python tests/make_model.py tests/configs/small-glm5-next.json glm
python benchmarks/context.py glm 2000 20000 200000
"""

import argparse
import random
import re
import statistics
import time
from pathlib import Path

import numpy as np

from stoker.contract.messages import Capacity, Request
from stoker.contract.params import SamplingParams
from stoker.contract.settings import PAGE_TOKENS, Settings
from stoker.models.resolve import resolve
from stoker.schedule.sequence import Sequence
from stoker.worker.loop import Worker

PREFILLED = 512


def mebibytes(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) / 1024 if found else float("nan")


def pretend_prefilled(worker: Worker, sequence: Sequence) -> None:
    scheduler, states, rng = worker.scheduler, worker.stage.states, np.random.default_rng(0)
    sequence.planned = max(0, len(sequence.tokens) - PREFILLED) // PAGE_TOKENS * PAGE_TOKENS
    sequence.pages.extend(scheduler.pool.acquire([], sequence.planned // PAGE_TOKENS) or ())
    sequence.slot, scheduler.running[0] = scheduler.free_slots.pop(), sequence
    states.clear(sequence.slot)
    for buffer in states._buffers:
        for page in sequence.pages:
            values = rng.standard_normal(2 * buffer.shape[1], np.float32)
            buffer[page].view(np.uint16)[:] = values.view(np.uint32) >> 16  # bfloat16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("contexts", nargs="+", type=int)
    args = parser.parse_args()

    messages: list[object] = []
    settings = Settings(model=args.model, dtype="bfloat16", enable_prefix_caching=False)
    worker = Worker(settings, resolve(settings), messages.append)
    plan = messages[0]
    assert isinstance(plan, Capacity)
    tokens = random.Random(0).choices(range(plan.vocab_size), k=max(args.contexts))
    params = SamplingParams(max_tokens=200)
    print(f"{'context':>8}{'ms/token':>10}{'prefill/s':>11}{'memory MiB':>12}{'peak MiB':>10}")
    for context in sorted(args.contexts):
        pretend_prefilled(worker, Sequence(Request(0, tokens[:context], context, params, 0, [])))
        decodes: list[float] = []
        prefills: list[float] = []
        while not worker.scheduler.idle:
            began = time.perf_counter()
            report = worker.run(worker.scheduler.plan())
            seconds = time.perf_counter() - began
            (decodes if report.tokens == 1 else prefills).append(seconds / report.tokens)
        decode, prefill = statistics.median(decodes), prefills[0]
        memory = f"{mebibytes('VmRSS'):12.0f}{mebibytes('VmHWM'):10.0f}"
        print(f"{context:8}{1e3 * decode:10.2f}{1 / prefill:11.0f}{memory}", flush=True)


if __name__ == "__main__":
    main()
