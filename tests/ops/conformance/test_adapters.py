"""LoRA in `linear`, `embed` and `moe`, against the reference and against merged weights."""

import numpy as np
import pytest

from stoker.ops.backend import LowRank
from stoker.ops.interface import GELU, SWIGLU, Adapters
from stoker.ops.layouts import AdapterShape, Layout, MatrixShape
from stoker.ops.native import NativeOps
from stoker.ops.rows import Floats, Part
from stoker.ops.torch import TorchOps
from support.kernels.comparison import (
    BUILDS,
    DTYPES,
    Guarded,
    agree,
    build_kernels,
    matrix,
    normal,
    put,
    stored_bytes,
)

MAX_RANK = 40
# Each slot's ranks, which the modules take in turn, and whether its first module is DoRA. A rank
# of 0 leaves the module alone, so the last slot is empty.
SLOTS = [([8], False), ([MAX_RANK, 1, 17], True), ([5, 0], False), ([0], False)]


def slot_modules(shape, slot):
    ranks, is_dora = SLOTS[slot - 1]
    modules = []
    for index, runs in enumerate(shape.modules):
        rank, outputs = ranks[index % len(ranks)], sum(map(len, runs))
        a = normal(shape.experts, rank, shape.inputs, seed=index) / np.float32(shape.inputs**0.5)
        b = normal(shape.experts, outputs, rank, seed=slot) / np.float32(max(1, rank) ** 0.5)
        gains = 1 + normal(shape.experts, outputs) / 4 if is_dora and index == 0 else None
        modules.append(LowRank(a, b, gains) if rank else None)
    return modules


def shape_of(ops, inputs, modules, experts=1):
    return AdapterShape(len(SLOTS), MAX_RANK, inputs, modules, ops.dtype, experts)


def adapters_of(ops, shape, slots):
    weights = ops.adapter_weights(shape)
    for slot in range(1, len(SLOTS) + 1):
        ops.write_adapter(weights, slot, slot_modules(shape, 2))  # Nothing of this may remain.
        ops.write_adapter(weights, slot, slot_modules(shape, slot))
    return Adapters(weights, put(ops, slots, "int32"))


def mixed_slots(rows):
    """Slot 2 has most rows, so that its tiles are full."""
    return [[2, 0, 1, 3, 4, 2, 2][row % 7] for row in range(rows)]


def side_by_side(*widths):
    edges = np.cumsum([0, *widths]).tolist()
    return tuple((range(edges[at], edges[at + 1]),) for at in range(len(widths)))


# The inputs, the modules' runs of outputs, and the options of the product.
PRODUCTS = {
    "qkv": (37, side_by_side(21, 7, 7), {"has_bias": True}),
    "interleaved": (20, ((range(5), range(9, 30)), (range(5, 9), range(30, 33))), {}),
    "gated": (70, side_by_side(19, 19), {"gated": True, "has_bias": True}),
    "fused-gate": (16, side_by_side(48), {"gated": True}),
    "gelu": (33, side_by_side(18), {"glu": GELU, "has_bias": True}),
    "residual": (1100, side_by_side(24), {"accumulate": True, "has_bias": True}),
    "heads": (12, side_by_side(20), {"experts": 3}),
    "aligned": (48, side_by_side(64, 16, 16), {}),
}
REAL_PRODUCTS = {
    "real-qkv": (960, side_by_side(960, 320, 320), {}),
    "real-mlp": (960, side_by_side(2560, 2560), {"gated": True}),
    "real-down": (2560, side_by_side(960), {"accumulate": True}),
}


