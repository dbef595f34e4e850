"""Gives the views of a GGUF to the weight store as stored tensors, and reads their values."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.contract.model_files import TensorPlace
from stoker.ops.layouts import Layout, padded
from stoker.ops.rows import Levels, decode, take_inputs
from stoker.weights.checkpoint import FLOAT_TYPES, ITEM_BYTES, StoredTensor
from stoker.weights.dummy import random_tensor
from stoker.weights.formats import MAPPED_BYTES, Expected, Stored, StoredWeight
from stoker.weights.gguf.blocks import as_levels, layout_of
from stoker.weights.gguf.types import BY_NAME, TYPES_WITH_GLOBAL_SCALE
from stoker.weights.gguf.views import StoredRows, View, Views
from stoker.weights.mapped import MappedRows
from stoker.weights.source import RowLookup, SelfDescribing

Indices = NDArray[np.int64]
DECODED_WEIGHTS = 1 << 20  # This many are decoded at a time, since each takes several integers.
_RANDOM_SCALE = 2.0**-9  # It is exact in every dtype that scales have, but for int8.


def stored_tensors(folder: Path, views: Views) -> Stored:
    return {name: _stored_tensor(folder, view) for name, view in views.items()}


def _stored_tensor(folder: Path, view: View) -> StoredTensor:
    kind = BY_NAME[view.packed_type or "F32"]
    size = math.prod(view.shape) * kind.block_bytes // kind.block_weights
    path, offset = Path(), 0
    if view.operation == "stored":
        rows: StoredRows = view.argument
        path = _path(folder, rows.place.file)
        offset = rows.place.offset + rows.first * rows.row_bytes
        if not kind.group:
            return StoredTensor(path, offset, size, kind.name, view.shape)
    tensor_class = QuantisedTensor if kind.group else _ComputedTensor
    tensor = tensor_class(path, offset, size, kind.name, view.shape)
    tensor.folder, tensor.view = folder, view
    return tensor


@functools.cache
def _path(folder: Path, file: str) -> Path:
    return folder / file


class _ComputedTensor(StoredTensor):
    """Floats that lie in no file in this form."""

    folder: Path
    view: View

    def array(self) -> NDArray[Any]:
        return _values(self.folder, self.view)

    def equals(self, other: StoredTensor) -> bool:
        return self.shape == other.shape and np.array_equal(self.array(), other.array())

    def rows(self, first: int, count: int, row_bytes: int) -> NDArray[np.uint8]:
        view = self.view
        if view.packed_type and row_bytes == view.shape[-1] * ITEM_BYTES[self.dtype]:
            runs = (_mapped(self.folder, *run) for run in _stored_runs(view, first, count))
            return np.concatenate([data[rows] for data, rows in runs])
        data = _all_bytes(self.folder, view).reshape(-1, row_bytes)
        if first + count == len(data):
            _all_bytes.cache_clear()
        return data[first : first + count]


class QuantisedTensor(SelfDescribing):
    """Its `dtype` is GGUF's name for the type, and its `shape` counts weights."""

    folder: Path
    view: View

    def array(self) -> NDArray[Any]:
        return _values(self.folder, self.view)

    def weight(self, name: str, shape: tuple[int, ...]) -> StoredWeight:
        return _QuantisedWeight(self, Expected(shape, (self.dtype,)), name)

    def lookup(self) -> RowLookup:
        assert self.view.operation == "stored"
        source: StoredRows = self.view.argument
        table = MappedRows([self])
        scales_of = _global_scales(self.folder, source)

        def read(rows: Indices) -> NDArray[np.float32]:
            scales = scales_of(source.first + rows)
            levels = as_levels(self.dtype, table.read(rows), np.arange(len(rows)), scales)
            return decode(levels, self.layout, None)

        return read

    def at_random(self) -> StoredTensor:
        tensor = _RandomBlocks(*self)
        tensor.folder, tensor.view = self.folder, self.view
        return tensor

    @property
    def layout(self) -> Layout:
        layout = layout_of(self.dtype, self.shape[-1])
        is_global = self.dtype in TYPES_WITH_GLOBAL_SCALE
        return layout if is_global else layout.cut_at(self.view.column_step)

    def levels(self, first: int, count: int) -> Iterator[Levels]:
        for source, rows in _stored_runs(self.view, first, count):
            levels = self._read_levels(source, rows)
            yield levels if self.view.columns is None else self._own_columns(levels)

    def _own_columns(self, levels: Levels) -> Levels:
        layout = layout_of(self.dtype, len(levels.input_bits))
        taken = take_inputs(levels, layout, np.array(self.view.columns), self.view.column_step)
        # A global scale covers the whole row, whichever columns that has.
        return taken._replace(super_scales=levels.super_scales) if self.dtype == "NVFP4" else taken

    def _read_levels(self, source: StoredRows, rows: Indices) -> Levels:
        return _read_levels(self.folder, source, rows)


class _RandomBlocks(QuantisedTensor):
    def lookup(self) -> RowLookup:
        return lambda rows: decode(self._read_levels(self.view.argument, rows), self.layout, None)

    def _read_levels(self, source: StoredRows, rows: Indices) -> Levels:
        # These bytes are numbers in any type of float.
        pool = random_tensor(self.view.name, (), "F8_E4M3")
        data = pool.rows(int(rows[0]), len(rows), source.row_bytes)
        small = np.full(len(rows), _RANDOM_SCALE, np.float32)
        levels = as_levels(self.dtype, data, np.arange(len(rows)), small)
        for numbers in (levels.scales, levels.minimums):
            if numbers is not None:
                numbers.fill(_RANDOM_SCALE if levels.super_scales is None else 1)
        for numbers in (levels.super_scales, levels.super_minimums):
            if numbers is not None:
                numbers.fill(_RANDOM_SCALE)
        return levels


