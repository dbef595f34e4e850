"""A model's matrix, made of pieces of stored weights, and the layout that each piece takes."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from stoker.contract.errors import StartupError
from stoker.contract.settings import DTYPE_BYTES
from stoker.manifest.records import Piece
from stoker.ops.layouts import BLOCK_SIDE, SPAN, Layout, MatrixShape, padded
from stoker.ops.rows import Floats, Part, Rows, Trellis, decode
from stoker.weights.formats import Order, StoredWeight

TRANSPOSED_ROWS = 64  # are transposed at a time, so that their cache lines stay in L1


class PieceReader(NamedTuple):
    piece: Piece
    weight: StoredWeight
    float_layout: Layout  # a quantised piece keeps its own layout, unless it has to be transposed

    @property
    def shares_inputs(self) -> bool:
        """Whether other ranks hold the rest of each row, in the format in which it is stored."""
        return bool(self.piece.columns) and not self.piece.transposed

    def size(self, inputs: int) -> int:
        return self._held(self.weight.layout).size(self.piece.outputs, inputs)

    def resolve_layout(self) -> tuple[Layout, Order]:
        layout, order = (None, None) if self.piece.transposed else self.weight.resolve_layout()
        if order is not None and self.piece.columns:
            raise StartupError(f"{self.piece.name} is reordered, which config.json does not say")
        return self._held(layout), order

    def _held(self, stored: Layout | None) -> Layout:
        if stored is None or self.piece.transposed:
            return self.float_layout
        if columns := self.piece.columns:  # one scale may have covered all of a row
            return stored._replace(group=min(stored.group, padded(len(columns), SPAN)))
        return stored

    def rows(self) -> Iterator[Rows]:
        runs = self.weight.read(self.piece.first, self.piece.rows)
        if not self.piece.transposed:
            yield from (self._narrowed(run) for run in runs)
            return
        layout, order = self.weight.resolve_layout()
        if layout:
            decoded = (np.ascontiguousarray(decode(run, layout, order)) for run in runs)
            runs = (Floats(values.view(np.uint8), "float32") for values in decoded)
        columns = self.piece.columns or range(self.piece.outputs)
        yield _transposed(cast(Iterator[Floats], runs), self.piece.rows, columns)

    def _narrowed(self, rows: Rows) -> Rows:
        if not self.piece.columns:
            return rows
        first, end = self.piece.columns.start, self.piece.columns.stop
        if isinstance(rows, Floats):
            size = DTYPE_BYTES[rows.dtype]
            return rows._replace(data=rows.data[:, first * size : end * size].copy())
        if isinstance(rows, Trellis):
            data = rows.data[first // BLOCK_SIDE : end // BLOCK_SIDE]
            return rows._replace(data=data, input_scales=rows.input_scales[first:end].copy())
        assert self.weight.layout
        groups = slice(first // self.weight.layout.group, -(-end // self.weight.layout.group))
        return rows._replace(
            input_bits=rows.input_bits[first:end].copy(),
            scales=rows.scales[:, groups].copy(),
            zeros=None if rows.zeros is None else rows.zeros[:, groups].copy(),
        )


def _transposed(runs: Iterator[Floats], num_rows: int, columns: range) -> Floats:
    """Returns these columns of consecutive runs of rows, as rows in the same dtype."""
    first = next(runs)
    item = f"u{DTYPE_BYTES[first.dtype]}"
    out = np.empty((len(columns), num_rows), item)
    done = 0
    for run in itertools.chain([first], runs):
        values = run.data.view(item)[:, columns.start : columns.stop : columns.step]
        for row in range(0, len(values), TRANSPOSED_ROWS):
            band = values[row : row + TRANSPOSED_ROWS]
            out[:, done : done + len(band)] = band.T
            done += len(band)
    return Floats(out.view(np.uint8), first.dtype)


def parts(shape: MatrixShape, readers: Sequence[PieceReader]) -> Iterator[Part]:
    """One expert's pieces, with neighbours fused where their layouts and input orders agree."""
    settled = [reader.resolve_layout() for reader in readers]

    def fusion(index: int) -> object:
        layout, order = settled[index]
        return index if layout.kind == "trellis" else (layout, order is None or order.tobytes())

    groups = [list(group) for _, group in itertools.groupby(range(len(readers)), fusion)]
    top = 0
    for group in groups:
        layout, order = settled[group[0]]
        rows = itertools.chain.from_iterable([readers[index].rows() for index in group])
        count = sum(readers[index].piece.outputs for index in group)
        part = Part(layout, min(count, shape.outputs), rows, top % shape.outputs, order=order)
        if shape.gated and len(groups) > 1:
            part = part._replace(role="up" if top else "gate")
        yield part
        top += count
