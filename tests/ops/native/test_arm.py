"""The Arm builds under QEMU, against this machine's kernels. The set-up is in the manual."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from support.checkpoints.quantised import FORMATS, quantise_folder
from support.checkpoints.tiny import write_hybrid, write_model
from support.files import PROGRAMS, ROOT
from support.kernels.emulation import compiler

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
PREFIX = os.environ.get("STOKER_TEST_ARM_PYTHON", "")
LIBRARIES = ["-L", "/usr/aarch64-linux-gnu"]
# A processor that runs each build. QEMU has none with only one of i8mm and BF16, so those two are
# the best of their install and not of their processor.
PROCESSORS = {"portable": "cortex-a72", "neon_dot": "neoverse-n1"}
PROCESSORS |= dict.fromkeys(["neon_i8mm", "neon_bf16", "neon_i8mm_bf16"], "max,pauth=off")
WIDE = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 24, "num_attention_heads": 16}
PACKED = ["int4 with zeros", "int8 packed with zeros", "gptq reordered", "block fp8", "exl3"]

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(
        not (PREFIX and shutil.which(COMPILER) and shutil.which(EMULATOR)),
        reason=f"needs {COMPILER}, {EMULATOR} and STOKER_TEST_ARM_PYTHON",
    ),
]


def python_headers():
    (headers,) = Path(PREFIX).glob("include/python3*")
    return headers


@pytest.fixture(scope="module")
def arm_packages(tmp_path_factory):
    """A folder of the packages that the probe imports."""
    folder, version = tmp_path_factory.mktemp("packages"), python_headers().name[len("python") :]
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder]
    install += ["--only-binary=:all:", "--python-version", version]
    install += [f"--platform=manylinux{each}_aarch64" for each in ("2014", "_2_28")]
    subprocess.run([*install, "numpy", "msgspec", "webencodings"], check=True)
    return folder


def install_stoker(folder, builds):
    built_here = shutil.ignore_patterns("_kernels_*")
    shutil.copytree(ROOT / "src/stoker", folder / "stoker", ignore=built_here)
    for build in builds:
        flags = compiler.real_flags(build)
        library = compiler.compile_module(build, flags, COMPILER, python_headers())
        shutil.copy(library, folder / "stoker/ops")


def arm_python(processor):
    return [EMULATOR, "-cpu", processor, *LIBRARIES, f"{PREFIX}/bin/python3"]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    dense, *hybrids = (tmp_path_factory.mktemp("model") for _ in range(3))
    write_model(dense, dtype=torch.bfloat16, **WIDE)
    for folder, name in zip(hybrids, ("tiny-qwen3-next", "tiny-glm5-next"), strict=True):
        write_hybrid(folder, name, dtype=torch.bfloat16)
    cases = [{"model": str(dense), "dtype": each} for each in ("float32", "float16", "bfloat16")]
    cases += [{"model": str(each), "dtype": "float32"} for each in hybrids]
    cases += [{"model": str(dense), "dtype": "float16", "kv_cache_dtype": "fp8"}]
    cases += [{"model": str(dense), "quantization": each} for each in ("int4", "int8")]
    for name in PACKED:
        folder = shutil.copytree(dense, tmp_path_factory.mktemp("packed") / "model")
        quantise_folder(folder, FORMATS[name], lambda name: ".mlp." in name)
        cases += [{"model": str(folder), "dtype": each} for each in ("float32", "float16")]
    return cases


def probe(python, cases, **environment):
    command = [*python, PROGRAMS / "print_logprobs.py", json.dumps(cases)]
    environment = os.environ | {"STOKER_THREADS": "2"} | environment
    return json.loads(subprocess.check_output(command, env=environment))


def test_the_emulated_intrinsics_give_qemus_bits(tmp_path):
    source, arm, own = PROGRAMS / "print_neon.cpp", tmp_path / "arm", tmp_path / "own"
    flags = compiler.real_flags("neon_i8mm_bf16")
    subprocess.run([COMPILER, *flags, source, "-o", arm], check=True)
    flags = "-std=c++20", f"-I{compiler.HERE / 'arm'}"
    subprocess.run([compiler.COMPILER, *flags, source, "-o", own], check=True)
    want = subprocess.check_output([EMULATOR, "-cpu", "max", *LIBRARIES, arm]).splitlines()
    assert subprocess.check_output([own]).splitlines() == want != []


@pytest.mark.parametrize(
    "processor, runnable",
    [
        ("cortex-a72", "portable;"),
        ("neoverse-n1", "neon_dot;portable;"),
        ("max", "neon_i8mm_bf16;neon_bf16;neon_i8mm;neon_dot;portable;"),
    ],
)
def test_a_processor_is_offered_the_builds_that_it_runs(tmp_path, processor, runnable):
    source, program = ROOT / "csrc/print_instruction_sets.cpp", tmp_path / "program"
    subprocess.run([COMPILER, source, "-o", program], check=True)
    command = [EMULATOR, "-cpu", processor, *LIBRARIES, program]
    assert subprocess.check_output(command, text=True) == runnable


@pytest.mark.parametrize("build", PROCESSORS)
def test_a_build_passes_its_check_and_gives_the_same_answers(arm_packages, cases, build, tmp_path):
    install_stoker(tmp_path, {build, "portable"})
    emulated = probe(arm_python(PROCESSORS[build]), cases, PYTHONPATH=f"{tmp_path}:{arm_packages}")
    for case, runs, own in zip(cases, emulated, probe([sys.executable], cases), strict=True):
        (backend, got), (_, want) = runs[0], own[0]
        assert f"({build}," in backend
        assert len(got) == 44 and all(run == runs[0] for run in runs), case
        error = np.abs(np.subtract(got, want)).mean()
        print(build, {**case, "model": ""}, f"{error:.1e}")
        # Builds differ in whether they round activations, to bf16 or to 8 bits.
        assert error < (1e-4 if case.get("dtype") == "float32" else 0.15), case