def product(ops, name, slots, *, rows=None, is_adapted=True):
    """`rows` picks the rows of a fixed input, and by default is the first ones."""
    inputs, modules, options = (PRODUCTS | REAL_PRODUCTS)[name]
    experts, gated = options.get("experts", 1), options.get("gated", False)
    shape = shape_of(ops, inputs, modules, experts)
    rows = list(range(len(slots))) if rows is None else rows
    weights = matrix(ops, normal(experts, shape.outputs, inputs) / inputs**0.5, gated=gated)
    out = Guarded(ops, normal(300, experts * shape.outputs // (1 + gated))[rows])
    ops.linear(
        out.out,
        put(ops, normal(300, experts * inputs)[rows]),
        weights,
        bias=put(ops, normal(shape.outputs)) if options.get("has_bias") else None,
        scale=0.5,
        accumulate=options.get("accumulate", False),
        glu=options.get("glu", SWIGLU),
        adapters=adapters_of(ops, shape, slots) if is_adapted else None,
    )
    return out.result()


def test_the_reference_computes_what_merged_weights_do():
    ops = TorchOps("float32", 1)
    inputs, modules, _ = PRODUCTS["qkv"]
    shape = shape_of(ops, inputs, modules)
    slots = mixed_slots(7)
    for row, (slot, got) in enumerate(zip(slots, product(ops, "qkv", slots), strict=True)):
        (merged,) = normal(1, shape.outputs, inputs) / inputs**0.5
        for (run,), each in zip(modules, slot_modules(shape, slot or len(SLOTS)), strict=True):
            if each:
                gains = 1 if each.gains is None else each.gains.T
                merged[run] = gains * merged[run] + each.b[0] @ each.a[0]
        want = 0.5 * (merged @ normal(300, inputs)[row] + normal(shape.outputs))
        np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize("name", PRODUCTS)
def test_an_adapted_product(ops, name):
    agree(ops, lambda ops: product(ops, name, mixed_slots(19)))


def test_adapted_rows_in_several_bands(plain_ops):
    agree(plain_ops, lambda ops: product(ops, "residual", mixed_slots(131)))


@pytest.mark.full
@pytest.mark.parametrize("name", REAL_PRODUCTS)
def test_an_adapted_product_of_a_real_size(ops, name):
    agree(ops, lambda ops: product(ops, name, mixed_slots(16)))


@pytest.mark.parametrize("gated", [False, True])
def test_adapters_on_a_matrix_of_two_layouts(plain_ops, gated):
    """Each part is a product of its own, and the second does not start at the first output."""

    def case(ops):
        layouts = Layout.plain("float32"), Layout.plain("float16")
        places = [(0, "gate"), (0, "up")] if gated else [(0, "whole"), (21, "whole")]
        parts = [
            Part(layout, 21, [Floats(stored_bytes(values / 6, "float32"), "float32")], *place)
            for layout, values, place in zip(layouts, normal(2, 21, 32), places, strict=True)
        ]
        outputs = 21 if gated else 42
        weights = ops.matrix(MatrixShape(outputs, 32, gated=gated), [parts])
        adapters = adapters_of(ops, shape_of(ops, 32, side_by_side(21, 21)), mixed_slots(7))
        out = Guarded(ops, np.zeros((7, outputs)))
        ops.linear(out.out, put(ops, normal(7, 32)), weights, adapters=adapters)
        return out.result()

    agree(plain_ops, case)


def test_adapted_embeddings(ops):
    tokens = [100, 169, 99, 170, 133, 116, 165, 170, -1, 101]  # This rank has 100 to 169.

    def case(ops):
        adapters = adapters_of(ops, shape_of(ops, 70, side_by_side(21)), mixed_slots(10))
        out = Guarded(ops, np.ones((10, 21)))
        table = matrix(ops, normal(1, 70, 21))
        ops.embed(out.out, put(ops, tokens, "int32"), table, 1.5, first=100, adapters=adapters)
        return out.result()

    agree(ops, case)


def mixture(ops, slots, *, rows=None, is_adapted=True):
    """This rank has experts 1 to 3 of five."""
    rows = list(range(len(slots))) if rows is None else rows
    width, inner, top_k = 20, 13, 2
    chosen = normal(300, 5).argsort()[rows, :top_k]
    first = adapters_of(ops, shape_of(ops, width, side_by_side(inner, inner), 3), slots)
    second = adapters_of(ops, shape_of(ops, inner, side_by_side(width), 3), slots)
    out = Guarded(ops, normal(300, width, seed=1)[rows])
    ops.moe(
        out.out,
        put(ops, normal(300, width)[rows]),
        put(ops, chosen, "int32"),
        put(ops, normal(300, top_k)[rows]),
        matrix(ops, normal(3, 2 * inner, width) / 4, gated=True),
        matrix(ops, normal(3, width, inner) / 4),
        workspace=ops.buffer((len(rows), top_k * (inner + width))),
        scale=0.7,
        first=1,
        gate_up_bias=put(ops, normal(3 * 2 * inner)),
        down_bias=put(ops, normal(3 * width)),
        gate_up_adapters=first if is_adapted else None,
        down_adapters=second if is_adapted else None,
    )
    return out.result()


def test_adapted_experts(ops):
    agree(ops, lambda ops: mixture(ops, mixed_slots(18)))


@pytest.mark.parametrize("name", ["gated", "residual", "aligned", "experts"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("build", BUILDS)
def test_a_rows_bits_do_not_depend_on_the_other_rows_or_their_adapters(build, dtype, name):
    def run(threads, slots, **options):
        ops = NativeOps(dtype, threads, build_kernels(build))
        if name == "experts":
            return mixture(ops, slots, **options)
        return product(ops, name, slots, **options)

    slots = mixed_slots(90)
    together = run(1, slots)
    for row in (0, 2, 87):
        assert run(3, [slots[row]], rows=[row]).tobytes() == together[row].tobytes()
    is_base = np.isin(slots, [0, len(SLOTS)])
    base = run(1, slots, is_adapted=False)
    assert together[is_base].tobytes() == base[is_base].tobytes()
    assert not np.allclose(together[~is_base], base[~is_base], atol=0.01)
