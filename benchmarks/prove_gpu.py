"""Prove the GPU backend on this machine's card within a time limit. Needs no network.

python benchmarks/prove_gpu.py [--out FOLDER] [--minutes 8]

The most telling checks start first. Each has a process of its own, so one illegal access costs one
check. Each writes into the folder as it goes, so a run that is cut off still tells. Under
TRITON_INTERPRET=1 the interpreter stands in for two cards, with tiny models.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple

from deployments import DEPLOYMENTS, IS_INTERPRETED, runnable
from gpu import FEW_LAYERS, count_cards

from stoker.contract.settings import flag

ROOT = Path(__file__).parent.parent
CORES = len(os.sched_getaffinity(0))
SPARE_SECONDS = 10  # for ending the last processes
TIMING_SHARE = 0.3  # of the time limit, kept for counting tokens with the card to itself
TESTS = [
    "worker/step/test_graphs.py::test_graphs_against_eager[bfloat16-tiny-glm5-next]",
    "worker/step/test_graphs.py::test_graphs_against_eager[bfloat16-tiny-qwen3-next]",
    "e2e/test_models_on_triton.py::test_a_stream_goes_on_after_its_worker_is_killed",
    *(
        f"e2e/test_models_on_triton.py::test_a_small_quantised_hybrid_is_close_to_transformers[{case}]"
        for case in (
            "small-glm5-next-exl3-bfloat16",
            "small-qwen3-next-int4-bfloat16",
            "small-glm5-next-int4-bfloat16",
        )
    ),
]


class Check(NamedTuple):
    name: str
    words: list[str]  # after `python`
    file: str  # in the folder of results
    threads: int
    shares_file: bool = False  # with checks that run beside it, so it writes there when it ends


def doctor(name: str, cards: int) -> Check:
    """With too few cards, one of them stands in for the first rank."""
    config_file, settings = runnable(name)
    words = ["-m", "stoker", "doctor", str(config_file)]
    for setting, value in settings.items():
        words += [flag(setting)] if value is True else [flag(setting), str(value)]
    ranks = settings.get("tensor_parallel_size", 1)
    if ranks > cards:
        words, ranks = [*words, "--rank", "0"], 1
    return Check(f"doctor {name}", words, f"doctor-{name}.txt", max(1, CORES // 2 // ranks))


def test(node: str) -> Check:
    words = ["-m", "pytest", "-m", "gpu", "--quiet", "--capture=no", f"tests/{node}"]
    return Check(node.partition("::")[2], words, "tests.txt", max(1, CORES // 4), shares_file=True)


def tokens(name: str) -> Check:
    """Making the random weights of a whole MoE model would take minutes."""
    words = ["benchmarks/gpu.py", "--models", name]
    words += [] if name == "dense-8b" else ["--layers", str(FEW_LAYERS)]
    return Check(f"tokens/s of {name}", words, "tokens.txt", CORES)


class Results:
    """The folder. Its summary gains a line as each check ends."""

    def __init__(self, folder: Path, began: float) -> None:
        self.outcomes: list[str] = []
        self._folder, self._began = folder, began
        self._writing = threading.Lock()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._is_closed = False

    def begin(self, checks: list[Check]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        for name in {"summary.txt", *(check.file for check in checks)}:
            (self._folder / name).write_text("")
        self.note(f"{len(checks)} checks" + ", interpreted" * IS_INTERPRETED)

    def note(self, line: str) -> None:
        line = f"{time.time() - self._began:4.0f} s  {line}"
        with self._writing, (self._folder / "summary.txt").open("a") as summary:
            print(line, file=summary)
            print(line)

    def run(self, check: Check, deadline: float) -> None:
        with (self._folder / check.file).open("a") as file, tempfile.TemporaryFile("w+") as own:
            outcome = self._run(check, own if check.shares_file else file, deadline)
            own.seek(0)
            if said := own.read():
                if outcome == "passed" and re.search(r"\d+ skipped", said):
                    outcome = "SKIPPED"
                with self._writing:
                    print(f"==== {check.name}\n{said}", file=file, flush=True)
        self.outcomes.append(outcome)
        self.note(f"{outcome:<8} {check.name}")

    def close(self) -> None:
        """Ends the checks that still run, and starts no more."""
        self._is_closed = True
        for process in self._processes:
            _end(process)

    def _run(self, check: Check, output: IO[Any], deadline: float) -> str:
        if self._is_closed or time.time() >= deadline:
            return "NOT RUN"
        threads = str(check.threads)
        environment = os.environ | {"STOKER_THREADS": threads, "OMP_NUM_THREADS": threads}
        environment |= {"HF_HUB_OFFLINE": "1", "STOKER_TEST_GPU": "" if IS_INTERPRETED else "1"}
        process = subprocess.Popen(
            [sys.executable, "-u", *check.words],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        self._processes.append(process)
        try:
            return "FAILED" if process.wait(deadline - time.time()) else "passed"
        except subprocess.TimeoutExpired:
            _end(process)
            return "CUT OFF"


def _end(process: "subprocess.Popen[bytes]") -> None:
    """Its group holds any server that it started."""
    if process.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build/prove-gpu")
    parser.add_argument("--minutes", type=float, default=120 if IS_INTERPRETED else 8)
    parser.add_argument("--began", type=float, default=time.time(), help="in Unix time")
    args = parser.parse_args()
    cards = count_cards()
    side_by_side = [*(doctor(name, cards) for name in DEPLOYMENTS), *map(test, TESTS)]
    one_by_one = [tokens(name) for name in reversed(DEPLOYMENTS)]
    deadline = args.began + 60 * args.minutes - SPARE_SECONDS
    shared_deadline = deadline - 60 * args.minutes * TIMING_SHARE

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results = Results(args.out, args.began)
    results.begin([*side_by_side, *one_by_one])
    with ThreadPoolExecutor(max(2, CORES // 2)) as pool, contextlib.closing(results):
        list(pool.map(lambda check: results.run(check, shared_deadline), side_by_side))
        for check in one_by_one:
            results.run(check, deadline)
    passed = results.outcomes.count("passed")
    results.note(f"{passed} of {len(results.outcomes)} checks passed; see {args.out}")
    parser.exit(0 if passed == len(results.outcomes) else 1)


if __name__ == "__main__":
    main()
