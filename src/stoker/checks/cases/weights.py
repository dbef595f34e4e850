"""Random weights in any layout, for a matrix of its real size.

Making and decoding a billion distinct weights would take minutes. So a few hundred rows repeat down
each matrix, and a few experts repeat along it. No period divides a tile, so a kernel that reads the
wrong row or expert still reads other values.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.checks.cases.calls import TracedMatrix, TracedPart, halves
from stoker.checks.cases.values import FP8_BELOW_TWO, Random, normal, to_stored
from stoker.ops.layouts import BLOCK_SIDE, RUN, Layout, padded
from stoker.ops.rows import Floats, Levels, Part, Rows, Trellis, as_floats

PERIOD_ROWS = 509
TRELLIS_PERIOD_ROWS = 3 * RUN
DISTINCT_EXPERTS = 3
LEVEL_SPREAD = {"int4": 4.6, "int8": 74.0, "float8": 0.55}  # the RMS of uniformly random levels


class RandomPart(NamedTuple):
    """The weights of one `Part`, of which only the rows that repeat are held."""

    traced: TracedPart
    periods: list[Rows]  # the rows that repeat: one run, or the gate's and then the up's
    order: NDArray[np.int32] | None

    def repeated(self) -> Part:
        """Returns the part at its full height."""
        traced = self.traced
        rows = [run for period in self.periods for run in _repeat(period, traced)]
        return Part(
            layout=traced.layout,
            outputs=traced.outputs,
            rows=rows,
            column=traced.column,
            role=traced.role,
            order=self.order,
        )


Expert = tuple[RandomPart, ...]


def random_experts(matrix: TracedMatrix) -> list[Expert]:
    """Returns each expert's parts. Experts that repeat are the same object."""
    random = np.random.default_rng([matrix.shape.outputs, matrix.shape.inputs])
    distinct: dict[object, Expert] = {}
    experts = []
    for index, parts in enumerate(matrix.experts):
        key = index % DISTINCT_EXPERTS, parts
        if key not in distinct:
            distinct[key] = tuple(_random_part(random, matrix, part) for part in parts)
        experts.append(distinct[key])
    return experts


def _random_part(random: Random, matrix: TracedMatrix, traced: TracedPart) -> RandomPart:
    """Returns weights that are scaled so that outputs are about as large as inputs."""
    inputs = matrix.shape.inputs
    periods: list[Rows] = []
    for _ in range(halves(matrix.shape, traced)):
        if traced.layout.kind == "trellis":
            rows = min(TRELLIS_PERIOD_ROWS, padded(traced.skipped + traced.outputs, RUN))
            periods.append(_random_trellis(random, traced.layout, rows, inputs))
        elif traced.layout.kind in ("int4", "int8", "float8"):
            rows = min(PERIOD_ROWS, traced.outputs)
            periods.append(_random_levels(random, traced.layout, rows, inputs))
        else:
            values = normal(random, (min(PERIOD_ROWS, traced.outputs), inputs)) / math.sqrt(inputs)
            stored = to_stored(values, traced.layout.kind)
            periods.append(Floats(stored.view(np.uint8), traced.layout.kind))
    order = random.permutation(inputs).astype(np.int32) if traced.is_reordered else None
    return RandomPart(traced, periods, order)


def _random_levels(random: Random, layout: Layout, rows: int, inputs: int) -> Levels:
    row_bytes = -(-inputs * layout.bits // 8)
    data = random.integers(0, 256, rows * row_bytes, np.uint8)
    if layout.kind == "float8":
        data &= FP8_BELOW_TWO
    groups = (rows, -(-inputs // layout.group))
    scales = random.uniform(0.5, 1.5, groups) / (LEVEL_SPREAD[layout.kind] * math.sqrt(inputs))
    stored_scales = to_stored(scales.astype(np.float32), layout.scale_dtype)
    middle = 1 << (layout.bits - 1)
    return Levels(
        data=data,
        row_bits=np.arange(rows) * 8 * row_bytes,
        input_bits=np.arange(inputs) * layout.bits,
        signed=False,
        scales=as_floats(stored_scales.view(np.uint8), layout.scale_dtype),
        zeros=random.integers(middle - 3, middle + 4, groups, np.uint8) if layout.zeros else None,
    )


def _random_trellis(random: Random, layout: Layout, rows: int, inputs: int) -> Trellis:
    def signed_scales(count: int) -> NDArray[np.float32]:
        return np.asarray(random.uniform(0.5, 1.5, count) * random.choice([-1, 1], count), "f4")

    inputs = padded(inputs, RUN)
    block_bytes = BLOCK_SIDE * BLOCK_SIDE * layout.bits // 8
    shape = (inputs // BLOCK_SIDE, rows // BLOCK_SIDE * block_bytes)
    return Trellis(
        data=random.integers(0, 256, shape, np.uint8),
        input_scales=signed_scales(inputs) / math.sqrt(inputs),
        output_scales=signed_scales(rows),
        first=0,
        rows=rows,
    )


def _repeat(period: Rows, traced: TracedPart) -> list[Rows]:
    """Returns runs of rows that repeat `period` to the part's full height."""
    if isinstance(period, Trellis):  # a trellis is always given whole
        height = padded(traced.skipped + traced.outputs, RUN)
        row_bytes = period.data.shape[1] * height // period.rows
        data = np.tile(period.data, -(-height // period.rows))[:, :row_bytes].copy()
        output_scales = np.resize(period.output_scales, height)
        return [Trellis(data, period.input_scales, output_scales, traced.skipped, traced.outputs)]
    whole_periods, rest = divmod(traced.outputs, period.rows)
    runs: list[Rows] = [period] * whole_periods
    if rest and isinstance(period, Floats):
        runs.append(period._replace(data=period.data[:rest]))
    elif rest and isinstance(period, Levels):
        zeros = None if period.zeros is None else period.zeros[:rest]
        runs.append(
            period._replace(
                row_bits=period.row_bits[:rest], scales=period.scales[:rest], zeros=zeros
            )
        )
    return runs
