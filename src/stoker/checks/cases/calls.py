"""Records every distinct call that a model makes to its ops, without computing anything.

A call is kept as plain descriptions of its arguments, which are the `Traced` classes. They hold all
that a kernel or its variant can depend on: shapes, strides, alignment, which arguments share
memory, and weight layouts.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.ops.backend import STORAGE_OPS, Backend, LowRank
from stoker.ops.interface import Batch, BufferType, Projection
from stoker.ops.layouts import RUN, AdapterShape, Layout, MatrixShape
from stoker.ops.rows import Part, Trellis

# `Backend` states these in terms of other ops, and a backend may give them a kernel of their own.
FUSABLE_OPS = {"copy", "rotate_and_cache", "enter_streams", "linear_pair", "norm_and_gate"}
COMPUTING_OPS = (Backend.__abstractmethods__ - STORAGE_OPS) | FUSABLE_OPS

RAGGED_ROWS = 37  # a step size that is no multiple of a tile, and spans two recurrence chunks
GUARD = 64  # elements before and after the arrays of a buffer, which no op may write
_STATE_ARGUMENTS = ("states", "history", "tails")


class TracedArray(NamedTuple):
    """A vector, or a table whose rows are contiguous. Offsets and strides count elements."""

    buffer: int  # arguments of one call that share memory have the same number
    dtype: BufferType
    offset: int
    shape: tuple[int, ...]
    row_stride: int
    on_host: bool = False  # the op takes a NumPy array here on every backend

    @property
    def end(self) -> int:
        return self.offset + self.shape[0] * self.row_stride

    def view(self, buffer: Any) -> Any:
        """Returns this array within a flat NumPy array or torch tensor."""
        flat = buffer[self.offset : self.end]
        if len(self.shape) == 1:
            return flat
        return flat.reshape(self.shape[0], self.row_stride)[:, : self.shape[1]]


class TracedPart(NamedTuple):
    """A `Part` without its values."""

    layout: Layout
    outputs: int
    column: int
    role: Literal["whole", "gate", "up"]
    is_reordered: bool
    skipped: int  # for EXL3, the stored rows before its first output


@dataclass(frozen=True, eq=False)
class TracedMatrix:
    """A matrix without its values.

    The tracer makes one object for each distinct matrix, so they compare quickly, by identity.
    """

    shape: MatrixShape
    experts: tuple[tuple[TracedPart, ...], ...]
    nbytes: int
    distinct_parts: frozenset[TracedPart]

    @property
    def kinds(self) -> set[str]:
        return {part.layout.kind for part in self.distinct_parts}

    @property
    def has_trellis_experts(self) -> bool:
        return self.shape.experts > 1 and "trellis" in self.kinds


@dataclass(frozen=True)
class TracedAdapters:
    shape: AdapterShape


@dataclass(frozen=True)
class TracedKvCache:
    heads: int
    head_dim: int
    fp8: bool
    value_dim: int
    may_round: bool = False


@dataclass(frozen=True)
class TracedRowCache:
    width: int
    pool: int
    fp8: bool


@dataclass(frozen=True)
class TracedBatch:
    sequences: int  # the most that a step can hold
    table_width: int  # in pages


@dataclass(frozen=True)
class TracedState:
    """A recurrent state. Each backend orders its floats in its own way."""

    floats: int


@dataclass(frozen=True)
class TracedWorkspace:
    shape: tuple[int, ...]


TracedCache = TracedKvCache | TracedRowCache


class Call(NamedTuple):
    """One call of an op."""

    op: str
    named_arguments: tuple[tuple[str, Any], ...]  # in the op's order, with arrays traced

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.named_arguments)

    @property
    def rows(self) -> int:
        first = self.arguments_of(TracedArray)[0]
        return int(first.shape[0]) if len(first.shape) == 2 else 1

    def arguments_of(self, kind: Any) -> list[Any]:
        """Returns the arguments of this type, including those nested in tuples."""
        leaves = (leaf for _, value in self.named_arguments for leaf in _leaves(value))
        return [leaf for leaf in leaves if isinstance(leaf, kind)]

    def map_arguments(self, replace: Callable[[Any], Any]) -> dict[str, Any]:
        """Returns the arguments by name, with `replace` applied to each, or to a tuple's items."""
        return {name: _map_leaves(replace, value) for name, value in self.named_arguments}


