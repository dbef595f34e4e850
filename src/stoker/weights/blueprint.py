"""Everything a model needs, declared before any of it exists.

A model's constructor declares weights, scratch buffers, caches and states, and gets an empty `Slot`
for each. That is enough to check the checkpoint and to size memory. `build` then fills the slots.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from stoker.contract.errors import StartupError
from stoker.contract.settings import PAGE_TOKENS, Dtype
from stoker.ops.backend import Backend
from stoker.ops.interface import Array, BufferType
from stoker.ops.layouts import RUN, SPAN, Layout, MatrixShape, padded
from stoker.parallel.sharding import Sharding
from stoker.weights.formats import Expected, Source, Stored, find_source, is_quantised
from stoker.weights.matrices import Piece, Reader, parts
from stoker.weights.schemes import Scheme

# The coarsest that a matrix may get while it loads. `stored` also keeps fp32 from being rounded.
Coarsest = Literal["int4", "int8", "dtype", "stored"]
Values = NDArray[np.float32]
T = TypeVar("T")


class Slot:
    value: Any = None

    def __getitem__(self, rows: slice) -> Array:
        # A slice would come out shorter, and a GPU kernel would then write past its end.
        assert rows.stop <= len(self.value), "more rows than the buffer holds"
        return self.value[rows]


class Blueprint:
    def __init__(
        self,
        stored: Stored,
        dtype: Dtype,
        schemes: Collection[Scheme] = (),
        *,
        round_to: str | None = None,  # int4 or int8, for the weights that are stored as floats
        fp8_cache: bool = False,
        split: Sharding | None = None,
    ) -> None:
        self.stored = stored
        self.split = split or Sharding()
        self.reordered = any(scheme.reordered for scheme in schemes)  # inputs sorted by group
        self.dtype = dtype
        self.fp8_cache = fp8_cache
        self.weight_bytes = 0
        self.reserved_bytes = 0  # what the model allocates for itself while it runs
        self.state_floats = 0  # per sequence
        self.states = Slot()  # [slots, state_floats]
        self.page_buffers: list[Array] = []  # each cache's [pages, bytes]
        self.journals: list[Any] = []  # of the layers that have a state
        self._schemes, self._round_to = schemes, round_to
        self._sources: dict[str, Source] = {}
        self.expected: dict[str, Expected] = {}
        self._unread: set[str] = set()
        self._skipped: list[str] = []
        self._weights: list[
            tuple[Slot, int, Callable[[Backend], Any]]
        ] = []  # with bytes and loader
        self._scratch: dict[tuple[str, int, BufferType], Slot] = {}
        self._caches: list[tuple[Slot, int, Callable[[Backend, Array], Any]]] = []
        self._states: list[tuple[Slot, slice]] = []

    @staticmethod
    def total(plans: Sequence["Blueprint"]) -> "Blueprint":
        """Only for sizing: the memory of models that number their pages and slots alike."""
        total = copy(plans[0])
        for name in ("weight_bytes", "reserved_bytes", "state_floats"):
            setattr(total, name, sum(getattr(plan, name) for plan in plans))
        total._caches = [cache for plan in plans for cache in plan._caches]
        total._scratch = {
            (f"{name} {index}", width, dtype): slot
            for index, plan in enumerate(plans)
            for (name, width, dtype), slot in plan._scratch.items()
        }
        return total

    def holds(self, module: str) -> bool:
        """Whether the checkpoint has this module's weight, in any format."""
        return f"{module}.weight" in self.stored or is_quantised(self.stored, module)

    @contextmanager
    def held_if(self, here: bool) -> Iterator[None]:
        """What another rank holds is still declared, so that every rank checks the whole model."""
        totals = (
            "weight_bytes",
            "reserved_bytes",
            "state_floats",
            "journals",
            "_weights",
            "_caches",
            "_states",
        )
        before = {} if here else {name: copy(getattr(self, name)) for name in totals}
        yield
        vars(self).update(before)

    def stack(
        self, count: int, make: Callable[[int], T], starts: Sequence[int] | None = None
    ) -> list[T]:
        """Makes every layer, and returns this stage's. `starts` are those that can begin one."""
        own, layers = self.split.layers(count, starts or range(count)), []
        for index in range(count):
            with self.held_if(index in own):
                layers.append(make(index))
        return layers[own.start : own.stop]

    def matrix(
        self, shape: MatrixShape, experts: Iterable[Sequence[Piece]], coarsest: Coarsest = "int4"
    ) -> Slot:
        """Each expert's rows are its pieces, one under another. A gated one has two."""
        readers = [[self._reader(piece, shape, coarsest) for piece in each] for each in experts]
        return self._weight(
            sum(reader.size(shape.inputs) for each in readers for reader in each),
            lambda ops: ops.matrix(shape, (parts(shape, each) for each in readers)),
        )

    def tensor(
        self, shapes: dict[str, tuple[int, ...]], change: Callable[[Values], Values] = np.asarray
    ) -> Slot:
        """These small stored tensors end to end, in fp32, after `change`."""
        self.expected |= {name: Expected(shape) for name, shape in shapes.items()}

        def load(ops: Backend) -> Array:
            return upload(change(np.concatenate([self.stored[n].array() for n in shapes])), ops)

        return self._weight(4 * sum(map(math.prod, shapes.values())), load)

    def constant(self, values: Values) -> Slot:
        return self._weight(values.nbytes, partial(upload, values))

    def skip(self, pattern: str) -> None:
        """Names, by a regular expression, stored tensors that are left unread on purpose."""
        self._skipped.append(pattern)

    def scratch(self, name: str, width: int, dtype: BufferType = "float32") -> Slot:
        """A buffer with a row per token. Layers that ask for the same one share it."""
        return self._scratch.setdefault((name, width, dtype), Slot())

    def cache(self, bytes_per_token: int, view: Callable[[Backend, Array], Any]) -> Slot:
        """A share of every page. `view` gives meaning to its [pages, bytes] of uint8."""
        self._caches.append((Slot(), bytes_per_token, view))
        return self._caches[-1][0]

    def state(self, floats: int) -> Slot:
        """A share of every sequence's recurrent state, as [slots, floats]."""
        self._states.append((Slot(), slice(self.state_floats, self.state_floats + floats)))
        self.state_floats += padded(floats)
        return self._states[-1][0]

    @property
    def description(self) -> str:
        """The weights' formats, for the log."""
        kinds = {source.layout.kind for source in self._sources.values() if source.layout}
        return " and ".join([*sorted(kinds), self._round_to or self.dtype])

    @property
    def scratch_bytes_per_token(self) -> int:
        return sum(width * np.dtype(dtype).itemsize for _, width, dtype in self._scratch)

    @property
    def page_bytes(self) -> int:
        return PAGE_TOKENS * sum(size for _, size, _ in self._caches)

    @property
    def snapshot_pages(self) -> int:
        """How many pages hold a copy of one sequence's state."""
        return -(-4 * self.state_floats // self.page_bytes)

    def check(self) -> None:
        """Every declared tensor is stored as expected, and every stored one is accounted for."""
        self.split.check()
        stored, skipped = self.stored, re.compile("|".join(self._skipped))
        wrong = {n: e for n, e in self.expected.items() if not e.matches(stored.get(n))}
        faults = {
            "missing": [name for name in wrong if name not in stored],
            "not used by this architecture": [
                name
                for name in stored
                if not (name in self.expected or name in self._unread or skipped.fullmatch(name))
            ],
            "of the wrong shape": [
                f"{name} ({list(stored[name].shape)}, expected {list(shape)})"
                for name, (shape, _) in wrong.items()
                if name in stored and stored[name].shape != shape
            ],
            "of the wrong type": [
                f"{name} ({stored[name].dtype}, expected {' or '.join(dtypes)})"
                for name, (_, dtypes) in wrong.items()
                if name in stored and stored[name].dtype not in dtypes
            ],
        }
        found = [f"{fault}: {_some(names)}" for fault, names in faults.items() if names]
        if found:
            raise StartupError(f"the tensors do not match config.json; {'; '.join(found)}")

    def build(
        self, ops: Backend, rows: int, pages: int, slots: int, progress: Callable[[int], object]
    ) -> None:
        """Fills every slot. `progress` hears how many of `weight_bytes` are done."""
        idle = {name for source in self._sources.values() for name in source.idle}
        for name in idle & self.stored.keys() - self.expected.keys():
            if self.stored[name].array().any():
                raise StartupError(f"{name} is not zero, but config.json gives that module no bias")
        for (_, width, dtype), slot in self._scratch.items():
            slot.value = ops.buffer((rows, width), dtype)
        self.make_cache(ops, pages)
        self.states.value = ops.buffer((slots, self.state_floats))
        for slot, columns in self._states:
            slot.value = self.states.value[:, columns]
        done = 0
        for slot, size, load in self._weights:
            slot.value = load(ops)
            progress(done := done + size)
        ops.loaded()

    def make_cache(self, ops: Backend, pages: int) -> None:
        """In the place of any earlier one. Steps have to be captured afterwards."""
        self.page_buffers = []
        for slot, size, view in self._caches:
            self.page_buffers.append(ops.buffer((pages, PAGE_TOKENS * size), "uint8"))
            slot.value = view(ops, self.page_buffers[-1])

    def _weight(self, size: int, load: Callable[[Backend], Any]) -> Slot:
        self.weight_bytes += size
        self._weights.append((Slot(), size, load))
        return self._weights[-1][0]

    def _reader(self, piece: Piece, shape: MatrixShape, coarsest: Coarsest) -> Reader:
        name = piece.name
        if name not in self._sources:
            inputs = piece.shape[-1] if piece.transposed or piece.columns else shape.inputs
            source = find_source(self.stored, self._schemes, name, piece.shape, inputs)
            self._sources[name] = source
            self.expected |= source.expected
            self._unread.update(source.unread + source.idle)
            if piece.columns and (held := source.layout) and held.group < inputs:
                self.split.share(inputs, "inputs", held.group or RUN)
        if self._round_to and coarsest in ("int4", "int8"):
            bits = 4 if self._round_to == coarsest == "int4" and not piece.sensitive else 8
            layout = Layout("int4" if bits == 4 else "int8", bits, SPAN, "bfloat16")
        else:
            wide = coarsest == "stored" and name in self.stored and self.stored[name].dtype == "F32"
            layout = Layout.plain("float32" if wide else self.dtype)
        return Reader(piece, self._sources[name], layout)


def upload(values: NDArray[Any], ops: Any, dtype: BufferType = "float32") -> Array:
    buffer = ops.buffer(values.shape, dtype)
    ops.write(buffer, values)
    return buffer


def _some(names: list[str], most: int = 4) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
