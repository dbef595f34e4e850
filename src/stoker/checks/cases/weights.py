"""Random weights in any layout, for a matrix of its real size.

Making and decoding a billion distinct weights would take minutes. So a few hundred rows repeat down
each matrix, and a few experts repeat along it. No period divides a tile, so a kernel that reads the
wrong row or expert still reads other values.
"""

import math
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from stoker.checks.cases.calls import TracedMatrix, TracedPart, halves
from stoker.checks.cases.levels import random_levels
from stoker.checks.cases.values import Random, normal, to_stored
from stoker.contract.settings import Dtype
from stoker.ops.layouts import BLOCK_SIDE, RUN, Layout, padded
from stoker.ops.rows import Floats, Levels, Part, Rows, Trellis

PERIOD_ROWS = 509
TRELLIS_PERIOD_ROWS = 3 * RUN
DISTINCT_EXPERTS = 3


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
        elif traced.layout.group:
            rows = min(PERIOD_ROWS, traced.outputs)
            periods.append(random_levels(random, traced.layout, rows, inputs))
        else:
            values = normal(random, (min(PERIOD_ROWS, traced.outputs), inputs)) / math.sqrt(inputs)
            dtype = cast(Dtype, traced.layout.kind)
            periods.append(Floats(to_stored(values, dtype).view(np.uint8), dtype))
    order = random.permutation(inputs).astype(np.int32) if traced.is_reordered else None
    return RandomPart(traced, periods, order)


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
        by_row = "row_bits", "scales", "zeros", "minimums", "super_scales", "super_minimums"
        arrays = {name: getattr(period, name) for name in by_row}
        first_rows = {name: each[:rest] for name, each in arrays.items() if each is not None}
        runs.append(period._replace(**first_rows))
    return runs
