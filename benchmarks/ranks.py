"""Compares the memory, KV cache size and speed of several parallel layouts of one model.

python benchmarks/ranks.py ibm-granite/granite-3.1-1b-a400m-instruct tensor=1 tensor=2
python benchmarks/ranks.py glm tensor=2 tensor=2,decode_context=2 --rounds 0

All the layouts are loaded at once and take turns, so that they see the same noise.
"""

import argparse
import contextlib
import os
import random
import re
import statistics
import time

from procfs import main_thread_children, memory_mib

from stoker import LLM, SamplingParams

PREFILL_TOKENS = 512
DECODE_TOKENS = 64
COLUMNS = ("weights MiB", "resident MiB", "peak MiB", "cache tokens", "decode/s", "prefill/s")


def load(model: str, layout: str, quantization: str) -> LLM:
    """Starts the model with a layout such as "tensor=2,pipeline=2"."""
    pairs = re.findall(r"(\w+)=(\d+)", layout)
    sizes = {f"{kind}_parallel_size": int(size) for kind, size in pairs}
    return LLM(model, quantization=quantization, kv_cache_memory_bytes=256 * 2**20, **sizes)


def memory_figures(llm: LLM, worker_pids: set[int]) -> list[float]:
    """Returns the first four columns. The resident and peak sizes are the largest rank's."""
    capacity = llm._engine.capacity
    return [
        capacity.weight_bytes / 2**20,
        max(memory_mib(pid, "VmRSS") for pid in worker_pids),
        max(memory_mib(pid, "VmHWM") for pid in worker_pids),
        capacity.pages * llm._engine.settings.page_tokens,
    ]


def tokens_per_second(llm: LLM, *, prompt_len: int, output_len: int) -> float:
    """Times one request, and counts the prompt's tokens or the reply's, whichever are more."""
    prompt = random.choices(range(llm._engine.capacity.vocab_size), k=prompt_len)
    start = time.perf_counter()
    llm.generate([prompt], SamplingParams(max_tokens=output_len, ignore_eos=True), use_tqdm=False)
    return max(prompt_len, output_len) / (time.perf_counter() - start)


def median_rates(
    llms: dict[str, LLM], *, prompt_len: int, output_len: int, num_rounds: int
) -> dict[str, float]:
    rates: dict[str, list[float]] = {layout: [] for layout in llms}
    for _ in range(num_rounds):
        for layout, llm in llms.items():
            rate = tokens_per_second(llm, prompt_len=prompt_len, output_len=output_len)
            rates[layout].append(rate)
    return {layout: statistics.median(samples) for layout, samples in rates.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("layouts", nargs="+", help="such as tensor=2,pipeline=2")
    parser.add_argument("--rounds", type=int, default=5, help="0 measures only memory")
    parser.add_argument("--quantization", default="auto")
    args = parser.parse_args()

    llms: dict[str, LLM] = {}
    rows: dict[str, list[float]] = {}
    with contextlib.ExitStack() as stack:
        for layout in args.layouts:
            other_pids = main_thread_children(os.getpid())
            llms[layout] = stack.enter_context(load(args.model, layout, args.quantization))
            worker_pids = main_thread_children(os.getpid()) - other_pids
            rows[layout] = memory_figures(llms[layout], worker_pids)
        if rounds := args.rounds:
            decode = median_rates(llms, prompt_len=1, output_len=DECODE_TOKENS, num_rounds=rounds)
            prefill = median_rates(llms, prompt_len=PREFILL_TOKENS, output_len=1, num_rounds=rounds)
            for layout, row in rows.items():
                row += [decode[layout], prefill[layout]]
    print(f"{'each rank of':28}" + "".join(f"{name:>14}" for name in COLUMNS))
    for layout, row in rows.items():
        print(f"{layout:28}" + "".join(f"{figure:14.1f}" for figure in row))


if __name__ == "__main__":
    main()
