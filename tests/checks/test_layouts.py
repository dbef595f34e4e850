"""The comparison behind `stoker doctor`, on the layouts of GGUF's types and the 4-bit floats."""

import numpy as np
import pytest

from stoker.checks.cases.calls import Tracer
from stoker.checks.cases.case import cases_of
from stoker.checks.cases.selection import at_sizes
from stoker.checks.cases.weights import PERIOD_ROWS
from stoker.checks.compare import Comparer
from stoker.checks.reference import ReferenceRunner
from stoker.checks.runner import Runner
from stoker.ops.layouts import MatrixShape
from stoker.ops.native import NativeOps
from stoker.ops.rows import Part
from support.kernels.layouts import LAYOUTS, layout_of
from support.kernels.triton_backend import triton_ops


def faults(ops, name, outputs=PERIOD_ROWS + 20):
    """By default the matrix ends in a part of the rows that repeat."""
    tracer = Tracer(ops)
    out, x = tracer.buffer((37, outputs)), tracer.buffer((37, 288))
    part = Part(layout_of(name, 288), outputs, rows=[])
    matrix = tracer.matrix(MatrixShape(outputs, 288, gated=True), [[part]])
    tracer.capture(lambda rows: tracer.linear(out[:rows], x[:rows], matrix), 37)
    cases = [case for call in at_sizes(list(tracer.calls), {1, 37}) for case in cases_of(call, 0)]
    assert cases
    comparer = Comparer(Runner(ops), ReferenceRunner(ops.dtype, 1), replays=1)
    return [fault for case in cases if (fault := comparer.compare(case).fault)]


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.full)])
def test_the_cpu_kernels_pass(name, dtype):
    assert not faults(NativeOps(dtype, 1), name)


@pytest.mark.full
@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYOUTS)
def test_the_triton_kernels_pass(name):
    assert not faults(triton_ops("bfloat16"), name, outputs=40)


@pytest.mark.parametrize("field", ["high_bits", "minimums", "super_scales", "super_minimums"])
def test_a_field_that_is_read_from_the_wrong_place_is_noticed(monkeypatch, field):
    ops = NativeOps("bfloat16", 1)
    matrix = ops.matrix

    def misread(rows):
        return rows._replace(**{field: np.roll(getattr(rows, field), 1, axis=-1)})

    def spoiled(shape, experts):
        ((part,),) = experts
        return matrix(shape, [[part._replace(rows=list(map(misread, part.rows)))]])

    monkeypatch.setattr(ops, "matrix", spoiled)
    assert faults(ops, "Q5_K", outputs=40)
