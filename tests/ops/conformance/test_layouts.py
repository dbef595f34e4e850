"""The layouts of GGUF's types and the 4-bit floats, on every backend, against the reference."""

from functools import partial

import numpy as np
import pytest

from stoker.ops.interface import Glu
from stoker.ops.layouts import Layout, MatrixShape
from stoker.ops.native import NativeOps
from stoker.ops.rows import Part, decode, fp8_values
from stoker.ops.torch import TorchOps
from support.kernels.comparison import Guarded, normal, put
from support.kernels.layouts import (
    LAYOUTS,
    exact_activations,
    layout_of,
    packed,
    scattered_levels,
)

EVERY_LAYOUT = pytest.mark.parametrize("name", LAYOUTS)
# Tensor cores take the weights rounded to the dtype.
TRITON_BOUNDS = {"bfloat16": 2e-2, "float16": 2e-3, "float32": 1e-5}


def assert_agrees(ops, case):
    got, want = case(ops), case(TorchOps(ops.dtype, 1))
    bound = 1e-4 if isinstance(ops, NativeOps) else TRITON_BOUNDS[ops.dtype]
    np.testing.assert_allclose(got, want, rtol=0, atol=bound * np.abs(want).max())


def embedded(ops, layout, levels):
    """Returns every row, as an embedding looks it up."""
    rows, inputs = levels.rows, len(levels.input_bits)
    table = ops.matrix(MatrixShape(rows, inputs), [[Part(layout, rows, [levels])]])
    out = Guarded(ops, np.zeros((rows, inputs)))
    ops.embed(out.out, put(ops, np.arange(rows), "int32"), table, 1.0)
    return out.result()


def product(ops, *, name, rows, shape):
    out = Guarded(ops, normal(rows, shape.outputs))
    x = put(ops, exact_activations(rows, shape.inputs))
    bias = put(ops, normal(shape.outputs * (1 + shape.gated)))
    ops.linear(out.out, x, packed(ops, name, shape), bias, 0.5, True, Glu(limit=1.5))
    return out.result()


def assert_experts_agree(ops, *, name, rows, width, inner):
    """This rank has experts 1 to 3, and rows also choose expert 0."""
    rng = np.random.default_rng(0)
    chosen = np.array([rng.permutation(4)[:2] for _ in range(rows)])
    x, weights = exact_activations(rows, width), normal(rows, 2)
    first_shape, down_shape = MatrixShape(inner, width, 3, gated=True), MatrixShape(width, inner, 3)

    def routed(ops):
        out = Guarded(ops, np.zeros((rows, width)))
        ops.moe(
            out.out,
            put(ops, x),
            experts=put(ops, chosen, "int32"),
            weights=put(ops, weights),
            gate_up=packed(ops, name, first_shape),
            down=packed(ops, name, down_shape),
            workspace=ops.buffer((rows, 2 * (inner + width))),
            scale=0.7,
            first=1,
        )
        return out.result()

    def every_expert(ops, inputs, shape):
        """Multiplies [rows, 3 * inputs] by the experts side by side, as by a matrix's heads."""
        out = Guarded(ops, np.zeros((rows, 3 * shape.outputs)))
        ops.linear(out.out, put(ops, inputs), packed(ops, name, shape))
        return out.result()

    if not isinstance(ops, NativeOps) or ops.dtype == "float32":
        assert_agrees(ops, routed)
        return
    # The CPU rounds what enters the down projection to 8 bits, which the reference does not. So
    # here the result is held to the CPU's own products, which `test_a_product` checks.
    first_products = partial(every_expert, inputs=np.tile(x, 3), shape=first_shape)
    assert_agrees(ops, first_products)
    results = every_expert(ops, first_products(ops), down_shape).reshape(rows, 3, width)
    shares = 0.7 * (weights[..., None] * (chosen[..., None] == [1, 2, 3])).sum(1)
    want = (shares[..., None] * results).sum(1)
    np.testing.assert_allclose(routed(ops), want, rtol=0, atol=1e-5 * np.abs(want).max())


