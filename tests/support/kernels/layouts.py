"""The layouts of GGUF's types and the 4-bit floats, and random matrices in them."""

import itertools

import numpy as np

from stoker.checks.cases.levels import random_levels
from stoker.ops.layouts import SPAN, Layout, MatrixShape, padded
from stoker.ops.rows import Part

WHOLE_ROW = 1 << 20  # a super-group that `layout_of` cuts down to the row
LAYOUTS = {
    "Q8_0": Layout("int8", 8, 32, "float16"),
    "Q4_0": Layout("int4", 4, 32, "float16"),
    "Q4_1": Layout("int4", 4, 32, "float16", minimums=True),
    "Q5_0": Layout("int5", 5, 32, "float16"),
    "Q5_1": Layout("int5", 5, 32, "float16", minimums=True),
    "Q2_K": Layout("int2", 2, 16, "int8", minimums=True, super_group=256),
    "Q3_K": Layout("int3", 3, 16, "int8", super_group=256),
    "Q4_K": Layout("int4", 4, 32, "int8", minimums=True, super_group=256),
    "Q5_K": Layout("int5", 5, 32, "int8", minimums=True, super_group=256),
    "Q6_K": Layout("int6", 6, 16, "int8", super_group=256),
    "IQ4_NL": Layout("iq4", 4, 32, "float16"),
    "IQ4_XS": Layout("iq4", 4, 32, "int8", super_group=256),
    "MXFP4": Layout("fp4", 4, 32, "e8m0"),
    "NVFP4": Layout("fp4", 4, 16, "e4m3", super_group=WHOLE_ROW, super_dtype="float32"),
    # Ranks that cut through super-groups leave smaller ones.
    "Q4_K cut": Layout("int4", 4, 32, "int8", minimums=True, super_group=32),
    "Q6_K cut": Layout("int6", 6, 16, "int8", super_group=48),
    "NVFP4 cut": Layout("fp4", 4, 16, "e4m3", super_group=96, super_dtype="float32"),
}


def layout_of(name, inputs):
    layout = LAYOUTS[name]
    if layout.super_group == WHOLE_ROW:
        return layout._replace(super_group=padded(inputs, SPAN))
    return layout


def scattered_levels(name, rows, inputs, seed=0):
    """Neither the rows nor a row's levels are in order, as they are not in a GGUF file."""
    random = np.random.default_rng([seed, rows, inputs])
    levels = random_levels(random, layout_of(name, inputs), rows, inputs)
    high_bits = levels.high_bits
    return levels._replace(
        data=np.pad(levels.data, (3, 5), constant_values=0xFF),
        row_bits=random.permutation(levels.row_bits) + 3 * 8,
        input_bits=random.permutation(levels.input_bits),
        high_bits=None if high_bits is None else random.permutation(high_bits),
        signed=name == "Q8_0",
    )


def packed(ops, name, shape: MatrixShape):
    """Returns the same random matrix on every backend. Each half is packed in two uneven runs."""
    seeds = itertools.count()
    heights = [shape.outputs // 3, shape.outputs - shape.outputs // 3] * (1 + shape.gated)

    def expert():
        runs = [scattered_levels(name, rows, shape.inputs, next(seeds)) for rows in heights]
        return [Part(layout_of(name, shape.inputs), shape.outputs, runs)]

    return ops.matrix(shape, [expert() for _ in range(shape.experts)])


def exact_activations(rows, inputs):
    """Returns values that no backend rounds: each span has the largest of the 8-bit integers."""
    whole = np.random.default_rng([rows, inputs]).integers(-127, 128, (rows, inputs))
    whole[:, ::SPAN] = np.where(whole[:, ::SPAN] < 0, -127, 127)
    return (whole / 64).astype(np.float32)
