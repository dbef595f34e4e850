"""Matrix products, norms, pointwise ops and experts against the reference, on ragged sizes."""

from functools import partial

import numpy as np
import pytest

from stoker.ops.interface import Glu
from stoker.ops.torch import TorchOps
from support.kernels.cases import gated_linear
from support.kernels.comparison import (
    DTYPES,
    Guarded,
    agree,
    matrix,
    normal,
    put,
    weights_with_outliers,
)


@pytest.mark.parametrize("outputs, inputs", [(8, 8), (12, 24), (37, 50), (112, 96), (160, 304)])
@pytest.mark.parametrize("gated", [False, True])
def test_linear(ops, outputs, inputs, gated):
    weights = weights_with_outliers(1, outputs * (1 + gated), inputs)

    def case(ops):
        packed, results = matrix(ops, weights, gated=gated), []
        for rows in [*range(1, 15), 29]:
            out = Guarded(ops, normal(rows, outputs))
            bias = put(ops, normal(weights.shape[1])) if rows % 2 else None
            ops.linear(out.out, put(ops, normal(rows, inputs)), packed, bias, 0.5, rows % 3 == 0)
            results.append(out.result())
        return np.concatenate(results)

    agree(ops, case)


@pytest.mark.parametrize("stored", DTYPES)
@pytest.mark.parametrize("shape", [(37, 21), (320, 96)])
def test_embedding_returns_every_weight_exactly(ops, stored, shape):
    weights = weights_with_outliers(1, *shape)
    weights[0, 5, :6] = [6e-8, -3e-5, 65504, 1 + 2**-8, 1 + 3 * 2**-11, np.inf]

    def case(ops):
        out = Guarded(ops, np.ones((shape[0] + 3, shape[1])))
        tokens = put(ops, [-1, 6, 7 + shape[0], *range(7, 7 + shape[0])][::-1], "int32")
        ops.embed(out.out, tokens, matrix(ops, weights, stored=stored), 2.0, first=7)
        return out.result()

    assert np.array_equal(case(ops), case(TorchOps(ops.dtype, 1)))


@pytest.mark.parametrize("width, run", [(8, 8), (36, 12), (48, 24), (1001, 1001)])
def test_rms_norm(plain_ops, width, run):
    def case(ops):
        x = Guarded(ops, 5 * normal(41, width))
        ops.rms_norm(x.out, x.out, put(ops, normal(run)), 1e-2)
        return x.result()

    agree(plain_ops, case)


