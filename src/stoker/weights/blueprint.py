"""Everything a model needs, declared before any of it exists.

A model's constructor declares weights, scratch buffers and caches, and gets an empty `Slot` for
each. That is enough to check the checkpoint and to size memory. `build` then fills the slots.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.contract.errors import StartupError
from stoker.contract.settings import PAGE_TOKENS, Dtype
from stoker.ops.interface import Array, BufferType, MatrixShape, Ops, StoredRows
from stoker.weights.checkpoint import FLOAT_TYPES, StoredTensor

MAPPED_BYTES = 32 << 20  # the most of a checkpoint that is in this process's memory at once


class Slot:
    value: Any = None

    def __getitem__(self, rows: slice) -> Array:
        return self.value[rows]


class Piece(NamedTuple):
    """Consecutive rows of a stored tensor whose shape is [*leading, inputs]."""

    name: str
    leading: tuple[int, ...]
    first: int
    rows: int

    @classmethod
    def whole(cls, name: str, rows: int) -> "Piece":
        return cls(name, (rows,), 0, rows)


class Blueprint:
    def __init__(self, stored: dict[str, StoredTensor], dtype: Dtype) -> None:
        self.stored = stored
        self.dtype = dtype
        self.weight_bytes = 0
        self._shapes: dict[str, tuple[int, ...]] = {}  # of the tensors that will be read
        self._skipped: list[str] = []
        self._weights: list[tuple[Slot, int, Callable[[Ops], Any]]] = []  # with bytes and loader
        self._scratch: dict[tuple[str, int, BufferType], Slot] = {}
        self._caches: list[tuple[Slot, int, Callable[[Ops, Array], Any]]] = []

    def matrix(self, shape: MatrixShape, experts: Sequence[Sequence[Piece]]) -> Slot:
        """Each expert's rows are its pieces, one under another."""
        for pieces in experts:
            self._shapes |= {piece.name: (*piece.leading, shape.inputs) for piece in pieces}
        return self._weight(
            shape.size(self.dtype), lambda ops: ops.matrix(shape, self._read(experts))
        )

    def vector(self, widths: dict[str, int]) -> Slot:
        """These stored vectors end to end, in fp32."""
        self._shapes |= {name: (width,) for name, width in widths.items()}

        def load(ops: Ops) -> Array:
            return _upload(np.concatenate([self.stored[name].floats() for name in widths]), ops)

        return self._weight(4 * sum(widths.values()), load)

    def constant(self, values: NDArray[np.float32]) -> Slot:
        return self._weight(values.nbytes, partial(_upload, values))

    def skip(self, pattern: str) -> None:
        """Names, by a regular expression, stored tensors that are left unread on purpose."""
        self._skipped.append(pattern)

    def scratch(self, name: str, width: int, dtype: BufferType = "float32") -> Slot:
        """A buffer with a row per token. Layers that ask for the same one share it."""
        return self._scratch.setdefault((name, width, dtype), Slot())

    def cache(self, bytes_per_token: int, view: Callable[[Ops, Array], Any]) -> Slot:
        """A share of every page. `view` gives meaning to its [pages, bytes] of uint8."""
        self._caches.append((Slot(), bytes_per_token, view))
        return self._caches[-1][0]

    @property
    def scratch_bytes_per_token(self) -> int:
        return sum(width * np.dtype(dtype).itemsize for _, width, dtype in self._scratch)

    @property
    def page_bytes(self) -> int:
        return PAGE_TOKENS * sum(size for _, size, _ in self._caches)

    def check(self) -> None:
        """Every declared tensor is stored as expected, and every stored one is accounted for."""
        present = {name: self.stored[name] for name in self._shapes if name in self.stored}
        faults = {
            "missing": [name for name in self._shapes if name not in present],
            "not used by this architecture": [
                name
                for name in self.stored
                if name not in present and not any(re.fullmatch(p, name) for p in self._skipped)
            ],
            "of the wrong shape": [
                f"{name} ({list(tensor.shape)}, expected {list(self._shapes[name])})"
                for name, tensor in present.items()
                if tensor.shape != self._shapes[name]
            ],
            "not bf16, fp16 or fp32": [
                f"{name} ({tensor.dtype})"
                for name, tensor in present.items()
                if tensor.dtype not in FLOAT_TYPES
            ],
        }
        found = [f"{fault}: {_some(names)}" for fault, names in faults.items() if names]
        if found:
            raise StartupError(f"the tensors do not match config.json; {'; '.join(found)}")

    def build(self, ops: Ops, rows: int, pages: int, progress: Callable[[int], object]) -> None:
        """Fills every slot. `progress` hears how many of `weight_bytes` are done."""
        for (_, width, dtype), slot in self._scratch.items():
            slot.value = ops.buffer((rows, width), dtype)
        for slot, size, view in self._caches:
            slot.value = view(ops, ops.buffer((pages, PAGE_TOKENS * size), "uint8"))
        done = 0
        for slot, size, load in self._weights:
            slot.value = load(ops)
            progress(done := done + size)

    def _weight(self, size: int, load: Callable[[Ops], Any]) -> Slot:
        self.weight_bytes += size
        self._weights.append((Slot(), size, load))
        return self._weights[-1][0]

    def _read(self, experts: Sequence[Sequence[Piece]]) -> Iterator[StoredRows]:
        for expert, pieces in enumerate(experts):
            top = 0
            for piece in pieces:
                tensor = self.stored[piece.name]
                most = max(1, MAPPED_BYTES // (4 * tensor.shape[-1]))
                for row in range(0, piece.rows, most):
                    data = tensor.rows(piece.first + row, min(most, piece.rows - row))
                    yield StoredRows(expert, top + row, data, FLOAT_TYPES[tensor.dtype])
                top += piece.rows


def _upload(values: NDArray[np.float32], ops: Ops) -> Array:
    buffer = ops.buffer(values.shape)
    ops.write(buffer, values)
    return buffer


def _some(names: list[str], most: int = 4) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
