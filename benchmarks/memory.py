"""Measures the front's memory, and other clients' waits, under each input of `heavy.py`.

    python benchmarks/memory.py [--only WORD ...]

Eight clients send each input at once. No download is needed. The exit status is 1 if a limit is
exceeded, and the server is killed if its processes together ever hold over 2 GiB.
"""

import argparse
import contextlib
import json
import math
import os
import random
import signal
import string
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from heavy import CHAT, COMPLETIONS, INPUTS, WITH_SLOW_RESOLVER, Input, Outcome, connect
from heavy_model import FLAGS, write_model
from launch import launch
from procfs import cpu_seconds, memory_mib, process_tree, reset_peak_memory

from stoker.system.limits import allow_many_files

NUM_CLIENTS = 8
KILL_ABOVE_MIB = 2048  # for all the server's processes together
MAX_PEAK_MIB = 600  # for the front
MAX_KEPT_MIB = 100  # what the front may hold after an input, beyond its idle size
MAX_WAIT_SECONDS = 0.5
SETTLING_SECONDS = 2  # how long the front gets to return freed memory to the system

# The "fresh words" part sends words that never repeat, to find any cache that grows without bound.
WORD_REQUESTS = 50_000
WORD_CLIENTS = 32
WORD_ROUNDS = 5
MAX_WORD_GROWTH_MIB = 50

COLUMNS = (
    "Input",
    "Replies",
    "Seconds",
    "Front's CPU seconds",
    "Front's peak (MiB)",
    "Front afterwards",
    "All processes' peak",
    "`/health` (s)",
    "Stream (s)",
    "Short request (s)",
)


class Monitor:
    """Records a server's total memory, and the waits of three ordinary clients."""

    def __init__(self, port: int, front_pid: int) -> None:
        self._port = port
        self._front_pid = front_pid
        self._stop = threading.Event()
        self.peak_total_mib = 0.0
        self.longest_waits = {"health": 0.0, "stream": 0.0, "request": 0.0}  # in seconds

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        short_request = json.dumps({"prompt": "a", "max_tokens": 1})
        tasks: list[Callable[[], None]] = [
            self._watch_memory,
            self._stream,
            partial(self._poll, "health", method="GET", path="/health"),
            partial(self._poll, "request", method="POST", path=COMPLETIONS, body=short_request),
        ]
        with ThreadPoolExecutor(len(tasks)) as pool:
            futures = [pool.submit(task) for task in tasks]
            try:
                yield
            finally:
                self._stop.set()
        for future in futures:
            future.result()

    def _watch_memory(self) -> None:
        while not self._stop.wait(0.05):
            total_mib = sum(memory_mib(pid) for pid in process_tree(self._front_pid))
            self.peak_total_mib = max(self.peak_total_mib, total_mib)
            if total_mib > KILL_ABOVE_MIB:
                print(f"The server holds {total_mib:.0f} MiB, and is killed.")
                os.kill(self._front_pid, signal.SIGKILL)
                return

    def _poll(self, name: str, *, method: str, path: str, body: str | None = None) -> None:
        with connect(self._port) as connection:
            while not self._stop.wait(0.05):
                start = time.perf_counter()
                connection.request(method, path, body)
                reply = connection.getresponse()
                text = reply.read()
                self._record_wait(name, time.perf_counter() - start)
                assert reply.status == 200, text

    def _stream(self) -> None:
        """Records the gaps between a stream's tokens. The wait for its first token is not one."""
        body = {"prompt": "a", "max_tokens": 130_000, "ignore_eos": True, "stream": True}
        while not self._stop.is_set():
            with connect(self._port) as connection:
                connection.request("POST", COMPLETIONS, json.dumps(body))
                reply = connection.getresponse()
                assert reply.status == 200, reply.read()
                previous_time = None
                while not self._stop.is_set() and reply.read1():
                    now = time.perf_counter()
                    if previous_time is not None:
                        self._record_wait("stream", now - previous_time)
                    previous_time = now

    def _record_wait(self, name: str, seconds: float) -> None:
        self.longest_waits[name] = max(self.longest_waits[name], seconds)


def send_at_once(send: Callable[[int, int], Outcome], port: int, clients: range) -> list[Outcome]:
    with ThreadPoolExecutor(len(clients)) as pool:
        return list(pool.map(partial(send, port), clients))


def fresh_words(port: int, client: int) -> Outcome:
    """Sends one client's share of a round. One request in 100 is a chat; the rest only tokenise."""
    rng = random.Random(client)
    num_requests = math.ceil(WORD_REQUESTS / (WORD_CLIENTS * WORD_ROUNDS))
    with connect(port) as connection:
        for index in range(num_requests):
            text = " ".join("".join(rng.choices(string.ascii_lowercase, k=12)) for _ in range(12))
            if index % 100 == 0:
                chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
                connection.request("POST", CHAT, json.dumps(chat).encode())
            else:
                connection.request("POST", "/tokenize", json.dumps({"prompt": text}).encode())
            reply = connection.getresponse()
            if not reply.read() or reply.status != 200:
                return reply.status
    return 200


