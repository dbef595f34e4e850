"""Chooses among the builds of the C++ kernels. There is one for each instruction set."""

import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

from stoker.contract.errors import StartupError, short_repr

# These have run only under emulation, so a start compares each with the next best before using it.
UNPROVEN = frozenset({"amx", "neon_i8mm_bf16", "neon_bf16", "neon_i8mm", "neon_dot"})


class Choice(NamedTuple):
    name: str
    passed_over: list[str]  # a sentence for each better build, which says why it is not used


def instruction_sets() -> list[str]:
    """Returns the installed builds that this processor can run, best first."""
    return [name for name in _runnable() if _is_installed(name)]


def rounds_to_bfloat16(name: str) -> bool:
    """Returns whether a build rounds activations to bf16 before it multiplies them by bf16."""
    return name.endswith(("bf16", "amx"))


def has_integer_trellis(name: str) -> bool:
    """Returns whether a build can multiply EXL3's weights as integers, which rounds them."""
    return not name.startswith(("portable", "neon"))


def load_kernels(name: str | None = None) -> Any:
    """Imports the named build, unchecked, or else the one that `choose_build` gives."""
    name = _offered(name) if name else choose_build().name
    if reason := why_refused(name):
        raise StartupError(reason)
    return _import(name)


def choose_build() -> Choice:
    """Returns STOKER_ISA's build, or else the best that works."""
    if name := os.environ.get("STOKER_ISA"):
        name = _offered(name)
        if reason := why_refused(name) or check_build(name):
            raise StartupError(f"STOKER_ISA is {name}, but {reason}")
        return Choice(name, [])
    passed_over: list[str] = []
    *better, last = _offers()
    for name in better:
        if not (reason := why_refused(name) or check_build(name)):
            return Choice(name, passed_over)
        passed_over.append(reason)
    return Choice(last, passed_over)


def why_refused(name: str) -> str | None:
    """Asks Linux for any permission that a build needs, and returns why it was not given."""
    if name == "amx" and (error := _import(name).request_amx()):
        return f"Linux does not let this process use AMX ({os.strerror(error)})"
    return None


@cache
def check_build(name: str) -> str | None:
    """Compares an unproven build with the next best, and returns what is wrong with it."""
    if name not in UNPROVEN:
        return None
    from stoker.ops.build_check import find_fault

    names = instruction_sets()
    fault = find_fault(_import(name), _import(names[names.index(name) + 1]))
    return fault and f"the {name} kernels failed their check: {fault}"


def _offers() -> list[str]:
    if names := instruction_sets():
        return names
    raise StartupError(
        "Stoker was installed without its CPU kernels, and is not using a GPU; "
        "--backend triton says why not, and installing without wheel.cmake=false builds them"
    )


def _offered(name: str) -> str:
    """Returns a build's name in lower case, and refuses one that cannot be used here."""
    name, names = name.lower(), _offers()
    if name in names:
        return name
    if name in _runnable():
        raise StartupError(
            f"STOKER_ISA is {name}, which this install lacks; it has {', '.join(names)}, and "
            "installing with --config-settings=cmake.define.STOKER_ALL_KERNELS=ON builds the rest"
        )
    raise StartupError(
        f"STOKER_ISA is {short_repr(name)}, but this processor runs only: {', '.join(names)}"
    )


def _runnable() -> list[str]:
    """A GPU-only install has no build at all, and so nothing that could ask the processor."""
    return list(_import("portable").instruction_sets()) if _is_installed("portable") else []


def _is_installed(name: str) -> bool:
    return find_spec(f"stoker.ops._kernels_{name}") is not None


def _import(name: str) -> Any:
    return import_module(f"stoker.ops._kernels_{name}")
