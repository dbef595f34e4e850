"""Compiles the kernels for the tests, and keeps them in `build/` until the source changes."""

import fcntl
import hashlib
import os
import re
import subprocess
import sysconfig
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[3]
CSRC = ROOT / "csrc"
COMPILER = os.environ.get("CXX", "c++")
COMMON = ["-std=c++20", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-ffp-contract=off"]
COMMON += ["-w", "-Wno-psabi", "-DNB_DOMAIN=tests"]
QUICK = ["-O1", "-Dalways_inline=", "-D_Pragma(text)="]  # Unrolling would take minutes.
ARM_MACROS = {
    "dotprod": "__ARM_FEATURE_DOTPROD",
    "i8mm": "__ARM_FEATURE_MATMUL_INT8",
    "bf16": "__ARM_FEATURE_BF16_VECTOR_ARITHMETIC",
}


def real_flags(build):
    """Returns the flags that CMakeLists.txt gives a build."""
    if build == "portable":
        return []
    words = re.search(rf"^set\({build} (.+)\)$", (ROOT / "CMakeLists.txt").read_text(), re.M)[1]
    return re.sub(r"\$\{(\w+)\}", lambda base: " ".join(real_flags(base[1])), words).split()


def flags_for_here(build):
    """Returns flags with which a build runs on this processor, emulating only what it lacks."""
    if build.startswith("neon"):
        features = real_flags(build)[0].split("+")[1:]
        macros = [f"-D{ARM_MACROS[feature]}" for feature in features]
        return [*_host_flags(), *macros, f"-I{HERE / 'arm'}", "-include", HERE / "arm/host.h"]
    if _runs_here(build):
        return real_flags(build)
    if build == "amx":
        return [*flags_for_here("avx512_bf16"), "-include", HERE / "amx.h"]
    if build == "avx_vnni":
        return [*real_flags("avx2"), "-include", HERE / "avx_vnni.h"]
    return emulated_avx512(build)


def emulated_avx512(build):
    macros = ["-D__SSE2__", "-D__AVX512F__", "-D__AVX512VNNI__"]
    macros += ["-D__AVX512BF16__"] * build.endswith("bf16")
    return [*_host_flags(), *macros, f"-I{HERE / 'avx512'}"]


def compile_module(build, flags, compiler=COMPILER, python_headers=None):
    """Returns the path of a build's extension module."""
    import nanobind  # A GPU machine builds no C++, and so lacks it.

    binder = Path(nanobind.include_dir()).parent
    includes = [CSRC, binder / "include", binder / "ext/robin_map/include"]
    includes.append(python_headers or sysconfig.get_path("include"))
    command = [compiler, *COMMON, *(f"-I{path}" for path in includes)]
    runtime = binder / "src/nb_combined.cpp"
    runtime = _compile("nanobind.o", [*command, "-O1", "-c", runtime], [runtime])
    command += [*QUICK, *flags, f"-DSTOKER_MODULE=_kernels_{build}", "-shared", "-pthread"]
    sources = [*CSRC.rglob("*.h"), *CSRC.rglob("*.cpp"), *HERE.rglob("*.h"), runtime]
    return _compile(f"_kernels_{build}.so", [*command, CSRC / "bindings.cpp", runtime], sources)


def _compile(name, command, sources):
    """Runs a compiler, unless it has made its output from the same sources already."""
    folder = ROOT / "build/test-kernels" / hashlib.sha256(repr(command).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()
    with (folder / "sources.sha256").open("a+") as stamp:
        fcntl.flock(stamp, fcntl.LOCK_EX)  # Another process of pytest may want the same file.
        stamp.seek(0)
        if stamp.read() != digest:
            stamp.truncate(0)
            subprocess.run([*command, "-o", folder / name], check=True)
            stamp.write(digest)
    return folder / name


def _host_flags():
    """They keep multiply-adds from being library calls, and are hidden from the kernels."""
    return ["-mavx2", "-mfma", "-mf16c", "-U__AVX2__"] if _runs_here("avx2") else []


def _runs_here(build):
    macros = {"__" + flag[2:].upper().replace("-", "_") + "__" for flag in real_flags(build)}
    return macros <= _native_macros()


@cache
def _native_macros():
    command = [COMPILER, "-march=native", "-dM", "-E", "-x", "c++", os.devnull]
    return set(subprocess.check_output(command, text=True).split())
