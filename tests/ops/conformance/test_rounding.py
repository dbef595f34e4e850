"""Every backend rounds floats to the same weights as the reference, and those are good ones."""

import numpy as np
import pytest

from stoker.ops.layouts import Layout, MatrixShape
from stoker.ops.rows import TABLES, Floats, Part
from stoker.ops.torch import TorchOps
from support.kernels.comparison import Guarded, normal, put, stored_bytes
from support.marks import full

KINDS = ["int4", "int5", "int6", "int8"]


def rounded(ops, kind, weights, stored="float32", importance=None, peaks=None):
    """Packs the rows in two runs that share a panel, and reads them back."""
    rows, inputs = weights.shape
    runs = [
        Floats(stored_bytes(weights[run], stored), stored, importance, peaks)
        for run in (slice(rows // 3), slice(rows // 3, rows))
    ]
    if peaks is not None:
        runs = [
            runs[0]._replace(peaks=peaks[: rows // 3]),
            runs[1]._replace(peaks=peaks[rows // 3 :]),
        ]
    part = Part(Layout.rounded(kind, inputs), rows, runs)
    packed = ops.matrix(MatrixShape(rows, inputs), [[part]])
    out = Guarded(ops, np.zeros((rows, inputs)))
    ops.embed(out.out, put(ops, np.arange(rows), "int32"), packed, 1.0)
    return out.result()


def reference(*arguments, **options):
    return rounded(TorchOps("float32", 1), *arguments, **options)


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


def awkward_weights(rows, inputs):
    weights = normal(rows, inputs)
    weights[7] = 0
    weights[8] *= 1e-42
    weights[9, :32] = 0
    weights[10, :32] = 0.7
    weights[11] = np.sign(weights[11])
    weights[12] = np.abs(weights[12]) + 3
    weights[13, 5] = -300
    weights[14] *= 1e30
    weights[15] *= 1e-30
    return weights


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "rows, inputs, stored, is_guided",
    [(37, 333, "bfloat16", True), (21, 65, "float32", False), full(576, 1536, "bfloat16", True)],
)
def test_rounding_matches_the_twin(plain_ops, kind, rows, inputs, stored, is_guided):
    weights, hints = awkward_weights(rows, inputs), {}
    if is_guided:
        hints["importance"] = np.minimum(1 + normal(inputs) ** 6, 256)
        hints["peaks"] = 1.5 * np.abs(weights).max(1)
    got, want = (
        rounded(plain_ops, kind, weights, stored, **hints),
        reference(kind, weights, stored, **hints),
    )
    # The levels are the same, but a backend may fuse the multiply and the add that decode them.
    assert (np.abs(got - want) <= 1e-6 * np.abs(weights).max(1, keepdims=True) + 1e-37).all()


@pytest.mark.parametrize("kind", ["int4", "int8"])
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_broken_weight_is_not_rounded_to_a_sound_one(plain_ops, kind, poison):
    weights = normal(5, 70)
    weights[3, 40] = poison
    got = rounded(plain_ops, kind, weights)
    assert not np.isfinite(got[3, 40]) and np.isfinite(np.delete(got, 3, 0)).all()


@pytest.mark.parametrize(
    "kind, error", [("int4", 0.073), ("int5", 0.036), ("int6", 0.018), ("int8", 0.006)]
)
def test_the_error_on_bell_shaped_weights(kind, error):
    weights = normal(64, 512)
    assert rms(reference(kind, weights) - weights) < error


def test_int4_is_closer_than_iq4_nl_with_the_best_of_many_scales():
    weights = normal(16, 512)
    spans, table = weights.reshape(-1, 32, 1), np.array(TABLES["iq4"], np.float32)
    scales = np.abs(spans).max(1, keepdims=True) / 127
    factors = [sign * size for sign in (-1, 1) for size in np.linspace(0.8, 1.25, 30)]
    errors = [np.square(spans - scales * each * table).min(2).mean(1) for each in factors]
    assert rms(reference("int4", weights) - weights) < np.sqrt(np.min(errors, 0).mean())
    assert Layout.rounded("int4", 512).size(16, 512) < 1.015 * weights.size * 18 / 32


def test_awkward_rows_lose_little():
    weights = awkward_weights(16, 256).astype(np.float64)
    errors = reference("int4", weights.astype(np.float32)) - weights
    assert not errors[7].any() and not errors[9, :32].any()
    assert np.abs(errors[10, :32]).max() < 0.01 and np.abs(errors[11]).max() < 0.01
    assert (
        rms(errors[12]) < 0.06 and rms(errors[14] / 1e30) < 0.08 and rms(errors[15] * 1e30) < 0.08
    )
    # A huge weight coarsens its own span, but must not cost the rest of its row more than a bit.
    assert abs(errors[13, 5]) < 3 and rms(errors[13, 32:]) < 0.15


def test_an_important_input_is_rounded_more_closely():
    weights, importance = normal(64, 256), np.ones(256, np.float32)
    importance[3::32] = 256
    errors = reference("int4", weights, importance=importance) - weights
    assert rms(errors[:, 3::32]) < 0.02 and rms(errors) < 0.085
