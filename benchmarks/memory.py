"""The front's memory and others' waits, while each input of `heavy.py` is sent eight at once.

    python benchmarks/memory.py [--only WORD ...]

It needs no download. The exit status is 1 if a bound is passed, and the server is killed if its
processes together ever hold over 2 GiB.
"""

import argparse
import contextlib
import http.client
import json
import os
import random
import re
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

from heavy import CHAT, COMPLETIONS, INPUTS, WITH_SLOW_RESOLVER, Input, Outcome
from heavy_model import FLAGS, write_model
from launch import launch

from stoker.system.limits import allow_many_files

AT_ONCE = 8
CAP_MIB, PEAK_MIB, KEPT_MIB, LONGEST_WAIT = 2048, 600, 100, 0.5
SETTLING_SECONDS = 2  # in which the front gives freed memory back to the system
WORD_REQUESTS, WORD_CLIENTS, WORD_ROUNDS, LEVEL_MIB = 50_000, 32, 5, 50


def mebibytes(pid: int, field: str = "VmRSS") -> float:
    """0 for a process that has ended."""
    with contextlib.suppress(OSError):
        if found := re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) / 1024
    return 0


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def family(pid: int) -> list[int]:
    """The process and its descendants."""
    found = [pid]
    with contextlib.suppress(OSError):
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                found += [n for child in listing.read_text().split() for n in family(int(child))]
    return found


class Watch:
    """What other clients and the system see of a server, from `with` to the block's end."""

    def __init__(self, port: int, front: int) -> None:
        self._port, self._front, self._over = port, front, threading.Event()
        self.total_mib = 0.0  # the most that all its processes held together
        self.waits = {"health": 0.0, "stream": 0.0, "request": 0.0}  # the longest, in seconds

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        short = {"prompt": "a", "max_tokens": 1}
        tasks: list[Callable[[], None]] = [
            self._keep_the_cap,
            self._stream,
            partial(self._poll, "health", "GET", "/health", None),
            partial(self._poll, "request", "POST", COMPLETIONS, json.dumps(short)),
        ]
        with ThreadPoolExecutor(len(tasks)) as pool:
            running = [pool.submit(task) for task in tasks]
            try:
                yield
            finally:
                self._over.set()
        for each in running:
            each.result()

    def _connection(self) -> contextlib.closing[http.client.HTTPConnection]:
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port, 900))

    def _keep_the_cap(self) -> None:
        while not self._over.wait(0.05):
            self.total_mib = max(self.total_mib, sum(map(mebibytes, family(self._front))))
            if self.total_mib > CAP_MIB:
                print(f"The server holds {self.total_mib:.0f} MiB, and is killed.")
                os.kill(self._front, signal.SIGKILL)
                return

    def _poll(self, name: str, method: str, path: str, body: str | None) -> None:
        with self._connection() as connection:
            while not self._over.wait(0.05):
                began = time.perf_counter()
                connection.request(method, path, body)
                reply = connection.getresponse()
                text = reply.read()
                self.waits[name] = max(self.waits[name], time.perf_counter() - began)
                assert reply.status == 200, text

    def _stream(self) -> None:
        body = {"prompt": "a", "max_tokens": 130_000, "ignore_eos": True, "stream": True}
        while not self._over.is_set():
            with self._connection() as connection:
                connection.request("POST", COMPLETIONS, json.dumps(body))
                reply, last = connection.getresponse(), None
                assert reply.status == 200, reply.read()
                while not self._over.is_set() and reply.read1():
                    now = time.perf_counter()
                    self.waits["stream"], last = max(self.waits["stream"], now - (last or now)), now


def all_at_once(send: Callable[[int, int], Outcome], port: int, clients: range) -> list[Outcome]:
    with ThreadPoolExecutor(len(clients)) as pool:
        return list(pool.map(partial(send, port), clients))


