"""Runs builds of the kernels that this install lacks, or that this processor cannot run.

The two in `EMULATED` are parameters of the kernels' `full` tests. Any other build can take the
place of the installed ones for a whole run of pytest, workers included:

    STOKER_TEST_ISA=amx pytest tests/ops/conformance tests/e2e/test_identity.py -m "not gpu"

`compiler.py` makes the module, with the headers here in place of any missing instructions.
"""

import os
from functools import cache
from pathlib import Path

from stoker.ops import builds
from support.kernels.emulation.compiler import compile_module, emulated_avx512, flags_for_here
from support.kernels.emulation.offering import LIBRARY_VARIABLE, import_library, offer

# Both have VNNI, since the integer products without it are in assembly.
EMULATED = {"emulated_avx512": "avx512_vnni", "emulated_avx512_bf16": "avx512_bf16"}
ONLY_BUILD = os.environ.get("STOKER_TEST_ISA")


@cache
def emulated_kernels(build):
    return import_library(compile_module(build, emulated_avx512(EMULATED[build])))


def use_only_build():
    """Makes this process and its children run STOKER_TEST_ISA's build, if it names one."""
    if not ONLY_BUILD:
        return
    os.environ["STOKER_ISA"] = ONLY_BUILD
    if ONLY_BUILD not in builds.instruction_sets():
        library = compile_module(ONLY_BUILD, flags_for_here(ONLY_BUILD))
        os.environ |= environment_offering(library)
        offer(library)


def environment_offering(library):
    """Returns the variables under which a worker takes a compiled module for its best build."""
    python_path = Path(__file__).with_name("python_path")
    return {"PYTHONPATH": str(python_path), LIBRARY_VARIABLE: str(library)}
