"""Views: tensors that are described by how they are made from a GGUF's stored ones.

llama.cpp's converter permutes, fuses and shifts tensors. A family undoes that with the methods of
`View`, which are named as in torch and read nothing. `tensors.py` later gets the values.

A view is "packed" while each of its rows is still one stored row, or whole groups of that row's
columns. It is then loaded in its stored type. Any other view is decoded to floats.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.model_files import TensorPlace
from stoker.ops.layouts import SPAN
from stoker.weights.gguf.types import BY_NAME

Operation = Literal["stored", "take", "reshape", "swapaxes", "concatenate", "affine", "log"]


@dataclass(frozen=True, slots=True)
class StoredRows:
    """A tensor's rows from `first` on. Stacked experts count as one long run of rows."""

    place: TensorPlace
    global_scale: TensorPlace | None  # each of its values multiplies an equal share of the rows
    first: int = 0

    @property
    def num_stored_rows(self) -> int:
        return math.prod(self.place.shape[:-1])

    @property
    def row_bytes(self) -> int:
        return self.place.size // self.num_stored_rows


@dataclass(frozen=True, slots=True, eq=False)
class View:
    name: str  # of the first stored tensor that it is made from, for errors
    shape: tuple[int, ...]
    operation: Operation
    argument: Any
    operands: tuple["View", ...] = ()
    packed_type: str | None = None  # None if it has to be decoded
    # If it is packed, these are the stored columns that it has, or None for all of them. They come
    # in runs of `column_step`.
    columns: tuple[int, ...] | None = None
    column_step: int = 0

    @classmethod
    def of(cls, name: str, place: TensorPlace, global_scale: TensorPlace | None = None) -> "View":
        rows = StoredRows(place, global_scale)
        return cls(name, place.shape, "stored", rows, packed_type=place.dtype)

    def __getitem__(self, index: int) -> "View":
        """An expert is picked before its rows are cut, so reading it never indexes all experts."""
        if self.operation == "take":
            run, axis = self.argument
            if axis > 0 and isinstance(run, range) and run.step == 1:
                return self.operands[0][index].narrow(axis - 1, run.start, len(run))
        return self.narrow(0, index, 1).reshape(*self.shape[1:])

    def narrow(self, axis: int, start: int, length: int) -> "View":
        axis = self._axis(axis)
        self._require(0 <= start < start + length <= self.shape[axis])
        if length == self.shape[axis]:
            return self
        if self.operation == "stored" and axis == 0 and len(self.shape) > 1:
            first = self.argument.first + start * math.prod(self.shape[1:-1])
            rows = replace(self.argument, first=first)
            return replace(self, shape=(length, *self.shape[1:]), argument=rows)
        return self.take(range(start, start + length), axis)

    def split(self, sizes: Sequence[int], axis: int = 0) -> list["View"]:
        self._require(sum(sizes) == self.shape[self._axis(axis)])
        starts = itertools.accumulate(sizes, initial=0)
        return [self.narrow(axis, start, size) for start, size in zip(starts, sizes, strict=False)]

    def take(self, indices: Iterable[int], axis: int = 0) -> "View":
        axis = self._axis(axis)
        taken = indices if isinstance(indices, range) else tuple(indices)
        self._require(bool(taken) and min(taken) >= 0 and max(taken) < self.shape[axis])
        shape = (*self.shape[:axis], len(taken), *self.shape[axis + 1 :])
        if axis < len(shape) - 1:
            return self._then("take", (taken, axis), shape, stays_packed=True)
        columns = tuple(taken if self.columns is None else (self.columns[each] for each in taken))
        step = _run_length(columns)
        is_grouped = self.packed_type is not None and BY_NAME[self.packed_type].group > 0
        view = self._then(
            "take", (taken, axis), shape, stays_packed=is_grouped and step % SPAN == 0
        )
        return replace(view, columns=columns, column_step=step) if view.packed_type else view

    def reshape(self, *shape: int) -> "View":
        """One size may be -1, which stands for what the others leave."""
        count = math.prod(self.shape)
        known = math.prod(size for size in shape if size != -1)
        self._require(known > 0)
        shape = tuple(count // known if size == -1 else size for size in shape)
        self._require(math.prod(shape) == count)
        keeps_rows = shape[-1:] == self.shape[-1:]
        if self.operation == "stored" and keeps_rows:
            return replace(self, shape=shape)
        return self._then("reshape", None, shape, stays_packed=keeps_rows)

    def swapaxes(self, first: int, second: int) -> "View":
        first, second = self._axis(first), self._axis(second)
        shape = list(self.shape)
        shape[first], shape[second] = shape[second], shape[first]
        keeps_rows = max(first, second) < len(shape) - 1
        return self._then("swapaxes", (first, second), tuple(shape), stays_packed=keeps_rows)

    def regroup(self, outer: int, inner: int, axis: int = 0) -> "View":
        """Takes the axis for [outer, inner, rest], and reorders it as [inner, outer, rest]."""
        size = self.shape[self._axis(axis)]
        self._require(outer > 0 and inner > 0 and size % (outer * inner) == 0)
        rest = size // (outer * inner)
        starts = ((i * inner + j) * rest for j in range(inner) for i in range(outer))
        return self.take((start + k for start in starts for k in range(rest)), axis)

    def __add__(self, addend: float) -> "View":
        return self._then("affine", (1.0, addend), self.shape, stays_packed=False)

    def __sub__(self, subtrahend: float) -> "View":
        return self + -subtrahend

    def __mul__(self, factor: float) -> "View":
        return self._then("affine", (factor, 0.0), self.shape, stays_packed=False)

    def __neg__(self) -> "View":
        return self * -1.0

    def log(self) -> "View":
        return self._then("log", None, self.shape, stays_packed=False)

    def decoded(self) -> "View":
        """Returns floats, for a tensor that a layer does not take quantised."""
        return self._then("reshape", None, self.shape, stays_packed=False)

    def _then(
        self, operation: Operation, argument: Any, shape: tuple[int, ...], *, stays_packed: bool
    ) -> "View":
        if stays_packed:
            return replace(
                self, shape=shape, operation=operation, argument=argument, operands=(self,)
            )
        return View(self.name, shape, operation, argument, (self,))

    def _axis(self, axis: int) -> int:
        self._require(-len(self.shape) <= axis < len(self.shape))
        return axis % len(self.shape)

    def _require(self, fits: bool) -> None:
        if not fits:
            raise StartupError(f"the shape of {short_repr(self.name)} does not fit the metadata")


Views = dict[str, View]  # by name


def concatenate(views: Sequence[View], axis: int = 0) -> View:
    first = views[0]
    axis = first._axis(axis)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for view in views:
        size = view.shape[view._axis(axis)]
        view._require(view.shape == (*before, size, *after))
    shape = (*before, sum(view.shape[axis] for view in views), *after)
    is_alike = len({(view.packed_type, view.columns) for view in views}) == 1
    joined = first._then("concatenate", axis, shape, stays_packed=is_alike and bool(after))
    return replace(joined, operands=tuple(views))


def _run_length(columns: tuple[int, ...]) -> int:
    """Returns the largest number that divides every place at which the columns are cut."""
    cuts = [len(columns), columns[0]]
    for place, (previous, column) in enumerate(itertools.pairwise(columns), 1):
        if column != previous + 1:
            cuts += [place, column]
    return math.gcd(*cuts)
