"""An encoder's attention, its GELUs and pooling against the reference."""

import numpy as np
import pytest
import torch

from stoker.ops.interface import GEGLU, GELU, SWIGLU, Glu
from stoker.ops.native import NativeOps
from support.kernels.comparison import (
    BUILDS,
    Guarded,
    agree,
    build_kernels,
    matrix,
    normal,
    put,
)


def attend(ops, qkv, lengths, *, heads, head_dim, window=None):
    """`qkv` has the queries of `heads` heads, and then the keys and the values."""
    width = heads * head_dim
    key_width = (qkv.shape[1] - width) // 2
    out = Guarded(ops, normal(len(qkv), width))
    # The rows after the step hold NaN, and the entries after the last start are stale.
    rows = put(ops, np.pad(qkv, [(0, 20), (0, 0)], constant_values=np.nan))[: len(qkv)]
    starts = put(ops, [0, *np.cumsum(lengths), 1, 0], "int32")
    queries, keys, values = rows[:, :width], rows[:, width:-key_width], rows[:, -key_width:]
    ops.encoder_attention(out.out, queries, keys, values, starts, head_dim, head_dim**-0.5, window)
    return out.result()


def assert_attends_as_the_reference(ops, lengths, heads, key_heads, head_dim, window):
    qkv = normal(sum(lengths), (heads + 2 * key_heads) * head_dim)
    agree(ops, lambda ops: attend(ops, qkv, lengths, heads=heads, head_dim=head_dim, window=window))


def test_encoder_attention_on_short_sequences(plain_ops):
    assert_attends_as_the_reference(plain_ops, [1, 9, 4], 2, 1, head_dim=12, window=3)


@pytest.mark.parametrize(
    "lengths, heads, key_heads, head_dim, window",
    [
        ([1, 2, 15, 16, 17, 33], 3, 3, 32, None),
        ([257, 3, 530], 1, 1, 64, None),
        ([70, 13], 4, 2, 26, None),
        ([5, 600, 66], 1, 1, 32, 64),
        ([600], 1, 1, 8, 300),
        ([40, 1], 1, 1, 80, 0),
        ([40], 1, 1, 16, 1 << 30),
    ],
)
def test_encoder_attention(ops, lengths, heads, key_heads, head_dim, window):
    assert_attends_as_the_reference(ops, lengths, heads, key_heads, head_dim, window)


@pytest.mark.full
@pytest.mark.parametrize("window", [None, 64])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_encoder_attention_at_the_longest_length(dtype, window):
    assert_attends_as_the_reference(NativeOps(dtype, 2), [7, 8192], 2, 2, 64, window)


def test_a_far_larger_score_in_a_later_segment_takes_all_the_weight(plain_ops):
    qkv = normal(300, 48)
    qkv[:, :16] = 1
    qkv[290, 16:32] = 100
    got = attend(plain_ops, qkv, [300], heads=1, head_dim=16)
    np.testing.assert_allclose(got, np.tile(qkv[290, 32:], (300, 1)), rtol=1e-6)


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("window", [None, 20])
def test_a_sequence_has_the_same_bits_in_any_batch_even_beside_nan(build, dtype, window):
    options = {"heads": 2, "head_dim": 32, "window": window}
    qkv = normal(275, 192)
    alone = attend(NativeOps(dtype, 1, build_kernels(build)), qkv, [275], **options)
    packed = np.pad(qkv, [(7, 30), (0, 0)], constant_values=np.nan)
    batched = attend(NativeOps(dtype, 3, build_kernels(build)), packed, [7, 275, 30], **options)
    assert np.array_equal(batched[7:-30], alone)


@pytest.mark.parametrize(
    "glu", [GELU, GEGLU, Glu("plain_gelu_tanh")], ids=lambda glu: glu.activation
)
@pytest.mark.parametrize("rows, outputs, inputs", [(3, 7, 48), (29, 70, 530)])
def test_a_product_ends_in_gelu(ops, glu, rows, outputs, inputs):
    height = 2 * outputs if glu.is_gated else outputs

    def case(ops):
        out = Guarded(ops, normal(rows, outputs))
        weights = matrix(ops, 2 * normal(1, height, inputs) / inputs**0.5, gated=glu.is_gated)
        x, bias = put(ops, normal(rows, inputs)), put(ops, normal(height))
        ops.linear(out.out, x, weights, bias, 0.5, True, glu)
        return out.result()

    agree(ops, case)


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("glu", [GELU, GEGLU, SWIGLU], ids=lambda glu: glu.activation)
def test_a_tall_tile_and_its_epilogue_give_the_bits_of_single_rows(build, glu):
    ops = NativeOps("bfloat16", 2, build_kernels(build), squeeze=False)
    height = 2 * 70 if glu.is_gated else 70
    weights = matrix(ops, normal(1, height, 48) / 4, gated=glu.is_gated)
    x, bias = normal(23, 48), normal(height)
    together, apart = normal(23, 70), normal(23, 70)
    ops.linear(together, x, weights, bias, 0.3, True, glu)
    for row in range(23):
        ops.linear(apart[row : row + 1], x[row : row + 1], weights, bias, 0.3, True, glu)
    assert np.array_equal(together, apart)


@pytest.mark.parametrize("build", BUILDS)
def test_the_products_gelu_is_exact_over_the_whole_line(build):
    ops = NativeOps("float32", 1, build_kernels(build))
    x = np.append(np.linspace(-9, 9, 20_001), [-3e38, 3e38, np.nan]).astype(np.float32)[:, None]
    out = ops.buffer(x.shape)
    ops.linear(out, x, matrix(ops, np.ones((1, 1, 1), np.float32)), glu=GELU)
    want = torch.nn.functional.gelu(torch.tensor(x).double())
    np.testing.assert_allclose(out, want, rtol=1.2e-7, atol=4e-7)


@pytest.mark.parametrize("width", [21, 384])
def test_mean_rows(plain_ops, width):
    x = normal(40, width)
    x[20] = np.nan  # It is in no span.

    def case(ops):
        out = Guarded(ops, normal(4, width))
        ops.mean_rows(
            out.out, put(ops, x), put(ops, [[39, 40], [1, 20], [5, 5], [21, 24]], "int32")
        )
        return out.result()

    agree(plain_ops, case, products=False)
    assert np.array_equal(case(plain_ops)[0], x[39])
