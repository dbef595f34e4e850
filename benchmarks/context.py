"""Measures the time per decoded token, and the memory, as one sequence's context grows.

The context's pages are filled with random numbers, and only its last 512 tokens are prefilled.

python tests/make_model.py tests/configs/small-glm5-next.json glm
python benchmarks/context.py glm 2000 20000 200000
"""

import argparse
import os
import random
import statistics
import time

import numpy as np
from procfs import memory_mib

from stoker.contract.messages import Request
from stoker.contract.params import SamplingParams
from stoker.contract.settings import PAGE_TOKENS, Settings
from stoker.models.resolve import resolve
from stoker.schedule.cache.policy import Hit
from stoker.schedule.sequence import Sequence
from stoker.worker.loop import Worker

PREFILLED_TOKENS = 512


def pretend_prefilled(worker: Worker, sequence: Sequence) -> None:
    """Admits the sequence as if all but its last tokens had been computed."""
    runner = worker.executor.runner
    num_pages = max(0, len(sequence.tokens) - PREFILLED_TOKENS) // PAGE_TOKENS
    worker.scheduler.cache.admit(sequence, Hit(0, 0))
    worker.scheduler.running[sequence.id] = sequence
    sequence.num_computed_tokens = num_pages * PAGE_TOKENS
    runner.states.clear(sequence.state_slot)
    rng = np.random.default_rng(0)
    for buffer in runner.model.snapshot_buffers:  # These are all of the caches' pages, as bytes.
        for page in sequence.page_tables[0][:num_pages]:
            values = rng.standard_normal(buffer.shape[1] // 2, np.float32)
            buffer[page].view(np.uint16)[:] = values.view(np.uint32) >> 16  # bfloat16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("contexts", nargs="+", type=int)
    args = parser.parse_args()

    settings = Settings(model=args.model, dtype="bfloat16", enable_prefix_caching=False)
    worker = Worker.alone(settings, resolve(settings))
    vocabulary = range(worker.declaration.model.config.vocab_size)
    tokens = random.Random(0).choices(vocabulary, k=max(args.contexts))
    params = SamplingParams(max_tokens=200)
    print(f"{'context':>8}{'ms/token':>10}{'prefill/s':>11}{'memory MiB':>12}{'peak MiB':>10}")
    for context in sorted(args.contexts):
        prompt = tokens[:context]
        request = Request(
            id=0, tokens=prompt, prompt_length=context, params=params, seed=0, stop_tokens=[]
        )
        pretend_prefilled(worker, Sequence(request))
        decodes: list[float] = []
        prefills: list[float] = []
        while not worker.is_idle:
            began = time.perf_counter()
            report = worker.run(worker.schedule())
            seconds = time.perf_counter() - began
            (decodes if report.tokens == 1 else prefills).append(seconds / report.tokens)
        decode_ms = 1e3 * statistics.median(decodes)
        prefill_rate = 1 / prefills[0]
        memory = f"{memory_mib(os.getpid()):12.0f}{memory_mib(os.getpid(), 'VmHWM'):10.0f}"
        print(f"{context:8}{decode_ms:10.2f}{prefill_rate:11.0f}{memory}", flush=True)


if __name__ == "__main__":
    main()