def fresh_words(port: int, number: int) -> Outcome:
    """One client's share of a round. No word comes twice, and one request in a hundred is run."""
    rng = random.Random(number)
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, 900)) as connection:
        for count in range(-(-WORD_REQUESTS // (WORD_CLIENTS * WORD_ROUNDS))):
            text = " ".join("".join(rng.choices(string.ascii_lowercase, k=12)) for _ in range(12))
            talk = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
            path, body = ("/tokenize", {"prompt": text}) if count % 100 else (CHAT, talk)
            connection.request("POST", path, json.dumps(body).encode())
            reply = connection.getresponse()
            if not reply.read() or reply.status != 200:
                return reply.status
    return 200


class Trial:
    """The clients run in another process, so that they cannot delay the ones that are timed."""

    def __init__(self, port: int, front: int, clients: ProcessPoolExecutor) -> None:
        self._port, self._front, self._clients = port, front, clients
        self.faults: list[str] = []
        with Watch(port, front).watching():
            time.sleep(1)
        self.rest_mib = mebibytes(front)

    def measure(self, heavy: Input) -> None:
        """Prints a row of the table."""
        Path(f"/proc/{self._front}/clear_refs").write_text("5")  # resets VmHWM
        watch, began = Watch(self._port, self._front), time.perf_counter()
        used = cpu_seconds(self._front)
        with watch.watching():
            outcomes = self._send(heavy.send, range(AT_ONCE))
        seconds, used = time.perf_counter() - began, cpu_seconds(self._front) - used
        time.sleep(SETTLING_SECONDS)
        peak, after = mebibytes(self._front, "VmHWM"), mebibytes(self._front)
        replies = ", ".join(f"{n} x {outcome}" for outcome, n in Counter(outcomes).most_common())
        cells = [heavy.name, replies, *(f"{n:.0f}" for n in (seconds, used, peak, after))]
        cells += [f"{watch.total_mib:.0f}", *(f"{wait:.2f}" for wait in watch.waits.values())]
        print("|", " | ".join(cells), "|", flush=True)
        checks = {
            "an unexpected reply": {*outcomes} <= heavy.outcomes,
            f"a peak over {PEAK_MIB} MiB": peak < PEAK_MIB,
            f"over {KEPT_MIB} MiB kept": after - self.rest_mib < KEPT_MIB,
            f"/health waited over {LONGEST_WAIT} s": watch.waits["health"] <= LONGEST_WAIT,
            f"the stream waited over {LONGEST_WAIT} s": watch.waits["stream"] <= LONGEST_WAIT,
        }
        self.faults += [f"{heavy.name}: {fault}" for fault, holds in checks.items() if not holds]

    def measure_fresh_words(self) -> None:
        sizes = [mebibytes(self._front)]
        for first in range(0, WORD_ROUNDS * WORD_CLIENTS, WORD_CLIENTS):
            if {*self._send(fresh_words, range(first, first + WORD_CLIENTS))} != {200}:
                self.faults.append("Fresh words: an unexpected reply")
            sizes.append(mebibytes(self._front))
        listed, step = ", ".join(f"{size:.0f}" for size in sizes), WORD_REQUESTS // WORD_ROUNDS
        print(f"The front before fresh words, and after each {step:,} requests: {listed} MiB\n")
        if max(sizes) - sizes[0] > LEVEL_MIB:
            self.faults.append(f"Fresh words: the front grew by over {LEVEL_MIB} MiB")

    def _send(self, send: Callable[[int, int], Outcome], clients: range) -> list[Outcome]:
        return self._clients.submit(all_at_once, send, self._port, clients).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", help="words from the inputs' names, or `fresh`")
    words = parser.parse_args().only or [""]
    allow_many_files()
    os.environ.setdefault("STOKER_THREADS", "1")  # the model is too small for more
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        write_model(Path(folder))
        client, front = stack.enter_context(launch(folder, *FLAGS, program=WITH_SLOW_RESOLVER))
        clients = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
        trial = Trial(client.base_url.port or 0, front, clients)
        print(f"The front at rest: {trial.rest_mib:.0f} MiB\n")
        if any(word in "fresh" for word in words):
            trial.measure_fresh_words()  # first, before freed memory could hide any growth
        columns = ["Input", "Replies", "Seconds", "Front's CPU seconds"]
        columns += ["Front's peak (MiB)", "Front afterwards", "All processes' peak"]
        columns += ["`/health` (s)", "Stream (s)", "Short request (s)"]
        print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
        for heavy in INPUTS:
            if any(word in heavy.name for word in words):
                trial.measure(heavy)
    sys.exit("\n".join(trial.faults) or 0)


if __name__ == "__main__":
    main()
