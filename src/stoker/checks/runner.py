"""Runs a case on one backend: places its arguments there, calls the op, and reads the results."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.checks.cases import caches
from stoker.checks.cases.adapters import filled_slots
from stoker.checks.cases.calls import (
    Call,
    TracedAdapters,
    TracedArray,
    TracedBatch,
    TracedCache,
    TracedKvCache,
    TracedMatrix,
    TracedRowCache,
    TracedState,
    TracedWorkspace,
)
from stoker.checks.cases.case import (
    CACHE_WRITERS,
    Buffers,
    Case,
    Inputs,
    buffer_sizes,
    host_arguments,
)
from stoker.checks.cases.inputs import erase_undefined
from stoker.checks.cases.integer_cache import from_integers, holds_integers, to_integers
from stoker.checks.cases.weights import Expert
from stoker.ops.backend import Backend, to_numpy
from stoker.ops.interface import AdapterWeights, Array, Batch, Matrix
from stoker.ops.layouts import AdapterShape, padded
from stoker.ops.native import NativeOps

Weights = dict[TracedMatrix, list[Expert]]


class Outcome(NamedTuple):
    """An array as an op left it."""

    after: NDArray[Any]
    before: NDArray[Any] | None  # None for an array that the op returned


class Placed(NamedTuple):
    """A call's arguments in a backend's memory."""

    run: Callable[[], Any]
    buffers: list[Array]
    batch: Batch | None
    pages: dict[TracedCache, Array]
    state: Array | None


def _arrays_of(batch: Batch) -> list[Array]:
    """Returns the batch's arrays, without the optional ones that it lacks."""
    return [array for array in batch if array is not None]


