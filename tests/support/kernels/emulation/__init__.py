"""Builds the AVX-512 kernels against `immintrin.h` here, for processors without them."""

import importlib.util
import os
import subprocess
import sysconfig
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from stoker.ops.native import instruction_sets
from support.files import ROOT

HERE = Path(__file__).parent
CSRC = ROOT / "csrc"
# Both have VNNI, since the integer products without it are in assembly.
EMULATED = {"emulated_avx512": [], "emulated_avx512_bf16": ["-D__AVX512BF16__"]}


@cache
def emulated_kernels(build):
    import nanobind  # A GPU machine builds no C++, and so lacks it.

    name, package = f"_kernels_{build}", Path(nanobind.include_dir()).parent
    includes = [HERE, CSRC, package / "include", package / "ext/robin_map/include"]
    with TemporaryDirectory() as folder:
        library = Path(folder, name + ".so")
        command = [os.environ.get("CXX", "c++"), "-std=c++20", "-w", "-Wno-psabi"]
        command += ["-O1", "-Dalways_inline=", "-D_Pragma(text)="]  # unrolling would take minutes
        command += ["-shared", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
        command += ["-ffp-contract=off", "-D__SSE2__", "-D__AVX512F__", *EMULATED[build]]
        command += ["-D__AVX512VNNI__", f"-DSTOKER_MODULE={name}", "-DNB_DOMAIN=emulated"]
        if "avx2" in instruction_sets():  # so that multiply-adds are not library calls
            command += ["-mavx2", "-mfma", "-mf16c", "-U__AVX2__"]
        command += [f"-I{path}" for path in (*includes, sysconfig.get_path("include"))]
        command += [CSRC / "bindings.cpp", package / "src/nb_combined.cpp", "-o", library]
        subprocess.run(command, check=True)
        spec = importlib.util.spec_from_file_location(name, library)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return module
