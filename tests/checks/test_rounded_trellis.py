"""The comparison behind `stoker doctor`, on EXL3's experts, which x86 rounds in bfloat16."""

import pytest

from stoker.checks.cases.calls import Tracer
from stoker.checks.cases.case import cases_of
from stoker.checks.cases.selection import at_sizes
from stoker.checks.compare import EXACT_TOLERANCE, Comparer, rounds_trellis
from stoker.checks.reference import ReferenceRunner
from stoker.checks.runner import Runner
from stoker.ops.layouts import Layout, MatrixShape
from stoker.ops.native import NativeOps
from stoker.ops.rows import Part, Trellis


def comparisons(ops, codebook, has_twin):
    tracer, layout = Tracer(ops), Layout("trellis", 4, codebook=codebook)

    def matrix(shape, roles):
        rows = [Trellis(None, None, None, 0, shape.outputs)]
        parts = [Part(layout, shape.outputs, rows, role=role) for role in roles]
        return tracer.matrix(shape, [parts] * shape.experts)

    gate_up = matrix(MatrixShape(250, 200, 4, gated=True), ["gate", "up"])
    down = matrix(MatrixShape(200, 250, 4), ["whole"])
    out, x, weights = (tracer.buffer((37, width)) for width in (200, 200, 2))
    experts, workspace = tracer.buffer((37, 2), "int32"), tracer.buffer((37, 2 * (250 + 200)))

    def forward(rows):
        routed = experts[:rows], weights[:rows]
        tracer.moe(out[:rows], x[:rows], *routed, gate_up, down, workspace[:rows], 1.0)

    tracer.capture(forward, 37)
    reference = ReferenceRunner(ops.dtype, 1, has_twin and rounds_trellis(ops))
    comparer = Comparer(Runner(ops), reference, replays=1)
    calls = at_sizes(list(tracer.calls), {1, 37})
    return [comparer.compare(case) for call in calls for case in cases_of(call, 0)]


@pytest.mark.parametrize("codebook", ["3inst", "mcg", "mul1"])
def test_the_twin_explains_nearly_all_of_the_error(codebook):
    results = comparisons(NativeOps("bfloat16", 1), codebook, has_twin=True)
    assert not any(each.fault for each in results)
    assert max(each.error for each in results) < 5e-4


def test_a_reference_that_does_not_round_is_allowed_for():
    results = comparisons(NativeOps("bfloat16", 1), "mcg", has_twin=False)
    assert {each.fault for each in results} == {None}


def test_float16_is_held_to_exact_arithmetic():
    results = comparisons(NativeOps("float16", 1), "mcg", has_twin=True)
    assert {(each.fault, each.tolerance) for each in results} == {(None, EXACT_TOLERANCE)}