@EVERY_LAYOUT
def test_an_embedding_returns_each_weight(plain_ops, name):
    levels, layout = scattered_levels(name, 21, 304), layout_of(name, 304)
    want = decode(levels, layout, None)
    # Only adding a minimum rounds, and a kernel may fuse that with the product before it.
    bound = 1e-7 if layout.minimums else 0
    np.testing.assert_allclose(embedded(plain_ops, layout, levels), want, rtol=0, atol=bound)


@pytest.mark.parametrize(
    "layout, scales",
    [
        (Layout("iq4", 4, 32, "int8"), np.arange(-128, 128)),
        (Layout("fp4", 4, 32, "e4m3"), fp8_values(np.arange(127))),
        (Layout("fp4", 4, 32, "e8m0"), 2.0 ** np.arange(-120, 100)),
    ],
    ids=["int8", "e4m3", "e8m0"],
)
def test_scales_of_one_byte_keep_their_whole_range(plain_ops, layout, scales):
    levels = scattered_levels("IQ4_NL", len(scales), 32)
    levels = levels._replace(scales=scales.astype(np.float32)[:, None].copy())
    np.testing.assert_array_equal(embedded(plain_ops, layout, levels), decode(levels, layout, None))


@EVERY_LAYOUT
@pytest.mark.parametrize(
    "rows, shape",
    [(3, MatrixShape(37, 560)), (29, MatrixShape(21, 288, gated=True))],
    ids=["few", "many"],
)
def test_a_product(ops, name, rows, shape):
    assert_agrees(ops, partial(product, name=name, rows=rows, shape=shape))


@EVERY_LAYOUT
def test_experts(ops, name):
    assert_experts_agree(ops, name=name, rows=5, width=96, inner=32)


def test_fused_modules_in_different_layouts(ops):
    """Q4_K_M keeps some layers' values in more bits than their queries and keys."""

    def case(ops):
        parts = [
            Part(LAYOUTS[name], rows, [scattered_levels(name, rows, 256)], column)
            for name, rows, column in (("Q4_K", 40, 0), ("Q6_K", 9, 40))
        ]
        out = Guarded(ops, np.zeros((3, 49)))
        matrix = ops.matrix(MatrixShape(49, 256), [parts])
        ops.linear(out.out, put(ops, exact_activations(3, 256)), matrix)
        return out.result()

    assert_agrees(ops, case)


@pytest.mark.full
@EVERY_LAYOUT
def test_a_product_and_experts_at_real_widths(ops, name):
    """The interpreter is slow, so it gets real inputs but only a few tiles of outputs."""
    is_interpreted = "interpreted" in ops.description
    if is_interpreted and ops.dtype != "bfloat16":
        pytest.skip("one dtype is enough in the interpreter")
    shape = MatrixShape(80 if is_interpreted else 1024, 2880)
    for rows in (1, 70):
        assert_agrees(ops, partial(product, name=name, rows=rows, shape=shape))
    width, inner = (512, 64) if is_interpreted else (2048, 768)
    assert_experts_agree(ops, name=name, rows=40, width=width, inner=inner)


@EVERY_LAYOUT
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_same_bits_in_any_batch_and_on_any_number_of_threads(kernels, name, dtype):
    x = normal(61, 544)
    x[3, :70], x[4], x[5] = 0, 5, -5  # empty spans, and the largest sums

    def run(threads, sizes):
        ops = NativeOps(dtype, threads, kernels)
        matrix = packed(ops, name, MatrixShape(72, 544, gated=True))
        for size in sizes:
            out = ops.buffer((61, 72))
            for row in range(0, 61, size):
                ops.linear(out[row : row + size], x[row : row + size], matrix)
            yield out

    (want,) = run(1, [61])
    assert np.isfinite(want).all()
    for got in run(3, [1, 2, 3, 5, 7, 13, 61]):
        np.testing.assert_array_equal(got, want)