class Tracer:
    """Takes the place of `backend` in a forward pass, and records the calls in `calls`.

    Its buffers are NumPy arrays that no op ever touches.
    """

    asynchronous = False
    is_dry_run = True

    def __init__(self, backend: Backend) -> None:
        self.calls: dict[Call, None] = {}  # in the order of their first use
        self.dtype = backend.dtype
        self._backend = backend
        self._matrices: dict[object, TracedMatrix] = {}

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Records an op that the backend implements, and runs any other as `Backend` does."""
        if has_kernel(self._backend, name):
            return partial(self._record, name)
        return partial(getattr(Backend, name), self)

    def linear_pair(self, first: Projection, second: Projection) -> None:
        """Each product is also recorded alone, since a pair gets the larger of their tolerances."""
        for each in (first, second):
            self.linear(**each._asdict())
        if has_kernel(self._backend, "linear_pair"):
            self._record("linear_pair", first, second)

    def buffer(self, shape: tuple[int, ...], dtype: BufferType = "float32") -> NDArray[Any]:
        return np.zeros(shape, dtype)

    def write(self, buffer: NDArray[Any], values: Any) -> None:
        pass

    def host_call(self, function: Callable[[int], object], rows: int) -> None:
        pass

    def pulse(self) -> None:
        self._backend.pulse()

    def matrix(self, shape: MatrixShape, experts: Iterable[Iterable[Part]]) -> TracedMatrix:
        traced = tuple(tuple(map(_describe_part, parts)) for parts in experts)
        if (shape, traced) not in self._matrices:
            every_part = [part for parts in traced for part in parts]
            nbytes = sum(
                part.layout.size(halves(shape, part) * part.outputs, shape.inputs)
                for part in every_part
            )
            self._matrices[shape, traced] = TracedMatrix(
                shape, traced, nbytes, frozenset(every_part)
            )
        self.pulse()
        return self._matrices[shape, traced]

    def adapter_weights(self, shape: AdapterShape) -> TracedAdapters:
        return TracedAdapters(shape)

    def write_adapter(self, weights: Any, slot: int, modules: Sequence[LowRank | None]) -> None:
        pass

    def kv_cache(
        self,
        pages: Any,
        heads: int,
        head_dim: int,
        fp8: bool = False,
        value_dim: int = 0,
        may_round: bool = False,
    ) -> TracedKvCache:
        return TracedKvCache(heads, head_dim, fp8, value_dim or head_dim, may_round)

    def row_cache(self, pages: Any, width: int, pool: int = 1, fp8: bool = False) -> TracedRowCache:
        return TracedRowCache(width, pool, fp8)

    def capture(self, forward: Callable[[int], object], most_rows: int) -> Callable[[int], object]:
        """Runs a ragged step and each power of two of rows, which reaches every kernel variant."""
        powers = (1 << power for power in range(most_rows.bit_length()))
        for rows in sorted({*powers, min(RAGGED_ROWS, most_rows), most_rows}):
            forward(rows)
        return forward

    def _record(self, op: str, *arguments: Any, **named: Any) -> NDArray[np.int32]:
        """Records a call. Returns what `sample` would, since no other op's result is read here."""
        bound = _signature(op).bind(self, *arguments, **named)
        bound.apply_defaults()
        del bound.arguments["self"]
        call = _describe_call(op, bound.arguments)
        self.calls[call] = None
        self.pulse()
        return np.zeros(call.rows, np.int32)


def has_kernel(backend: Backend, name: str) -> bool:
    """Returns whether this names an op that the backend computes itself, and not by other ops."""
    return name in COMPUTING_OPS and getattr(type(backend), name) is not getattr(Backend, name)


def halves(shape: MatrixShape, part: TracedPart) -> int:
    """Returns 2 for a part that holds both gate rows and up rows, and otherwise 1."""
    return 2 if shape.gated and part.role == "whole" else 1


@cache
def _signature(op: str) -> inspect.Signature:
    return inspect.signature(getattr(Backend, op))


def _describe_part(part: Part) -> TracedPart:
    skipped = 0
    if part.layout.kind == "trellis":
        (trellis,) = part.rows
        assert isinstance(trellis, Trellis)
        skipped = trellis.first % RUN
    return TracedPart(
        layout=part.layout,
        outputs=part.outputs,
        column=part.column,
        role=part.role,
        is_reordered=part.order is not None,
        skipped=skipped,
    )


def _describe_call(op: str, arguments: dict[str, Any]) -> Call:
    described = {name: _describe_opaque(name, value) for name, value in arguments.items()}
    lowest_offsets: dict[int, int] = {}  # by the id of each buffer, in the order of first use
    for leaf in _leaves(tuple(described.values())):
        if isinstance(leaf, np.ndarray):
            owner, offset = _locate(leaf)
            lowest_offsets[owner] = min(offset, lowest_offsets.get(owner, offset))

    def describe_array(on_host: bool, leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray):
            return leaf
        owner, offset = _locate(leaf)
        # Only the alignment of the lowest offset matters, so slices of rows are all one call.
        offset += GUARD - lowest_offsets[owner] // GUARD * GUARD
        row_stride = leaf.strides[0] // leaf.itemsize if leaf.ndim == 2 else 1
        number = list(lowest_offsets).index(owner)
        dtype: Any = leaf.dtype.name
        return TracedArray(
            buffer=number,
            dtype=dtype,
            offset=offset,
            shape=leaf.shape,
            row_stride=row_stride,
            on_host=on_host,
        )

    named = []
    for name, value in described.items():
        on_host = op == "reweigh" and name != "logits"
        named.append((name, _map_leaves(partial(describe_array, on_host), value)))
    return Call(op, tuple(named))


def _describe_opaque(name: str, value: Any) -> Any:
    """Describes a batch, state or workspace. A case allocates these itself, so only sizes count."""
    if isinstance(value, Batch):
        return TracedBatch(len(value.query_starts) - 1, value.page_table.shape[1])
    if name in _STATE_ARGUMENTS:
        return TracedState(value.shape[1])
    if name == "workspace":
        return TracedWorkspace(value.shape)
    return value


def _locate(array: NDArray[Any]) -> tuple[int, int]:
    """Returns the id of the buffer that an array is a view of, and its offset there."""
    owner = array if array.base is None else array.base
    return id(owner), (array.ctypes.data - owner.ctypes.data) // array.itemsize


def _is_group(value: Any) -> bool:
    """Returns whether an argument holds further ones, as a `Selection` or a list of norms does."""
    return isinstance(value, tuple | list) and not isinstance(value, TracedArray)


def _leaves(value: Any) -> Iterator[Any]:
    if _is_group(value):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if not _is_group(value):
        return function(value)
    items = [_map_leaves(function, item) for item in value]
    return value._make(items) if hasattr(value, "_make") else tuple(items)
