"""The builds that a plain install here may lack: which are compiled, and whether they are right."""

import os
import platform
import re
import shutil
import subprocess
import sys

import nanobind
import pytest

from stoker.ops import build_check, builds
from support.files import PROGRAMS, ROOT
from support.http.server import serve
from support.kernels.emulation import environment_offering
from support.kernels.emulation.compiler import COMPILER, HERE, compile_module, real_flags
from support.kernels.emulation.offering import import_library

SUITES = [
    "tests/ops/conformance",
    "tests/ops/native/test_same_bits.py",
    "tests/e2e/test_identity.py",
]
COMMON = "avx512_bf16 avx512 avx2"
SAPPHIRE_RAPIDS = "amx avx512_bf16 avx512_vnni avx512 avx_vnni avx2"
ZEN_5 = "avx512_bf16 avx512_vnni avx512 avx_vnni avx2"
CASCADE_LAKE = "avx512_vnni avx512 avx2"
ALDER_LAKE = "avx_vnni avx2"

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulation is for x86"),
]


@pytest.mark.parametrize("build", ["amx", "avx512_vnni", "avx_vnni", "neon_i8mm", "neon_i8mm_bf16"])
def test_a_build_passes_the_conformance_and_identity_suites(build):
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not gpu and not full", *SUITES]
    environment = os.environ | {"STOKER_TEST_ISA": build}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]


def test_the_emulated_amx_sums_and_faults_as_documented(tmp_path):
    program = tmp_path / "program"
    flags = ["-std=c++20", "-Wno-psabi", "-pthread", f"-I{HERE}", f"-I{HERE / 'avx512'}"]
    subprocess.run([COMPILER, *flags, PROGRAMS / "misuse_amx.cpp", "-o", program], check=True)
    assert subprocess.check_output([program, "rightly"], text=True) == "2 0\n"
    for misuse, fault in {
        "17 rows": "too many rows",
        "unequal depths": "differ in depth",
        "a reserved byte": "reserved byte",
        "no permission": "permission",
        "another thread": "this thread has not configured",
        "one tile twice": "one tile twice",
        "an unconfigured tile": "not configured",
    }.items():
        done = subprocess.run([program, misuse], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode != 0 and fault in done.stderr


def test_the_real_amx_build_gives_way_on_a_processor_without_amx(tiny):
    best = builds.instruction_sets()[0]
    if best != "avx512_bf16":
        pytest.skip("needs a processor that runs all of the build but AMX")
    library = compile_module("amx", real_flags("amx"))
    fault = build_check.find_fault(import_library(library), builds.load_kernels(best))
    assert fault == "it crashed (Illegal instruction)"
    with serve(tiny, env=os.environ | environment_offering(library)) as server:
        log = server.log
    assert "Using slower kernels, because Linux does not let this process use AMX" in log
    assert f"native ({best}," in log


def configured(folder, *options):
    """Returns the builds that CMake would compile, apart from the portable one."""
    if not shutil.which("cmake"):
        pytest.skip("needs cmake")
    command = ["cmake", "-S", ROOT, "-B", folder, f"-DPython_EXECUTABLE={sys.executable}"]
    command += [f"-Dnanobind_DIR={nanobind.cmake_dir()}", *options]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    *names, last = re.findall(r"Building the kernels for (\w+)", output)
    assert last == "portable"
    return " ".join(names)


def pretending(runnable):
    return f"-DSTOKER_RUNNABLE={runnable.replace(' ', ';')}"


def test_an_install_has_the_common_builds_and_this_processors_best(tmp_path):
    assert builds.instruction_sets()[0] in configured(tmp_path).split()
    for runnable, plain, only_runnable in [
        (SAPPHIRE_RAPIDS, f"amx {COMMON}", f"amx {COMMON}"),
        (ZEN_5, COMMON, COMMON),
        (CASCADE_LAKE, "avx512_bf16 avx512_vnni avx512 avx2", CASCADE_LAKE),
        (ALDER_LAKE, "avx512_bf16 avx512 avx_vnni avx2", ALDER_LAKE),
        ("avx2", COMMON, "avx2"),
    ]:
        for only, want in [("ON", only_runnable), ("OFF", plain)]:
            option = f"-DSTOKER_THIS_MACHINE_ONLY={only}"
            assert configured(tmp_path, pretending(runnable), option) == want
    assert configured(tmp_path, "-DSTOKER_ALL_KERNELS=ON") == SAPPHIRE_RAPIDS


def test_a_build_whose_flags_the_compiler_lacks_is_left_out(tmp_path):
    compiler = tmp_path / "old-compiler"
    compiler.write_text(f'#!/bin/sh\ncase "$*" in *-mamx*) exit 1;; esac\nexec {COMPILER} "$@"\n')
    compiler.chmod(0o755)
    options = pretending(SAPPHIRE_RAPIDS), f"-DCMAKE_CXX_COMPILER={compiler}"
    assert configured(tmp_path / "build", *options) == COMMON
