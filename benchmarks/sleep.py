"""Measures the resident memory that each level of sleep frees on a CPU, and how long it takes.

python benchmarks/sleep.py MODEL [stoker serve's flags]

The KV cache is filled first, so give it a size that fills quickly: --kv-cache-memory-bytes 128M.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from typing import Any

import httpx2
from launch import launch
from procfs import memory_mib, process_tree

MIB = 1 << 20
PROMPT_TOKENS = 256
PROBE = {"prompt": "Once upon a time", "max_tokens": 16, "seed": 0, "logprobs": 1}


def post(http: httpx2.Client, path: str, body: dict[str, Any] | None = None) -> Any:
    return http.post(path, json=body).raise_for_status().json()


def seconds_to_post(http: httpx2.Client, path: str) -> float:
    began = time.perf_counter()
    post(http, path)
    return time.perf_counter() - began


def fill_cache(http: httpx2.Client, num_tokens: int) -> None:
    """A page takes memory only once it has been written."""
    for _ in range(num_tokens // PROMPT_TOKENS + 1):
        prompt = random.choices(range(10, 200), k=PROMPT_TOKENS)
        post(http, "/v1/completions", {"prompt": prompt, "max_tokens": 1})


def workers_mib(front_pid: int) -> float:
    return sum(map(memory_mib, process_tree(front_pid)[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    args, flags = parser.parse_known_args()
    command = [sys.executable, "-m", "stoker", "plan", args.model, "--json", *flags]
    plan = json.loads(subprocess.check_output(command))
    cache_mib = sum(rank["cache"] for rank in plan["ranks"]) / MIB
    weights_mib = sum(rank["resident_weights"] for rank in plan["ranks"]) / MIB

    print("| Level | Awake | Asleep | Freed | Promised | Share | Sleep | Wake | Same bits |")
    print("|---|---|---|---|---|---|---|---|---|")
    with launch(args.model, "--enable-control-routes", *flags) as (http, pid):
        before = post(http, "/v1/completions", PROBE)["choices"]
        for level, promised in ((1, cache_mib), (2, cache_mib + weights_mib)):
            fill_cache(http, plan["cache_tokens"])
            awake = workers_mib(pid)
            sleep_seconds = seconds_to_post(http, f"/sleep?level={level}")
            asleep = workers_mib(pid)
            wake_seconds = seconds_to_post(http, "/wake_up")
            is_same = post(http, "/v1/completions", PROBE)["choices"] == before
            sizes = " | ".join(
                f"{mib:.0f} MiB" for mib in (awake, asleep, awake - asleep, promised)
            )
            print(
                f"| {level} | {sizes} | {(awake - asleep) / promised:.0%} | {sleep_seconds:.2f} s "
                f"| {wake_seconds:.2f} s | {'yes' if is_same else 'NO'} |"
            )


if __name__ == "__main__":
    main()
