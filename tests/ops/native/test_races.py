"""The thread pool and the kernels pass ThreadSanitizer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from stoker.ops.builds import instruction_sets
from support import programs
from support.checkpoints.wide import write_wide
from support.kernels.emulation.compiler import COMPILER, CSRC, compile_module, real_flags
from support.marks import full

PROGRAMS = Path(programs.__file__).parent


@pytest.fixture(scope="module")
def sanitizer():
    """The path of ThreadSanitizer's library."""
    path = subprocess.check_output([COMPILER, "-print-file-name=libtsan.so"], text=True).strip()
    if not Path(path).is_absolute():
        pytest.skip("the compiler has no ThreadSanitizer")
    return path


def run_sanitized(*command):
    """Returns what a program prints. It must end well, and with nothing reported."""
    # Older sanitizers cannot start if addresses are as random as newer kernels make them.
    may_fix_addresses = subprocess.call("setarch -R true 2> /dev/null", shell=True) == 0
    run = subprocess.run(
        ["setarch", "-R", *command] if may_fix_addresses else command,
        env=os.environ | {"TSAN_OPTIONS": "halt_on_error=1"},
        cwd=PROGRAMS.parents[1],
        capture_output=True,
        text=True,
        timeout=1200,
    )
    if "unexpected memory mapping" in run.stderr:
        pytest.skip("ThreadSanitizer cannot start on this kernel")
    assert run.returncode == 0 and "ThreadSanitizer" not in run.stderr, run.stderr
    return run.stdout


@pytest.mark.usefixtures("sanitizer")
@pytest.mark.parametrize("level, jobs", [("-O0", "40"), full("-O2", "1000")])
def test_the_pool_has_no_races(tmp_path, level, jobs):
    program = tmp_path / "stress_pool"
    command = [COMPILER, "-std=c++20", level, "-fsanitize=thread", "-pthread", "-o", program]
    command += ["-DSTOKER_MODULE=kernels", f"-I{CSRC}", PROGRAMS / "stress_pool.cpp"]
    subprocess.run(command, check=True)
    assert run_sanitized(program, jobs) == "passed\n"


@pytest.mark.full
@pytest.mark.parametrize("model", ["dense", "qwen3-next int4", "glm5-next"])
def test_the_kernels_have_no_races(tmp_path, sanitizer, model):
    kind, *quantization = model.split()
    write_wide(tmp_path, kind)
    build = instruction_sets()[0]
    library = compile_module(build, [*real_flags(build), "-fsanitize=thread"])
    variables = f"LD_PRELOAD={sanitizer}", f"STOKER_ISA={build}", "STOKER_THREADS=16"
    # NumPy's own threads are not instrumented.
    command = ["env", *variables, "OPENBLAS_NUM_THREADS=1", sys.executable]
    command += ["-m", "support.programs.run_with_library", library, tmp_path, *quantization]
    assert run_sanitized(*command) == "9\n"
