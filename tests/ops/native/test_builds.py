"""The choice among the builds of the kernels, and the check of those that are unproven."""

import errno
import importlib.machinery
import os
import signal
import sys
import time
import types

import numpy as np
import pytest

from stoker.cli.doctor import Report
from stoker.contract.errors import StartupError
from stoker.contract.settings import Settings
from stoker.ops import build_check, builds
from stoker.worker.doctor.inventory import describe_machine
from stoker.worker.startup.backends import why_slower_kernels

INSTALLED = builds.instruction_sets()
BEST = next(name for name in INSTALLED if name not in builds.UNPROVEN)
REAL = builds.load_kernels(BEST)


@pytest.fixture
def amx(monkeypatch):
    """Stands in for the AMX build of a processor that has it. Until it is changed, it works."""
    module = types.ModuleType("stoker.ops._kernels_amx")
    vars(module).update(vars(REAL) | {"__name__": module.__name__, "request_amx": lambda: 0})
    module.__spec__ = importlib.machinery.ModuleSpec(module.__name__, None)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(builds, "_runnable", lambda: ["amx", *INSTALLED[INSTALLED.index(BEST) :]])
    monkeypatch.delenv("STOKER_ISA", raising=False)
    builds.check_build.cache_clear()
    yield module
    builds.check_build.cache_clear()


def illegal(*_):
    signal.raise_signal(signal.SIGILL)


def hanging(*_):
    time.sleep(60)


def raising(*_):
    raise ValueError("no")


def without_the_last_inputs(out, x, *rest):
    return REAL.linear(out, np.pad(x[:, :-16], [(0, 0), (0, 16)]), *rest)


def with_nan(out, x, matrix, bias, _, *rest):
    return REAL.linear(out, x, matrix, bias, np.nan, *rest)


def slightly_off_for_one_row(out, x, matrix, bias, _, *rest):
    return REAL.linear(out, x, matrix, bias, 1.000001 if len(x) == 1 else 1, *rest)


def test_an_unproven_build_that_passes_is_used(amx):
    assert builds.load_kernels() is amx
    assert why_slower_kernels(Settings(model="", backend="native")) is None


@pytest.mark.parametrize(
    "linear, fault",
    [
        (illegal, "it crashed (Illegal instruction)"),
        pytest.param(hanging, "it hung", marks=pytest.mark.full),
        (raising, "it raised ValueError('no')"),
        (without_the_last_inputs, "a product in bf16 is wrong"),
        (with_nan, "a product in bf16 is wrong"),
        (slightly_off_for_one_row, "a product in bf16 depends on its batch"),
    ],
)
def test_one_that_fails_gives_way_to_the_next_best(amx, linear, fault, monkeypatch, capfd):
    amx.linear = linear
    if linear is hanging:
        monkeypatch.setattr(build_check, "MAX_SECONDS", 1)
    assert builds.load_kernels() is REAL
    notice = why_slower_kernels(Settings(model="", backend="native"))
    assert notice == f"the amx kernels failed their check: {fault}"
    assert capfd.readouterr() == ("", "")

    monkeypatch.setenv("STOKER_ISA", "AMX")
    with pytest.raises(StartupError, match="STOKER_ISA is amx, but the amx kernels failed"):
        builds.load_kernels()


@pytest.mark.parametrize("kind", ["float8", "int4", "int6", "int8"])
def test_the_check_tries_the_kernels_that_round_activations(amx, kind):
    class Matrix(REAL.Matrix):
        def __init__(self, dtype, *rest):
            super().__init__(dtype, *rest)
            self.is_broken = dtype == REAL.Dtype[kind]

        def scale(self, *arguments):
            *_, rounds = arguments
            return illegal() if self.is_broken and rounds else super().scale(*arguments)

    amx.Matrix = Matrix
    assert build_check.find_fault(amx, REAL) == "it crashed (Illegal instruction)"


@pytest.mark.parametrize("is_squeezed", [False, True])
def test_the_check_tries_plain_and_squeezed_bfloat16(amx, is_squeezed):
    class Matrix(REAL.Matrix):
        def __init__(self, dtype, *rest):
            super().__init__(dtype, *rest)
            self.is_bfloat16 = dtype == REAL.Dtype.bfloat16

        def adopt(self, memory, squeeze_tables):
            if self.is_bfloat16 and bool(squeeze_tables) == is_squeezed:
                illegal()
            super().adopt(memory, squeeze_tables)

    amx.Matrix = Matrix
    assert build_check.find_fault(amx, REAL) == "it crashed (Illegal instruction)"


def test_without_permission_amx_is_not_tried(amx):
    amx.request_amx, amx.linear = lambda: errno.EPERM, illegal
    refusal = "Linux does not let this process use AMX (Operation not permitted)"
    assert builds.choose_build() == (BEST, [refusal])
    with pytest.raises(StartupError, match="does not let"):
        builds.load_kernels("amx")


def test_a_proven_build_is_not_checked(amx, monkeypatch):
    monkeypatch.setenv("STOKER_ISA", BEST)
    monkeypatch.delattr(os, "fork")
    del amx.request_amx
    assert builds.load_kernels() is REAL


def test_only_installed_builds_are_offered(monkeypatch):
    foreign = "avx_vnni" if "neon_dot" in INSTALLED else "neon_dot"
    monkeypatch.setenv("STOKER_ISA", foreign)
    with pytest.raises(StartupError, match=f"runs only: {', '.join(INSTALLED)}$"):
        builds.load_kernels()
    monkeypatch.setattr(builds, "_runnable", lambda: [foreign, *INSTALLED])
    assert builds.instruction_sets() == INSTALLED
    with pytest.raises(StartupError, match=r"which this install lacks.*STOKER_ALL_KERNELS=ON"):
        builds.load_kernels()


@pytest.mark.parametrize(
    "change, line, is_fault",
    [
        ({}, "the amx kernels agree with the next best", False),
        ({"request_amx": lambda: errno.EPERM}, "Linux does not let this process use AMX", False),
        ({"linear": illegal}, "the amx kernels failed their check: it crashed", True),
    ],
)
def test_the_doctor_reports_each_unproven_build(amx, change, line, is_fault):
    vars(amx).update(change)
    report = Report(Settings(model=""))
    assert any(line in printed for printed in report.add(describe_machine(0)))
    assert [line in fault for fault in report.faults()] == [True] * is_fault
    assert report.as_json()["machines"][0]["builds"][0]["instruction_set"] == "amx"