class Runner:
    """Runs cases on one backend.

    It keeps the matrices of the latest call, since the next case usually has the same ones.
    """

    rounds_trellis = False  # whether it is a reference that rounds EXL3's experts as x86 does

    def __init__(self, ops: Backend) -> None:
        self.ops = ops
        self.held_bytes: dict[TracedMatrix, int] = {}  # the memory that each packed matrix takes
        self._matrices: dict[TracedMatrix, Matrix] = {}

    def load(self, weights: Weights) -> None:
        """Frees all other matrices, and then packs these."""
        self._matrices = {
            traced: kept for traced, kept in self._matrices.items() if traced in weights
        }
        for traced, experts in weights.items():
            if traced not in self._matrices:
                self._matrices[traced] = self._pack(traced, experts)

    def place(self, case: Case, batch: Batch | None, page_count: int) -> Placed:
        """Allocates the arguments, and leaves them unwritten. `batch` gives only shapes."""
        call = case.call
        ops = self.ops
        on_host = {array.buffer for array in call.arguments_of(TracedArray) if array.on_host}
        buffers = [
            np.zeros(size, dtype) if number in on_host else ops.buffer((size,), dtype)
            for number, (size, dtype) in enumerate(buffer_sizes(call))
        ]
        own_batch = None
        if batch:
            own_batch = Batch(*(ops.buffer(array.shape, "int32") for array in _arrays_of(batch)))
        pages = {
            cache: ops.buffer((page_count, caches.page_bytes(cache, ops.dtype)), "uint8")
            for cache in call.arguments_of(TracedCache)
        }
        state = None
        for each in call.arguments_of(TracedState):
            state = ops.buffer((len(case.mix), padded(each.floats)))[:, : each.floats]

        def replace(traced: Any) -> Any:
            match traced:
                case TracedArray():
                    return traced.view(buffers[traced.buffer])
                case TracedMatrix():
                    return self._matrices[traced]
                case TracedAdapters(adapter_shape):
                    return self._adapter_weights(adapter_shape)
                case TracedKvCache(heads, head_dim, fp8, value_dim, may_round):
                    return ops.kv_cache(pages[traced], heads, head_dim, fp8, value_dim, may_round)
                case TracedRowCache(width, pool, fp8):
                    return ops.row_cache(pages[traced], width, pool, fp8)
                case TracedBatch():
                    return own_batch
                case TracedState():
                    return state
                case TracedWorkspace(shape):
                    return ops.buffer(shape)
            return traced

        run = partial(getattr(ops, call.op), *call.map_arguments(replace).values())
        return Placed(run=run, buffers=buffers, batch=own_batch, pages=pages, state=state)

    def place_for(self, case: Case, inputs: Inputs) -> Placed:
        """Allocates the arguments for these inputs."""
        page_count = max(map(len, inputs.pages.values()), default=0)
        return self.place(case, inputs.steps[0].batch, page_count)

    def run(self, call: Call, placed: Placed, inputs: Inputs) -> list[Outcome]:
        """Runs every step from the start, and returns all that the op could have changed."""
        if placed.state is not None:
            placed.state[:] = 0
        for cache, pages in inputs.pages.items():
            self.ops.write(placed.pages[cache], self._to_own_layout(cache, pages))
        outcomes: list[Outcome] = []
        for step in inputs.steps:
            for buffer, values in zip(placed.buffers, step.buffers, strict=True):
                self._write(buffer, values)
            if placed.batch and step.batch:
                for array, values in zip(
                    _arrays_of(placed.batch), _arrays_of(step.batch), strict=True
                ):
                    self.ops.write(array, values)
            returned = placed.run()
            after: Buffers = [to_numpy(buffer) for buffer in placed.buffers]
            erase_undefined(call.op, host_arguments(call, after, step.batch))
            outcomes += map(Outcome, after, step.buffers)
            if returned is not None:
                arrays = returned if isinstance(returned, tuple) else (returned,)
                outcomes += [Outcome(to_numpy(array), None) for array in arrays]
        if call.op in CACHE_WRITERS:
            (cache,) = call.arguments_of(TracedCache)
            pages = self._from_own_layout(cache, to_numpy(placed.pages[cache]))
            values = caches.decode(cache, self.ops.dtype, pages)
            outcomes.append(Outcome(values, np.zeros_like(values)))
        return outcomes

    def reset_indices(self, placed: Placed, inputs: Inputs) -> None:
        """Restores the integer inputs, which an op that works in place may have invalidated."""
        for buffer, values in zip(placed.buffers, inputs.steps[-1].buffers, strict=True):
            if values.dtype.kind == "i":
                self._write(buffer, values)

    def _adapter_weights(self, shape: AdapterShape) -> AdapterWeights:
        return filled_slots(self.ops, shape)

    def _pack(self, traced: TracedMatrix, experts: list[Expert]) -> Matrix:
        distinct = {id(expert): expert for expert in experts}
        parts = {key: [part.repeated() for part in expert] for key, expert in distinct.items()}
        in_order = [parts[id(expert)] for expert in experts]
        if not isinstance(self.ops, NativeOps):
            self.held_bytes[traced] = traced.nbytes
            return self.ops.matrix(traced.shape, in_order)
        before = self.ops.packed_bytes  # bfloat16 is usually compressed to 12 bits
        matrix = self.ops.matrix(traced.shape, in_order)
        self.held_bytes[traced] = self.ops.packed_bytes - before
        return matrix

    def _write(self, buffer: Array, values: NDArray[Any]) -> None:
        if isinstance(buffer, np.ndarray):
            buffer[:] = values
        else:
            self.ops.write(buffer, values)

    def _page_order(self, cache: TracedCache) -> NDArray[Any] | None:
        if isinstance(cache, TracedKvCache) and isinstance(self.ops, NativeOps):
            return caches.native_page_order(cache, self.ops.dtype)
        return None

    def _to_own_layout(self, cache: TracedCache, pages: caches.Pages) -> caches.Pages:
        if holds_integers(cache, self.ops):
            pages = to_integers(cache, pages)
        order = self._page_order(cache)
        return pages if order is None else caches.reorder(pages, order)

    def _from_own_layout(self, cache: TracedCache, pages: caches.Pages) -> caches.Pages:
        order = self._page_order(cache)
        pages = pages if order is None else caches.reorder(pages, np.argsort(order))
        return from_integers(cache, pages) if holds_integers(cache, self.ops) else pages