class _QuantisedWeight(StoredWeight):
    def __init__(self, tensor: QuantisedTensor, expected: Expected, name: str) -> None:
        self.expected = {name: expected}
        self.layout = tensor.layout
        self._tensor = tensor

    def read(self, first: int, count: int) -> Iterator[Levels]:
        row_bytes = self._tensor.size // math.prod(self._tensor.shape[:-1])
        rows_per_run = padded(max(1, MAPPED_BYTES // row_bytes))
        for row in range(0, count, rows_per_run):
            yield from self._tensor.levels(first + row, min(rows_per_run, count - row))


def _evaluate(
    view: View, read: Callable[[View], NDArray[Any]], *, rows_only: bool = False
) -> NDArray[Any]:
    """Applies a view's operations to what `read` returns for its stored tensors.

    With `rows_only`, the arrays have one value in the place of each row.
    """
    if view.operation == "stored":
        return read(view)
    operands = [_evaluate(each, read, rows_only=rows_only) for each in view.operands]
    values = operands[0]
    match view.operation:
        case "take":
            indices, axis = view.argument
            is_within_rows = rows_only and axis == len(view.shape) - 1
            return values if is_within_rows else values.take(indices, axis)
        case "reshape":
            return values.reshape(view.shape[:-1] if rows_only else view.shape)
        case "swapaxes":
            return values.swapaxes(*view.argument)
        case "concatenate":
            return np.concatenate(operands, view.argument)
        case "affine":
            factor, addend = view.argument
            return np.asarray(values * factor + addend, np.float32)
        case "log":
            with np.errstate(divide="ignore"):  # The logarithm of zero is as good as any.
                return np.asarray(np.log(values), np.float32)


def _stored_runs(view: View, first: int, count: int) -> Iterator[tuple[StoredRows, Indices]]:
    """Yields the stored rows behind a packed view's rows, in runs that come from one tensor."""
    if view.operation == "stored":
        start = view.argument.first + first
        yield view.argument, np.arange(start, start + count)
        return
    sources: list[StoredRows] = []

    def number_rows(stored: View) -> Indices:
        """A row's number has its source's index in the upper half."""
        start = len(sources) << 32 | stored.argument.first
        sources.append(stored.argument)
        return np.arange(start, start + math.prod(stored.shape[:-1])).reshape(stored.shape[:-1])

    numbers = _evaluate(view, number_rows, rows_only=True).reshape(-1)[first : first + count]
    indices, rows = np.divmod(numbers, 1 << 32)
    changes = np.flatnonzero(np.diff(indices)) + 1
    for begin, end in itertools.pairwise([0, *changes.tolist(), count]):
        yield sources[indices[begin]], rows[begin:end]


def _whole(folder: Path, place: TensorPlace) -> StoredTensor:
    return StoredTensor(folder / place.file, place.offset, place.size, place.dtype, place.shape)


def _mapped(folder: Path, source: StoredRows, rows: Indices) -> tuple[NDArray[np.uint8], Indices]:
    """Maps a run that has all these rows, and returns it with their places in it."""
    low, high = int(rows.min()), int(rows.max()) + 1
    return _whole(folder, source.place).rows(low, high - low, source.row_bytes), rows - low


def _global_scales(folder: Path, source: StoredRows) -> Callable[[Indices], NDArray[np.float32]]:
    """Returns a function that gives each of some stored rows its global scale."""
    scales = np.ones(1, np.float32)
    if source.global_scale:
        scales = _whole(folder, source.global_scale).array().reshape(-1)
    return lambda rows: scales[rows * len(scales) // source.num_stored_rows]


def _read_levels(folder: Path, source: StoredRows, rows: Indices) -> Levels:
    own_scales = _global_scales(folder, source)(rows)
    return as_levels(source.place.dtype, *_mapped(folder, source, rows), own_scales)


def _values(folder: Path, view: View) -> NDArray[Any]:
    def read(stored: View) -> NDArray[Any]:
        source: StoredRows = stored.argument
        type_name = source.place.dtype
        if not BY_NAME[type_name].group:
            return _stored_tensor(folder, stored).array()
        inputs = stored.shape[-1]
        layout = layout_of(type_name, inputs)
        values = np.empty((math.prod(stored.shape[:-1]), inputs), np.float32)
        step = max(1, DECODED_WEIGHTS // inputs)
        for row in range(0, len(values), step):
            rows = source.first + np.arange(row, min(row + step, len(values)))
            values[row : row + step] = decode(_read_levels(folder, source, rows), layout, None)
        return values.reshape(stored.shape)

    return np.ascontiguousarray(_evaluate(view, read))


@functools.lru_cache(maxsize=1)
def _all_bytes(folder: Path, view: View) -> NDArray[np.uint8]:
    """Returns a view of floats in its own type. MLA reads one such tensor head by head."""
    values = _values(folder, view)
    if view.packed_type == "BF16":  # A bf16 value is the upper half of an fp32 one.
        return np.ascontiguousarray(values.view("<u2")[..., 1::2]).view(np.uint8)
    return values.astype(FLOAT_TYPES[view.packed_type or "F32"], copy=False).view(np.uint8)