class Trial:
    """Sends heavy inputs from `sender`, another process, so that they cannot delay the monitor."""

    def __init__(self, port: int, front_pid: int, sender: ProcessPoolExecutor) -> None:
        self._port = port
        self._front_pid = front_pid
        self._sender = sender
        self.failures: list[str] = []
        with Monitor(port, front_pid).running():  # This warms up the ordinary requests' paths.
            time.sleep(1)
        self.idle_mib = memory_mib(front_pid)

    def measure(self, heavy: Input) -> None:
        """Prints the input's row of the table, and records each limit that it exceeds."""
        reset_peak_memory(self._front_pid)
        monitor = Monitor(self._port, self._front_pid)
        start_time = time.perf_counter()
        start_cpu_seconds = cpu_seconds(self._front_pid)
        with monitor.running():
            outcomes = self._send(heavy.send, range(NUM_CLIENTS))
        seconds = time.perf_counter() - start_time
        cpu_used = cpu_seconds(self._front_pid) - start_cpu_seconds
        time.sleep(SETTLING_SECONDS)
        peak_mib = memory_mib(self._front_pid, "VmHWM")
        after_mib = memory_mib(self._front_pid)

        waits = monitor.longest_waits
        replies = [f"{count} x {outcome}" for outcome, count in Counter(outcomes).most_common()]
        figures = (seconds, cpu_used, peak_mib, after_mib, monitor.peak_total_mib)
        cells = [heavy.name, ", ".join(replies)]
        cells += [f"{figure:.0f}" for figure in figures]
        cells += [f"{wait:.2f}" for wait in waits.values()]
        print("|", " | ".join(cells), "|", flush=True)

        has_failed = {
            "an unexpected reply": not heavy.outcomes.issuperset(outcomes),
            f"a peak over {MAX_PEAK_MIB} MiB": peak_mib >= MAX_PEAK_MIB,
            f"over {MAX_KEPT_MIB} MiB kept": after_mib - self.idle_mib >= MAX_KEPT_MIB,
            f"/health waited over {MAX_WAIT_SECONDS} s": waits["health"] > MAX_WAIT_SECONDS,
            f"the stream waited over {MAX_WAIT_SECONDS} s": waits["stream"] > MAX_WAIT_SECONDS,
        }
        self.failures += [f"{heavy.name}: {what}" for what, failed in has_failed.items() if failed]

    def measure_fresh_words(self) -> None:
        sizes_mib = [memory_mib(self._front_pid)]
        for first_client in range(0, WORD_ROUNDS * WORD_CLIENTS, WORD_CLIENTS):
            outcomes = self._send(fresh_words, range(first_client, first_client + WORD_CLIENTS))
            if set(outcomes) != {200}:
                self.failures.append("Fresh words: an unexpected reply")
            sizes_mib.append(memory_mib(self._front_pid))
        sizes = ", ".join(f"{size:.0f}" for size in sizes_mib)
        per_round = WORD_REQUESTS // WORD_ROUNDS
        print(f"The front before fresh words, and after each {per_round:,} requests: {sizes} MiB\n")
        if max(sizes_mib) - sizes_mib[0] > MAX_WORD_GROWTH_MIB:
            self.failures.append(f"Fresh words: the front grew by over {MAX_WORD_GROWTH_MIB} MiB")

    def _send(self, send: Callable[[int, int], Outcome], clients: range) -> list[Outcome]:
        return self._sender.submit(send_at_once, send, self._port, clients).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", help="words from the inputs' names, or `fresh`")
    args = parser.parse_args()

    def is_selected(name: str) -> bool:
        return not args.only or any(word in name for word in args.only)

    allow_many_files()
    os.environ.setdefault("STOKER_THREADS", "1")  # The model is too small to use more.
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        write_model(Path(folder))
        server = launch(folder, *FLAGS, python_args=WITH_SLOW_RESOLVER)
        http, front_pid = stack.enter_context(server)
        sender = stack.enter_context(ProcessPoolExecutor(1, mp_context=get_context("spawn")))
        assert http.base_url.port is not None
        trial = Trial(http.base_url.port, front_pid, sender)
        print(f"The front at rest: {trial.idle_mib:.0f} MiB\n")
        if is_selected("fresh"):
            trial.measure_fresh_words()  # This comes first, before freed memory could hide growth.
        print("|", " | ".join(COLUMNS), "|")
        print("|---" * len(COLUMNS) + "|")
        for heavy in INPUTS:
            if is_selected(heavy.name):
                trial.measure(heavy)
    sys.exit("\n".join(trial.failures) or 0)


if __name__ == "__main__":
    main()
