"""Time per decoded token, and memory, as one sequence's context grows. The prompt is prefilled.

python tests/make_model.py tests/configs/small-glm5-next.json glm
python benchmarks/context.py glm 2000 20000 200000
"""

import argparse
import random
import re
import statistics
import time
from pathlib import Path

from stoker.contract.messages import Planned, Request, Submit
from stoker.contract.params import SamplingParams
from stoker.contract.settings import Settings
from stoker.models.config import read_config
from stoker.weights.hub import locate
from stoker.worker.core import Worker


def mebibytes(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) / 1024 if found else float("nan")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("contexts", nargs="+", type=int)
    parser.add_argument("--kv-cache-dtype", default="auto")
    args = parser.parse_args()

    messages: list[object] = []
    settings = Settings(model=args.model, kv_cache_dtype=args.kv_cache_dtype)
    worker = Worker(settings, locate(args.model, read_config), messages.append)
    plan = messages[0]
    assert isinstance(plan, Planned)
    tokens = random.Random(0).choices(range(plan.vocab_size), k=max(args.contexts))
    params = SamplingParams(max_tokens=200)
    print(f"{'context':>8}{'ms/token':>10}{'prefill/s':>11}{'memory MiB':>12}{'peak MiB':>10}")
    for context in sorted(args.contexts):  # each prompt extends the one before, which is cached
        worker.handle(Submit(Request(0, tokens[:context], context, params, 0, [])))
        decodes: list[float] = []
        prefills: list[float] = []
        while not worker.scheduler.idle:
            began = time.perf_counter()
            report = worker.run(worker.scheduler.plan())
            seconds = time.perf_counter() - began
            (decodes if report.tokens == 1 else prefills).append(seconds / report.tokens)
        decode, prefill = statistics.median(decodes), statistics.median(prefills[-5:])
        memory = f"{mebibytes('VmRSS'):12.0f}{mebibytes('VmHWM'):10.0f}"
        print(f"{context:8}{1e3 * decode:10.2f}{1 / prefill:11.0f}{memory}", flush=True)


if __name__ == "__main__":
    main()
