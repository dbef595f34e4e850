"""Layers pass arguments by keyword, so all that stands in for `Backend` must share its names."""

import inspect

import pytest
from triton.backends.compiler import GPUTarget

from stoker.checks.cases.calls import COMPUTING_OPS, Tracer, has_kernel
from stoker.ops.backend import Backend
from stoker.ops.native import NativeOps
from stoker.ops.torch import TorchOps
from stoker.ops.triton.backend import TrialOps, TritonOps
from stoker.ops.triton.dry_run import DryRunDevice, DryRunOps
from stoker.ops.triton.kernel import Hardware

METHODS = [
    name for name, _ in inspect.getmembers(Backend, inspect.isfunction) if not name.startswith("_")
]
METHODS.remove("pulse")  # an attribute that the worker replaces


def parameters_of(method):
    parameters = inspect.signature(method).parameters.values()
    return [(each.name, each.kind, each.default) for each in parameters]


@pytest.mark.parametrize("backend", [NativeOps, TorchOps, TritonOps, TrialOps, DryRunOps, Tracer])
def test_every_method_has_the_interfaces_names_order_and_defaults(backend):
    """The tracer has no methods for the computing ops, which the next test covers."""
    defined = [name for name in METHODS if hasattr(backend, name)]
    assert "matrix" in defined
    got = {name: parameters_of(getattr(backend, name)) for name in defined}
    assert got == {name: parameters_of(getattr(Backend, name)) for name in defined}


@pytest.mark.parametrize("op", sorted(COMPUTING_OPS - {"linear_pair"}))  # It takes no arrays.
def test_the_tracer_records_the_same_call_from_keywords_as_from_positions(op):
    hardware = Hardware(GPUTarget("cuda", 90, 32), processors=132, shared_bytes=227 << 10)
    gpu = TritonOps("float32", 1, DryRunDevice(hardware))
    tracer = Tracer(gpu if has_kernel(gpu, op) else NativeOps("float32", 1))
    names = list(inspect.signature(getattr(Backend, op)).parameters)[1:]
    arguments = {name: tracer.buffer((2, width)) for width, name in enumerate(names, start=1)}
    getattr(tracer, op)(*arguments.values())
    getattr(tracer, op)(**dict(reversed(arguments.items())))
    (call,) = tracer.calls
    assert list(call.arguments) == names
