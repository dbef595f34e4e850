"""The Arm builds under QEMU, against this machine's kernels. The set-up is in the manual."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nanobind
import numpy as np
import pytest
import torch

from support.checkpoints.quantised import FORMATS, quantise_folder
from support.checkpoints.tiny import write_hybrid, write_model
from support.files import PROGRAMS, ROOT

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
PREFIX = os.environ.get("STOKER_TEST_ARM_PYTHON", "")
BUILDS = dict(
    re.findall(r"add_kernels\((portable|neon\w+) ?(.*)\)", (ROOT / "CMakeLists.txt").read_text())
)
PROCESSORS = {"portable": "cortex-a72", "neon_dot": "neoverse-n1", "neon_bf16": "max,pauth=off"}
WIDE = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 24, "num_attention_heads": 16}
PACKED = ["int4 with zeros", "int8 packed with zeros", "gptq reordered", "block fp8", "exl3"]

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(
        not (PREFIX and shutil.which(COMPILER) and shutil.which(EMULATOR)),
        reason=f"needs {COMPILER}, {EMULATOR} and STOKER_TEST_ARM_PYTHON",
    ),
]


@pytest.fixture(scope="module")
def arm_site(tmp_path_factory):
    """A folder that holds the package, its Arm kernels and what the probe imports."""
    site, (headers,) = tmp_path_factory.mktemp("site"), Path(PREFIX).glob("include/python3*")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", site]
    install += ["--only-binary=:all:", "--python-version", headers.name.removeprefix("python")]
    install += [f"--platform=manylinux{each}_aarch64" for each in ("2014", "_2_28")]
    subprocess.run([*install, "numpy", "msgspec"], check=True)
    shutil.copytree(ROOT / "src/stoker", site / "stoker", ignore=shutil.ignore_patterns("*.so"))

    binder = Path(nanobind.include_dir()).parent
    includes = [ROOT / "csrc", binder / "include", binder / "ext/robin_map/include", headers]
    build = [COMPILER, "-std=c++20", "-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off"]
    build += [f"-I{path}" for path in includes]
    library = [binder / "src/nb_combined.cpp", "-fno-strict-aliasing", "-c", "-o", site / "nb.o"]
    subprocess.run([*build, *library], check=True)
    for name, flags in BUILDS.items():
        module = [f"-DSTOKER_MODULE=_kernels_{name}", "-o", site / f"stoker/ops/_kernels_{name}.so"]
        sources = [ROOT / "csrc/bindings.cpp", site / "nb.o"]
        subprocess.run([*build, *flags.split(), "-shared", *module, *sources], check=True)
    return site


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


@pytest.mark.parametrize("build", BUILDS)
def test_an_arm_processor_gets_its_build_and_the_same_answers(arm_site, cases, build):
    python = [EMULATOR, "-cpu", PROCESSORS[build], "-L", "/usr/aarch64-linux-gnu"]
    emulated = probe([*python, f"{PREFIX}/bin/python3"], cases, PYTHONPATH=str(arm_site))
    for case, runs, own in zip(cases, emulated, probe([sys.executable], cases), strict=True):
        (backend, got), (_, want) = runs[0], own[0]
        assert f"({build}," in backend
        assert len(got) == 44 and all(run == runs[0] for run in runs), case
        error = np.abs(np.subtract(got, want)).mean()
        print(build, {**case, "model": ""}, f"{error:.1e}")
        # Builds differ in whether they round activations, to bf16 or to 8 bits.
        assert error < (1e-4 if case.get("dtype") == "float32" else 0.15), case
