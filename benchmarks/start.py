"""Measures what the weight cache does to a start, to a crash's pause and to decoding.

    python benchmarks/start.py MODEL [stoker serve's flags]

Each round starts a server without the cache, one with an empty cache, and one with the cache that
the second has filled. The checkpoint and the entry are in the operating system's page cache.
"""

import argparse
import statistics
import tempfile
import time
from typing import NamedTuple

import httpx2
from launch import launch
from recovery import time_pause, time_prefill, token_times

PROMPT_TOKENS = 16
DECODED_TOKENS = 64


class Round(NamedTuple):
    start: float  # seconds from the launch to the first token
    pause: float  # the longest gap in a stream whose worker is killed, in seconds
    decode: float  # tokens/s of one stream


def decode_rate(http: httpx2.Client) -> float:
    times = list(token_times(http, prompt_len=PROMPT_TOKENS, max_tokens=DECODED_TOKENS))
    return (len(times) - 1) / (times[-1] - times[0])


def measure(model: str, flags: list[str], cache_folder: str) -> Round:
    """The rate is measured once the cache is written, so a first start's crash finds it warm."""
    began = time.perf_counter()
    start = 0.0

    def time_first_token(http: httpx2.Client) -> None:
        nonlocal start
        time_prefill(http, prompt_len=1)
        start = time.perf_counter() - began

    flags = [*flags, "--weight-cache-dir", cache_folder]
    with launch(model, *flags, on_ready=time_first_token) as (http, front_pid):
        decode = decode_rate(http)
        return Round(start, time_pause(http, front_pid, PROMPT_TOKENS), decode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", default=".", help="where the caches go; it must be on a disk")
    args, flags = parser.parse_known_args()
    cases = {"off": [*flags, "--no-weight-cache"], "cold": flags, "warm": flags}
    rounds: dict[str, list[Round]] = {name: [] for name in cases}
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            for name, case_flags in cases.items():
                rounds[name].append(measure(args.model, case_flags, folder))
    print(f"{'cache':8}{'start (s)':>12}{'pause (s)':>12}{'decode (tokens/s)':>20}")
    for name, results in rounds.items():
        start, pause, decode = map(statistics.median, zip(*results, strict=True))
        print(f"{name:8}{start:12.2f}{pause:12.2f}{decode:20.1f}")


if __name__ == "__main__":
    main()
