"""Memory, cache size and speed of several layouts of one model, taking turns.

python benchmarks/ranks.py ibm-granite/granite-3.1-1b-a400m-instruct tensor=1 tensor=2
python benchmarks/ranks.py glm tensor=2 tensor=2,decode_context=2 --rounds 0
"""

import argparse
import contextlib
import os
import random
import re
import statistics
import time
from pathlib import Path

from stoker import LLM, SamplingParams

PROMPT_TOKENS, NEW_TOKENS = 512, 64


def workers() -> set[int]:
    return {*map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_text().split())}


def mebibytes(pids: set[int], field: str) -> float:
    """Of the largest."""
    texts = [Path(f"/proc/{pid}/status").read_text() for pid in pids]
    return max(int(re.findall(rf"{field}:\s*(\d+)", text)[0]) for text in texts) / 1024


def rate(llm: LLM, prompt_tokens: int, new_tokens: int) -> float:
    prompt = random.choices(range(llm._engine.capacity.vocab_size), k=prompt_tokens)
    began = time.perf_counter()
    llm.generate([prompt], SamplingParams(max_tokens=new_tokens, ignore_eos=True), use_tqdm=False)
    return max(prompt_tokens, new_tokens) / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("layouts", nargs="+", help="such as tensor=2,pipeline=2")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quantization", default="auto")
    args = parser.parse_args()

    with contextlib.ExitStack() as cleanup:
        running, rows = {}, {}
        for layout in args.layouts:
            sizes = {
                f"{way}_parallel_size": int(n) for way, n in re.findall(r"(\w+)=(\d+)", layout)
            }
            before = workers()
            llm = LLM(
                args.model, quantization=args.quantization, kv_cache_memory_bytes=1 << 28, **sizes
            )
            running[layout] = cleanup.enter_context(llm)
            plan, ranks = llm._engine.capacity, workers() - before
            rows[layout] = [plan.weight_bytes / 2**20, mebibytes(ranks, "VmRSS")]
            rows[layout] += mebibytes(ranks, "VmHWM"), plan.pages * llm._engine.settings.page_tokens
        for shape in ((1, NEW_TOKENS), (PROMPT_TOKENS, 1)) * bool(args.rounds):
            rounds = [[rate(llm, *shape) for llm in running.values()] for _ in range(args.rounds)]
            for row, rates in zip(rows.values(), zip(*rounds, strict=True), strict=True):
                row.append(statistics.median(rates))
    names = "weights MiB", "resident MiB", "peak MiB", "cache tokens", "decode/s", "prefill/s"
    print(f"{'each rank of':28}" + "".join(f"{name:>14}" for name in names))
    for layout, row in rows.items():
        print(f"{layout:28}" + "".join(f"{figure:14.1f}" for figure in row))


if __name__ == "__main__":
    main()
