"""Puts a model's matrix together from pieces of stored weights, and gives each its layout."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from stoker.contract.errors import StartupError
from stoker.contract.settings import DTYPE_BYTES
from stoker.manifest.records import Piece
from stoker.ops.layouts import BLOCK_SIDE, SPAN, Layout, MatrixShape, padded
from stoker.ops.rows import Floats, Levels, Part, Rows, Trellis, take_inputs
from stoker.weights.formats import Order, StoredWeight, float_runs
from stoker.weights.fp8_rounding import round_to_fp8
from stoker.weights.importance import Vector, input_importance, row_peaks, transposed_peaks

TRANSPOSED_ROWS = 64  # This many are transposed at a time, so that their cache lines stay in L1.


class PieceReader(NamedTuple):
    """Reads one piece of a matrix from the stored weight that it is cut from."""

    piece: Piece
    weight: StoredWeight
    # This is for floats. A quantised piece keeps its own layout, unless transposing breaks it.
    float_layout: Layout
    importance: Vector | None = None  # of each input, which `parts` works out if `is_searched`

    @property
    def is_searched(self) -> bool:
        """Whether the piece is rounded to a layout with minimums, which takes a search."""
        becomes_floats = self.piece.transposed and not self._transposed_block
        return self.float_layout.minimums and (self.weight.layout is None or becomes_floats)

    @property
    def shares_inputs(self) -> bool:
        """Whether other ranks hold the rest of each row, in the format in which it is stored."""
        return bool(self.piece.columns) and not self.piece.transposed

    @property
    def _cut_step(self) -> int:
        """The inputs that can still share a super-scale once this rank's columns are cut out."""
        columns = self.piece.columns
        assert columns and self.weight.layout
        super_group = self.weight.layout.super_group
        if super_group >= self.piece.shape[-1]:  # One super-scale serves any part of the row.
            return super_group
        return math.gcd(columns.start, columns.stop)

    @property
    def _transposed_block(self) -> int:
        """The side of the FP8 blocks that survive transposing, or 0 if the piece becomes floats."""
        side = self.weight.square_block if self.piece.transposed else 0
        starts_a_block = side and self.piece.first % self.piece.shape[-2] % side == 0
        return side if starts_a_block else 0

    def size(self, inputs: int) -> int:
        """Returns the bytes that the piece will take, going by the headers alone."""
        return self._held_layout(self.weight.layout).size(self.piece.outputs, inputs)

    def resolve_layout(self) -> tuple[Layout, Order]:
        """Returns the layout in which the piece is held, and the order of its inputs."""
        if self.piece.transposed:
            return self._held_layout(self.weight.layout), None
        layout, order = self.weight.resolve_layout()
        if order is not None and self.piece.columns:
            raise StartupError(f"{self.piece.name} is reordered, which config.json does not say")
        return self._held_layout(layout), order

    def _held_layout(self, stored: Layout | None) -> Layout:
        if stored and (side := self._transposed_block):
            return stored._replace(group=min(side, padded(self.piece.rows, SPAN)))
        if stored is None or self.piece.transposed:
            return self.float_layout
        if columns := self.piece.columns:  # One scale may have covered all of a row.
            width = padded(len(columns), SPAN)
            cut = stored.cut_at(self._cut_step)
            return cut._replace(
                group=min(cut.group, width), super_group=min(cut.super_group, width)
            )
        return stored

    def rows(self) -> Iterator[Rows]:
        for run in self._stored_rows():
            if isinstance(run, Floats) and self.float_layout.kind == "float8":
                yield from round_to_fp8(run, self.float_layout)
            elif isinstance(run, Floats):
                yield run._replace(importance=self.importance)
            else:
                yield run

    def _stored_rows(self) -> Iterator[Rows]:
        if self.piece.step == 1:
            runs = self.weight.read(self.piece.first, self.piece.rows)
        else:
            runs = self.weight.read_spaced(self.piece.first, self.piece.rows, self.piece.step)
        if not self.piece.transposed:
            yield from (self._own_columns(run) for run in runs)
            return
        columns = self.piece.columns or range(self.piece.outputs)
        if side := self._transposed_block:
            (levels,) = runs
            yield _transposed_levels(cast(Levels, levels), side, columns)
            return
        rows = _transposed(float_runs(self.weight, runs), self.piece.rows, columns)
        peaks = transposed_peaks(self.piece, self.weight) if self.is_searched else None
        yield rows._replace(peaks=peaks)

    def _own_columns(self, rows: Rows) -> Rows:
        """Cuts the rows down to the inputs that this rank holds."""
        if not self.piece.columns:
            return rows
        first = self.piece.columns.start
        end = self.piece.columns.stop
        if isinstance(rows, Floats):
            item_bytes = DTYPE_BYTES[rows.dtype]
            own = rows.data[:, first * item_bytes : end * item_bytes].copy()
            return rows._replace(data=own, peaks=row_peaks(rows) if self.is_searched else None)
        if isinstance(rows, Trellis):
            data = rows.data[first // BLOCK_SIDE : end // BLOCK_SIDE]
            return rows._replace(data=data, input_scales=rows.input_scales[first:end].copy())
        assert self.weight.layout
        return take_inputs(rows, self.weight.layout, np.arange(first, end), self._cut_step)


def _transposed(runs: Iterator[Floats], num_rows: int, columns: range) -> Floats:
    """Returns these columns of consecutive runs of rows, as rows in the same dtype."""
    first = next(runs)
    item_type = f"u{DTYPE_BYTES[first.dtype]}"
    out = np.empty((len(columns), num_rows), item_type)
    done = 0
    for run in itertools.chain([first], runs):
        values = run.data.view(item_type)[:, columns.start : columns.stop : columns.step]
        for row in range(0, len(values), TRANSPOSED_ROWS):
            band = values[row : row + TRANSPOSED_ROWS]
            out[:, done : done + len(band)] = band.T
            done += len(band)
    return Floats(out.view(np.uint8), first.dtype)


def _transposed_levels(levels: Levels, side: int, columns: range) -> Levels:
    """Returns these columns of FP8 rows as rows. Square blocks of this side share a scale."""
    taken = slice(columns.start, columns.stop, columns.step)
    data = np.ascontiguousarray(levels.data.reshape(levels.rows, -1)[:, taken].T)
    return Levels(
        data.reshape(-1),
        row_bits=np.arange(len(columns)) * 8 * levels.rows,
        input_bits=np.arange(levels.rows) * 8,
        signed=False,
        scales=levels.scales[::side].T[np.array(columns) // side].copy(),
        zeros=None,
    )


def parts(shape: MatrixShape, readers: Sequence[PieceReader]) -> Iterator[Part]:
    """Yields one expert's parts. Neighbours are fused if their layouts and input orders agree."""
    resolved = [reader.resolve_layout() for reader in readers]
    if searched := [(reader.piece, reader.weight) for reader in readers if reader.is_searched]:
        importance = input_importance(searched)
        readers = [reader._replace(importance=importance) for reader in readers]

    def fusion_key(index: int) -> object:
        layout, order = resolved[index]
        if layout.kind == "trellis":  # Each EXL3 tensor is a part of its own.
            return index
        return layout, None if order is None else order.tobytes()

    groups = [list(group) for _, group in itertools.groupby(range(len(readers)), fusion_key)]
    first_row = 0  # In a gated matrix, this counts through the gate rows and then the up rows.
    for group in groups:
        layout, order = resolved[group[0]]
        num_rows = sum(readers[index].piece.outputs for index in group)
        part = Part(
            layout,
            outputs=min(num_rows, shape.outputs),
            rows=itertools.chain.from_iterable([readers[index].rows() for index in group]),
            column=first_row % shape.outputs,
            order=order,
        )
        if shape.gated and len(groups) > 1:
            part = part._replace(role="up" if first_row else "gate")
        yield part
        first_row += num_rows
