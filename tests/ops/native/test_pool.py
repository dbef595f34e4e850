"""The thread pool: how it divides a job, and that it has no races."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from stoker.ops.builds import load_kernels
from support import programs
from support.kernels.emulation.compiler import COMPILER, CSRC
from support.marks import full

STRESS_PROGRAM = Path(programs.__file__).with_name("stress_pool.cpp")
TASK_FLOATS = 8192  # A row this wide is one task of a pointwise op.


@pytest.mark.parametrize("jobs", [40, full(1000)])
def test_the_pool_passes_thread_sanitizer(tmp_path, jobs):
    program = tmp_path / "stress_pool"
    command = [COMPILER, "-std=c++20", "-O1", "-fsanitize=thread", "-pthread", "-o", program]
    command += ["-DSTOKER_MODULE=stress", f"-I{CSRC}", STRESS_PROGRAM]
    built = subprocess.run(command, capture_output=True, text=True)
    if built.returncode and "tsan" in built.stderr:
        pytest.skip("the compiler has no ThreadSanitizer")
    assert built.returncode == 0, built.stderr
    # Older sanitizers cannot start if addresses are as random as newer kernels make them.
    may_fix_addresses = subprocess.call("setarch -R true 2> /dev/null", shell=True) == 0
    prefix = ["setarch", "-R"] if may_fix_addresses else []
    run = subprocess.run(
        [*prefix, program, str(jobs)],
        env=os.environ | {"TSAN_OPTIONS": "halt_on_error=1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    if "unexpected memory mapping" in run.stderr:
        pytest.skip("ThreadSanitizer cannot start on this kernel")
    assert (run.returncode, run.stdout, run.stderr) == (0, "passed\n", "")


def test_a_recording_has_the_claims_of_each_pretended_thread():
    kernels = load_kernels()
    pool = kernels.Pool(2)
    x = np.ones((10, TASK_FLOATS), np.float32)
    pool.start_recording(3)
    assert pool.threads() == 3
    kernels.clear(x).run(pool)
    ((nanoseconds, (job,)),) = pool.stop_recording()
    tasks, in_ranges, serial_nanoseconds, claims = job
    assert (tasks, in_ranges) == (10, True) and not x.any()
    ranges = [(0, 0, 2), (0, 2, 3), (0, 3, 4), (1, 4, 6), (1, 6, 7), (2, 7, 9), (2, 9, 10)]
    assert [claim[:3] for claim in claims] == ranges
    assert nanoseconds >= serial_nanoseconds + sum(claim[3] for claim in claims) > 0

    kernels.clear(x).run(pool)
    assert pool.threads() == 2 and pool.stop_recording() == []


def test_a_barrier_is_timed():
    assert 0 < load_kernels().Pool(2).time_jobs(3) < 60


@pytest.mark.parametrize("clusters", [[], [(0, 0, 1024)], [(1, 0, 0)], [(1, 0, 1025)]])
def test_impossible_clusters_are_refused(clusters):
    with pytest.raises(ValueError, match="thread|speed"):
        load_kernels().Pool(clusters)
