"""Measures the pause in a stream when its worker is killed, or the front's CPU time per token.

python benchmarks/recovery.py pause MODEL [stoker serve's flags]
python benchmarks/recovery.py streams MODEL [stoker serve's flags]
"""

import argparse
import contextlib
import itertools
import json
import os
import selectors
import signal
import socket
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import httpx2
from launch import launch
from procfs import main_thread_children, precise_cpu_seconds

from stoker.system.limits import allow_many_files

COMPLETIONS = "/v1/completions"
PROMPT_LENGTHS = (16, 1000)
TOKENS_BEFORE_KILL = 16
STREAM_COUNTS = (100, 1000)
MEASURED_TOKENS = 2000  # across all the streams


class PauseRound(NamedTuple):
    """One round's times in seconds. Recovery has to repeat the start and the prefill."""

    start: float
    prefill: float
    pause: float


def request_body(*, prompt_len: int, max_tokens: int) -> dict[str, Any]:
    return {
        "prompt": [10 + index % 200 for index in range(prompt_len)],
        "max_tokens": max_tokens,
        "seed": 0,
        "ignore_eos": True,
        "stream": True,
    }


def token_times(http: httpx2.Client, *, prompt_len: int, max_tokens: int) -> Iterator[float]:
    """Yields the time at which each token arrives. The prompt misses the prefix cache."""
    body = request_body(prompt_len=prompt_len, max_tokens=max_tokens)
    body |= {"return_token_ids": True, "cache_salt": os.urandom(8).hex()}
    with http.stream("POST", COMPLETIONS, json=body) as reply:
        for event in httpx2.EventSource(reply.raise_for_status()):
            if event.data != "[DONE]":
                for _ in json.loads(event.data)["choices"][0]["token_ids"]:
                    yield time.perf_counter()


def time_prefill(http: httpx2.Client, prompt_len: int) -> float:
    start = time.perf_counter()
    (first_token_time,) = token_times(http, prompt_len=prompt_len, max_tokens=1)
    return first_token_time - start


def time_pause(http: httpx2.Client, front_pid: int, prompt_len: int) -> float:
    """Kills the workers halfway through a reply, and returns the longest gap between its tokens."""
    max_tokens = 2 * TOKENS_BEFORE_KILL
    times = []
    for moment in token_times(http, prompt_len=prompt_len, max_tokens=max_tokens):
        times.append(moment)
        if len(times) == TOKENS_BEFORE_KILL:
            for worker_pid in main_thread_children(front_pid):
                os.kill(worker_pid, signal.SIGKILL)
    if len(times) != max_tokens:
        raise SystemExit("the stream lost or repeated tokens")
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def measure_pauses(model: str, serve_flags: list[str], num_rounds: int) -> None:
    """Starts a new server in each round, so that the start and the pause see the same noise."""
    rounds_by_length: dict[int, list[PauseRound]] = {length: [] for length in PROMPT_LENGTHS}
    with launch(model, *serve_flags):  # This fills the weight cache, so that all rounds are alike.
        pass
    for _ in range(num_rounds):
        launch_time = time.perf_counter()
        with launch(model, *serve_flags) as (http, front_pid):
            start = time.perf_counter() - launch_time
            for prompt_len, rounds in rounds_by_length.items():
                prefill = time_prefill(http, prompt_len + TOKENS_BEFORE_KILL)
                pause = time_pause(http, front_pid, prompt_len)
                rounds.append(PauseRound(start, prefill, pause))
    print(f"{'prompt':>8}{'start':>8}{'prefill':>9}{'pause':>8}   pause / (start + prefill)")
    for prompt_len, rounds in rounds_by_length.items():
        start, prefill, pause = map(statistics.median, zip(*rounds, strict=True))
        ratios = " ".join(f"{each.pause / (each.start + each.prefill):.2f}" for each in rounds)
        print(f"{prompt_len:8}{start:8.2f}{prefill:9.2f}{pause:8.2f}   {ratios}")


def cpu_seconds_per_token(http: httpx2.Client, front_pid: int, num_streams: int) -> float:
    """Returns the front's CPU time for each token, once every stream is decoding.

    The client shares the server's cores, so it uses bare sockets and only counts the events.
    """
    content = json.dumps(request_body(prompt_len=1, max_tokens=500))
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: h\r\nContent-Length: {len(content)}\r\n\r\n"
    address = (http.base_url.host, http.base_url.port)
    token_counts: dict[socket.socket, int] = {}
    with contextlib.ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for _ in range(num_streams):
            connection = stack.enter_context(socket.create_connection(address))
            connection.sendall((head + content).encode())
            selector.register(connection, selectors.EVENT_READ, data=connection)
            token_counts[connection] = 0

        def read_from_every_stream(num_tokens: int) -> None:
            goals = {stream: count + num_tokens for stream, count in token_counts.items()}
            while any(token_counts[stream] < goal for stream, goal in goals.items()):
                time.sleep(0.01)  # Reading in batches takes less CPU time.
                for key, _ in selector.select():
                    stream = key.data
                    data = stream.recv(1 << 20)
                    if not data or b'"error"' in data or b"[DONE]" in data:
                        raise SystemExit(f"a stream ended early: {data[-300:]!r}")
                    token_counts[stream] += data.count(b"data: {")

        read_from_every_stream(1)
        cpu_before = precise_cpu_seconds(front_pid)
        tokens_before = sum(token_counts.values())
        read_from_every_stream(MEASURED_TOKENS // num_streams)
        cpu_used = precise_cpu_seconds(front_pid) - cpu_before
        num_tokens = sum(token_counts.values()) - tokens_before
    while http.get("/load").json()["server_load"]:  # The server is still aborting the streams.
        time.sleep(0.1)
    return cpu_used / num_tokens


def measure_open_streams(model: str, serve_flags: list[str], num_rounds: int) -> None:
    allow_many_files()
    most_streams = max(STREAM_COUNTS)
    batch_flags = [f"--max-num-seqs={most_streams}", f"--max-num-batched-tokens={most_streams}"]
    microseconds: dict[int, list[float]] = {num_streams: [] for num_streams in STREAM_COUNTS}
    with launch(model, *batch_flags, *serve_flags) as (http, front_pid):
        for _ in range(num_rounds):
            for num_streams, samples in microseconds.items():
                samples.append(1e6 * cpu_seconds_per_token(http, front_pid, num_streams))
    for num_streams, samples in microseconds.items():
        print(
            f"{num_streams} streams: {statistics.median(samples):.1f} µs of the front's CPU "
            f"per token ({min(samples):.1f} to {max(samples):.1f})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=("pause", "streams"))
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    args, serve_flags = parser.parse_known_args()
    if args.measurement == "pause":
        measure_pauses(args.model, serve_flags, args.rounds)
    else:
        measure_open_streams(args.model, serve_flags, args.rounds)


if __name__ == "__main__":
    main()
