"""Random quantised rows, in any layout that has groups."""

import math

import numpy as np

from stoker.checks.cases.values import FP8_BELOW_TWO, Floats32, Random, to_stored
from stoker.ops.layouts import Layout, ScaleDtype
from stoker.ops.rows import TABLES, Levels, as_floats

FP8_SPREAD = 0.55  # the RMS of random FP8 values below two
# Under a super-scale, scales are about this large. Half as much again still fits a signed byte.
INNER_SCALE = 80


def random_levels(random: Random, layout: Layout, rows: int, inputs: int) -> Levels:
    """Returns weights that are scaled so that outputs are about as large as inputs.

    A row has the lower parts of its levels in order, and then any upper parts.
    """
    upper_bits = layout.bits - layout.low_bits
    lower_bytes = -(-inputs * layout.low_bits // 8)
    row_bytes = lower_bytes + -(-inputs * upper_bits // 8)
    data = random.integers(0, 256, rows * row_bytes, np.uint8)
    if layout.kind == "float8":
        data &= FP8_BELOW_TWO
    groups = (rows, -(-inputs // layout.group))
    middle = 1 << (layout.bits - 1)
    size = 1 / (_spread(layout) * math.sqrt(inputs))
    scales, super_scales = _random_scales(random, layout, size, rows, inputs)
    minimums = super_minimums = None
    if layout.minimums:  # They about centre the weights, as a quantiser's do.
        minimums, super_minimums = _random_scales(random, layout, -middle * size, rows, inputs)
    elif layout.scale_dtype not in ("e4m3", "e8m0"):
        scales *= random.choice(np.array([-1, 1], np.float32), groups)
    return Levels(
        data=data,
        row_bits=np.arange(rows) * 8 * row_bytes,
        input_bits=np.arange(inputs) * layout.low_bits,
        signed=False,
        scales=scales,
        zeros=random.integers(middle - 3, middle + 4, groups, np.uint8) if layout.zeros else None,
        high_bits=8 * lower_bytes + np.arange(inputs) * upper_bits if upper_bits else None,
        minimums=minimums,
        super_scales=super_scales,
        super_minimums=super_minimums,
    )


def _spread(layout: Layout) -> float:
    """Returns the standard deviation of uniformly random levels' values."""
    if layout.kind == "float8":
        return FP8_SPREAD
    return float(np.std(TABLES.get(layout.kind, range(1 << layout.bits))))


def _random_scales(
    random: Random, layout: Layout, size: float, rows: int, inputs: int
) -> tuple[Floats32, Floats32 | None]:
    """Returns a number for each group and any super-group, whose products are about `size`."""

    def about(typical: float, group: int, dtype: ScaleDtype) -> Floats32:
        values = typical * random.uniform(0.5, 1.5, (rows, -(-inputs // group)))
        return _rounded(values.astype(np.float32), dtype)

    if not layout.super_group:
        return about(size, layout.group, layout.scale_dtype), None
    return (
        about(INNER_SCALE, layout.group, layout.scale_dtype),
        about(size / INNER_SCALE, layout.super_group, layout.super_dtype),
    )


def _rounded(values: Floats32, dtype: ScaleDtype) -> Floats32:
    """Returns nearby values that `dtype` holds exactly."""
    if dtype == "int8":
        return np.ceil(values)
    if dtype == "e8m0":
        return np.ldexp(np.float32(1), np.rint(np.log2(values)).astype(np.int32))
    if dtype == "e4m3":  # It has four significant bits, and its smallest step is 2 ** -9.
        steps = np.ldexp(np.float32(1), np.maximum(np.frexp(values)[1] - 4, -9))
        return np.asarray(np.ceil(values / steps) * steps, np.float32)
    return as_floats(to_stored(values, dtype).view(np.uint8), dtype)