@pytest.mark.parametrize("head_dim, rotated", [(8, 8), (12, 12), (24, 6), (80, 80)])
def test_rope(plain_ops, head_dim, rotated):
    def case(ops):
        positions = put(ops, [0, 1, 77, 4095, 300_000], "int32")
        angles, x = Guarded(ops, np.zeros((5, rotated))), Guarded(ops, normal(5, 3 * head_dim))
        ops.rope_angles(angles.out, positions, put(ops, 0.7 ** np.arange(rotated // 2)), 1.2)
        ops.rope(x.out, angles.out, head_dim)
        return np.hstack([angles.result(), x.result()])

    agree(plain_ops, case)


@pytest.mark.parametrize("width", [1, 12, 1001])
def test_layer_norm(plain_ops, width):
    def case(ops):
        x = Guarded(ops, 5 * normal(41, width) + 3)
        ops.layer_norm(x.out, x.out, put(ops, normal(width)), put(ops, normal(width, seed=1)), 1e-2)
        return x.result()

    agree(plain_ops, case)


@pytest.mark.parametrize("kind", ["sigmoid", "silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("gate", [0, 1, 37])
def test_activate(plain_ops, kind, gate):
    def case(ops):
        x = Guarded(ops, 3 * normal(9, 37))
        ops.activate(x.out, kind, put(ops, 3 * normal(9, gate, seed=1)) if gate else None)
        return x.result()

    agree(plain_ops, case)


@pytest.mark.parametrize("heads, head_dim", [(19, 5), (3, 128), (37, 1)])
def test_a_softplus_gate_for_each_head(plain_ops, heads, head_dim):
    def case(ops):
        x = Guarded(ops, normal(9, heads * head_dim))
        ops.activate(x.out, "softplus", put(ops, 12 * normal(9, heads, seed=1)))
        return x.result()

    agree(plain_ops, case)


@pytest.mark.parametrize("width", [37, 8203])
def test_soft_cap(plain_ops, width):
    def case(ops):
        x = Guarded(ops, normal(3, width) * [[0.1], [30], [1e4]])
        ops.soft_cap(x.out, 20.0)
        return x.result()

    agree(plain_ops, case)


def test_scale_by_position(plain_ops):
    def case(ops):
        x = Guarded(ops, normal(5, 37))
        ops.scale_by_position(x.out, put(ops, [0, 99, 100, 299, 250_000], "int32"), 0.3, 100)
        return x.result()

    agree(plain_ops, case)


@pytest.mark.parametrize(
    "glu", [Glu("silu", 1.5), Glu("gelu_tanh", 1.5), Glu("gelu_tanh")], ids=str
)
@pytest.mark.parametrize("rows, outputs, inputs", [(1, 7, 48), (13, 70, 530), (40, 1536, 48)])
def test_one_gated_matrix_takes_any_activation(ops, glu, rows, outputs, inputs):
    agree(ops, partial(gated_linear, glu=glu, rows=rows, outputs=outputs, inputs=inputs))


@pytest.mark.parametrize("rows", [1, 37])
def test_gelu_with_a_limit_at_a_real_size(plain_ops, rows):
    glu = Glu("gelu_tanh", 1.5)
    agree(plain_ops, partial(gated_linear, glu=glu, rows=rows, outputs=2048, inputs=640))


@pytest.mark.parametrize("rows, width", [(1, 1), (3, 13), (37, 2048)])
def test_add(plain_ops, rows, width):
    x, y = normal(rows, width), normal(rows, width, seed=1)
    total = Guarded(plain_ops, x)
    plain_ops.add(total.out, put(plain_ops, y))
    np.testing.assert_array_equal(total.result(), x + y)


@pytest.mark.parametrize("rows, width", [(3, 13), (37, 1152)])
@pytest.mark.parametrize("is_shared", [False, True])
def test_rescale(plain_ops, rows, width, is_shared):
    x = normal(rows, width)
    scales, centres = (normal(1 if is_shared else width, seed=seed) for seed in (1, 2))
    scaled, centred = Guarded(plain_ops, x), Guarded(plain_ops, x)
    plain_ops.rescale(scaled.out, put(plain_ops, scales))
    plain_ops.rescale(centred.out, put(plain_ops, scales), put(plain_ops, centres))
    np.testing.assert_array_equal(scaled.result(), x * scales)
    np.testing.assert_array_equal(centred.result(), (x - centres) * scales)


@pytest.mark.parametrize("rows, width", [(3, 13), (37, 3072)])
@pytest.mark.parametrize("bounds", [(-0.5, 0.25), (-np.inf, np.inf)], ids=["finite", "open"])
def test_clamp(plain_ops, rows, width, bounds):
    x = normal(rows, width)
    x[0, :3] = np.nan, np.inf, -np.inf
    out = Guarded(plain_ops, np.zeros((rows, width)))
    plain_ops.clamp(out.out, put(plain_ops, x), put(plain_ops, bounds))
    np.testing.assert_array_equal(out.result(), x.clip(*bounds))


def test_clear(plain_ops):
    x = Guarded(plain_ops, np.full((3, 13), np.nan))
    plain_ops.clear(x.out)
    assert not x.result().any()


@pytest.mark.parametrize("rows", [1, 13, 120])
def test_linear_by_head(ops, rows):
    def case(ops):
        out = Guarded(ops, np.zeros((rows, 3 * 20)))
        ops.linear(out.out, put(ops, normal(rows, 3 * 12)), matrix(ops, normal(3, 20, 12)))
        return out.result()

    agree(ops, case)


def test_gather(plain_ops):
    out, x = Guarded(plain_ops, np.zeros((4, 13))), normal(9, 13)
    plain_ops.gather(out.out, put(plain_ops, x), put(plain_ops, [8, 0, 8, 3], "int32"))
    assert np.array_equal(out.result(), x[[8, 0, 8, 3]])


@pytest.mark.parametrize("experts, top_k", [(1, 1), (5, 2), (12, 12), (70, 8)])
@pytest.mark.parametrize("renormalise", [False, True])
@pytest.mark.parametrize("sigmoid", [False, True])
def test_route(plain_ops, experts, top_k, renormalise, sigmoid):
    def case(ops):
        chosen, weights = ops.buffer((33, top_k), "int32"), Guarded(ops, np.zeros((33, top_k)))
        logits = normal(33, experts).round(1)  # with ties
        bias = put(ops, normal(experts)) if sigmoid else None
        ops.route(chosen, weights.out, put(ops, logits), renormalise, bias)
        return np.hstack([chosen.tolist(), weights.result()])

    agree(plain_ops, case)


def test_routing_nan_still_names_real_experts(plain_ops):
    chosen, weights = put(plain_ops, [[-1] * 3], "int32"), plain_ops.buffer((1, 3))
    plain_ops.route(chosen, weights, put(plain_ops, [[np.nan, 1, np.nan, 2, np.nan]]), True)
    assert len(named := {*chosen[0].tolist()}) == 3 and named <= {*range(5)}


@pytest.mark.parametrize("rows", [1, 5, 60])
@pytest.mark.parametrize("width, inner", [(12, 8), (40, 24), (96, 64)])
@pytest.mark.parametrize("first, activation", [(0, "silu"), (3, "silu"), (0, "gelu_tanh")])
def test_moe(ops, rows, width, inner, first, activation):
    rng = np.random.default_rng(0)
    chosen = np.array([rng.permutation([0, 2, 3, 4, 6])[:3] for _ in range(rows)])  # two are idle

    def case(ops):
        out = Guarded(ops, normal(rows, width))
        gate_up = matrix(ops, weights_with_outliers(7, 2 * inner, width), gated=True)
        down = matrix(ops, weights_with_outliers(7, width, inner))
        routing = put(ops, chosen, "int32"), put(ops, normal(rows, 3))
        workspace = ops.buffer((rows, 3 * (inner + width)))
        x = put(ops, normal(rows, width, seed=1))
        ops.moe(out.out, x, *routing, gate_up, down, workspace, 0.3, first, Glu(activation, 1.5))
        return out.result()

    agree(ops, case)


def test_reading_gives_what_a_buffer_held_when_it_was_asked(plain_ops):
    read = plain_ops.read(buffer := put(plain_ops, [1, 2], "int32"))
    plain_ops.write(buffer, [3, 4])
    assert read() == [1, 2]
