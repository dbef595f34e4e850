"""Checks the GPU backend on this machine's GPUs, within a time limit. It needs no network.

python benchmarks/prove_gpu.py [--out FOLDER] [--minutes 8]

The most informative checks start first. Each runs in its own process, so an illegal memory access
fails only that check. Each writes into the folder as it goes, so a run that is cut off still leaves
results. Under TRITON_INTERPRET=1, Triton's interpreter stands in for two GPUs, with tiny models.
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
from typing import IO, NamedTuple

from deployments import DEPLOYMENTS, IS_INTERPRETED, runnable_config
from gpu import FEW_LAYERS, count_gpus

from stoker.contract.settings import flag

ROOT = Path(__file__).parent.parent
NUM_CORES = len(os.sched_getaffinity(0))
SPARE_SECONDS = 10  # for ending the last processes
TIMING_SHARE = 0.3  # the part of the time limit kept for timing, with the GPU otherwise idle
_GRAPHS = "worker/step/test_graphs.py::test_graphs_against_eager"
_MODELS = "e2e/test_models_on_triton.py"
_QUANTISED = f"{_MODELS}::test_a_small_quantised_hybrid_is_close_to_transformers"
TESTS = [
    f"{_GRAPHS}[bfloat16-tiny-glm5-next]",
    f"{_GRAPHS}[bfloat16-tiny-qwen3-next]",
    f"{_MODELS}::test_a_stream_goes_on_after_its_worker_is_killed",
    f"{_QUANTISED}[small-glm5-next-exl3-bfloat16]",
    f"{_QUANTISED}[small-qwen3-next-int4-bfloat16]",
    f"{_QUANTISED}[small-glm5-next-int4-bfloat16]",
]


class Check(NamedTuple):
    name: str
    python_args: list[str]
    output_file: str  # in the results folder
    num_threads: int
    # If checks that run at the same time share the file, each appends its output when it ends.
    shares_file: bool = False


def doctor_check(name: str, num_gpus: int) -> Check:
    """Runs `stoker doctor` on a model. With too few GPUs, it checks only rank 0."""
    config_file, settings = runnable_config(name)
    python_args = ["-m", "stoker", "doctor", str(config_file)]
    for setting, value in settings.items():
        python_args += [flag(setting)] if value is True else [flag(setting), str(value)]
    num_ranks = settings.get("tensor_parallel_size", 1)
    if num_ranks > num_gpus:
        python_args += ["--rank", "0"]
        num_ranks = 1
    return Check(
        name=f"doctor {name}",
        python_args=python_args,
        output_file=f"doctor-{name}.txt",
        num_threads=max(1, NUM_CORES // 2 // num_ranks),
    )


def pytest_check(node_id: str) -> Check:
    return Check(
        name=node_id.partition("::")[2],
        python_args=["-m", "pytest", "-m", "gpu", "--quiet", "--capture=no", f"tests/{node_id}"],
        output_file="tests.txt",
        num_threads=max(1, NUM_CORES // 4),
        shares_file=True,
    )


def timing_check(name: str) -> Check:
    python_args = ["benchmarks/gpu.py", "--models", name]
    if name != "dense-8b":  # Making random weights for a whole MoE model would take minutes.
        python_args += ["--layers", str(FEW_LAYERS)]
    return Check(
        name=f"tokens/s of {name}",
        python_args=python_args,
        output_file="tokens.txt",
        num_threads=NUM_CORES,
    )


class CheckRunner:
    """Runs checks, from any thread, and adds a line to summary.txt as each one ends."""

    def __init__(self, folder: Path, start_time: float) -> None:
        self.outcomes: list[str] = []
        self._folder = folder
        self._start_time = start_time
        self._write_lock = threading.Lock()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._is_closed = False

    def begin(self, checks: list[Check]) -> None:
        """Empties the files that an earlier run left."""
        self._folder.mkdir(parents=True, exist_ok=True)
        for name in {"summary.txt", *(check.output_file for check in checks)}:
            (self._folder / name).write_text("")
        remark = ", interpreted" if IS_INTERPRETED else ""
        self.note(f"{len(checks)} checks{remark}")

    def note(self, line: str) -> None:
        line = f"{time.time() - self._start_time:4.0f} s  {line}"
        with self._write_lock, (self._folder / "summary.txt").open("a") as summary:
            print(line, file=summary)
            print(line)

    def run(self, check: Check, deadline: float) -> None:
        """Runs the check until it ends or until `deadline`, which is a Unix time."""
        with (self._folder / check.output_file).open("a") as file:
            if check.shares_file:
                outcome = self._run_buffered(check, file, deadline)
            else:
                outcome = self._run_process(check, file, deadline)
        self.outcomes.append(outcome)
        self.note(f"{outcome:<8} {check.name}")

    def close(self) -> None:
        """Ends the checks that still run, and starts no more."""
        self._is_closed = True
        for process in self._processes:
            _kill_group(process)

    def _run_buffered(self, check: Check, shared_file: IO[str], deadline: float) -> str:
        with tempfile.TemporaryFile("w+") as buffer:
            outcome = self._run_process(check, buffer, deadline)
            buffer.seek(0)
            output = buffer.read()
        if output:
            with self._write_lock:
                print(f"==== {check.name}\n{output}", file=shared_file, flush=True)
        # pytest's exit status does not tell a skipped test from one that passed.
        if outcome == "passed" and re.search(r"\d+ skipped", output):
            return "SKIPPED"
        return outcome

    def _run_process(self, check: Check, output: IO[str], deadline: float) -> str:
        if self._is_closed or time.time() >= deadline:
            return "NOT RUN"
        environment = os.environ | {
            "STOKER_THREADS": str(check.num_threads),
            "OMP_NUM_THREADS": str(check.num_threads),
            "HF_HUB_OFFLINE": "1",
            "STOKER_TEST_GPU": "" if IS_INTERPRETED else "1",
        }
        process = subprocess.Popen(
            [sys.executable, "-u", *check.python_args],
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
            _kill_group(process)
            return "CUT OFF"


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    """Kills the process, and with it any server that it started."""
    if process.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build/prove-gpu")
    parser.add_argument("--minutes", type=float, default=120 if IS_INTERPRETED else 8)
    parser.add_argument(
        "--began", type=float, default=time.time(), help="when the time limit began, in Unix time"
    )
    args = parser.parse_args()
    num_gpus = count_gpus()
    parallel_checks = [doctor_check(name, num_gpus) for name in DEPLOYMENTS]
    parallel_checks += [pytest_check(node_id) for node_id in TESTS]
    timing_checks = [timing_check(name) for name in reversed(DEPLOYMENTS)]
    deadline = args.began + 60 * args.minutes - SPARE_SECONDS
    parallel_deadline = deadline - 60 * args.minutes * TIMING_SHARE

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    runner = CheckRunner(args.out, start_time=args.began)
    runner.begin(parallel_checks + timing_checks)
    with ThreadPoolExecutor(max(2, NUM_CORES // 2)) as pool, contextlib.closing(runner):
        list(pool.map(lambda check: runner.run(check, parallel_deadline), parallel_checks))
        for check in timing_checks:
            runner.run(check, deadline)
    num_passed = runner.outcomes.count("passed")
    runner.note(f"{num_passed} of {len(runner.outcomes)} checks passed; see {args.out}")
    parser.exit(0 if num_passed == len(runner.outcomes) else 1)


if __name__ == "__main__":
    main()
