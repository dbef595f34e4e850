"""The pause that a stream sees when its worker is killed, and what open streams cost the front.

python benchmarks/recovery.py pause MODEL [stoker serve's flags]
python benchmarks/recovery.py streams MODEL [stoker serve's flags]
"""

import argparse
import contextlib
import itertools
import json
import os
import resource
import selectors
import signal
import socket
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
from launch import launch

PATH = "/v1/completions"
PROMPTS = (16, 1000)  # tokens
KILL_AFTER = 16  # tokens
STREAMS = (100, 1000)
MEASURED_TOKENS = 2000


def ask(tokens: int, most: int) -> dict[str, Any]:
    prompt = [10 + n % 200 for n in range(tokens)]
    return {"prompt": prompt, "max_tokens": most, "seed": 0, "ignore_eos": True, "stream": True}


def tokens(http: httpx.Client, body: dict[str, Any]) -> Iterator[tuple[int, float]]:
    """Each token of a reply that finds nothing cached, with the time at which it came."""
    body = body | {"return_token_ids": True, "cache_salt": os.urandom(8).hex()}
    with http.stream("POST", PATH, json=body) as reply:
        for line in reply.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                for token in json.loads(line[6:])["choices"][0]["token_ids"]:
                    yield token, time.perf_counter()


def pause_at_a_kill(http: httpx.Client, front: int, prompt: int) -> float:
    body, made = ask(prompt, 2 * KILL_AFTER), []
    for each in tokens(http, body):
        made.append(each)
        if len(made) == KILL_AFTER:
            for worker in Path(f"/proc/{front}/task/{front}/children").read_text().split():
                os.kill(int(worker), signal.SIGKILL)
    if len(made) != body["max_tokens"]:
        raise SystemExit("the stream lost or repeated tokens")
    return max(later - earlier for (_, earlier), (_, later) in itertools.pairwise(made))


def pause(model: str, flags: list[str], rounds: int) -> None:
    """Each round starts a server, so that start and pause see the same noise."""
    rows: dict[int, list[tuple[float, float, float]]] = {prompt: [] for prompt in PROMPTS}
    for _ in range(rounds):
        began = time.perf_counter()
        with launch(model, *flags) as (http, front):
            start = time.perf_counter() - began
            for prompt, row in rows.items():
                began = time.perf_counter()
                ((_, first),) = tokens(http, ask(prompt + KILL_AFTER, 1))
                row.append((start, first - began, pause_at_a_kill(http, front, prompt)))
    print(f"{'prompt':>8}{'start':>8}{'prefill':>9}{'pause':>8}   pause / (start + prefill)")
    for prompt, row in rows.items():
        start, prefill, paused = map(statistics.median, zip(*row, strict=True))
        shares = " ".join(f"{c / (a + b):.2f}" for a, b, c in row)
        print(f"{prompt:8}{start:8.2f}{prefill:9.2f}{paused:8.2f}   {shares}")


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def cost_per_token(http: httpx.Client, front: int, streams: int) -> float:
    """The front's CPU seconds, once every stream is decoding."""
    content = json.dumps(ask(1, 500)).encode()
    head = b"POST %s HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n" % (
        PATH.encode(),
        len(content),
    )
    with contextlib.ExitStack() as stack:
        selector, counts = stack.enter_context(selectors.DefaultSelector()), [0] * streams
        for number in range(streams):
            address = http.base_url.host, http.base_url.port
            connection = stack.enter_context(socket.create_connection(address))
            connection.sendall(head + content)
            selector.register(connection, selectors.EVENT_READ, (number, connection))

        def read_until_all_gain(more: int) -> tuple[float, int]:
            goals = [count + more for count in counts]
            while any(map(int.__lt__, counts, goals)):
                time.sleep(0.01)  # the client shares the cores, so it reads in batches
                for key, _ in selector.select():
                    number, connection = key.data
                    data = connection.recv(1 << 20)
                    if not data or b'"error"' in data or b"[DONE]" in data:
                        raise SystemExit(f"a stream ended early: {data[-300:]!r}")
                    counts[number] += data.count(b"data: {")
            return cpu_seconds(front), sum(counts)

        before, after = read_until_all_gain(1), read_until_all_gain(MEASURED_TOKENS // streams)
    while http.get("/load").json()["server_load"]:
        time.sleep(0.1)
    return (after[0] - before[0]) / (after[1] - before[1])


def open_streams(model: str, flags: list[str], rounds: int) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    all_at_once = f"--max-num-seqs={max(STREAMS)}", f"--max-num-batched-tokens={max(STREAMS)}"
    with launch(model, *all_at_once, *flags) as (http, front):
        costs = [[1e6 * cost_per_token(http, front, n) for n in STREAMS] for _ in range(rounds)]
    for streams, each in zip(STREAMS, zip(*costs, strict=True), strict=True):
        print(
            f"{streams} streams: {statistics.median(each):.1f} µs of the front's CPU per token "
            f"({min(each):.1f} to {max(each):.1f})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("pause", "streams"))
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    args, flags = parser.parse_known_args()
    (pause if args.what == "pause" else open_streams)(args.model, flags, args.rounds)


if __name__ == "__main__":
    main()
