"""A model's matrix, made of pieces of stored weights, and the layout that each piece takes."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stoker.ops.layouts import Floats, Layout, MatrixShape, Part, Rows, decode
from stoker.weights.formats import Order, Source


class Piece(NamedTuple):
    """Consecutive rows of a stored weight. Stacked experts count as one run of rows."""

    name: str
    shape: tuple[int, ...]  # as it is stored when not quantised
    first: int
    rows: int
    transposed: bool = False  # these rows are the matrix's inputs

    @classmethod
    def whole(cls, name: str, *shape: int) -> "Piece":
        return cls(name, shape, 0, shape[0])

    @property
    def outputs(self) -> int:
        return self.shape[-1] if self.transposed else self.rows


class Reader(NamedTuple):
    piece: Piece
    source: Source
    for_floats: Layout  # a quantised piece keeps its own layout, unless it has to be transposed

    def size(self, inputs: int) -> int:
        layout = None if self.piece.transposed else self.source.layout
        return (layout or self.for_floats).size(self.piece.outputs, inputs)

    def settle(self) -> tuple[Layout, Order]:
        layout, order = (None, None) if self.piece.transposed else self.source.settle()
        return layout or self.for_floats, order

    def rows(self) -> Iterator[Rows]:
        runs = self.source.read(self.piece.first, self.piece.rows)
        if not self.piece.transposed:
            yield from runs
            return
        layout, order = self.source.settle()
        values = np.concatenate([decode(run, layout or self.for_floats, order) for run in runs])
        yield Floats(values.T[: self.piece.outputs].copy().view(np.uint8), "float32")


def parts(shape: MatrixShape, readers: Sequence[Reader]) -> Iterator[Part]:
    """One expert's pieces, with neighbours fused where their layouts and input orders agree."""
    settled = [reader.settle() for reader in readers]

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
