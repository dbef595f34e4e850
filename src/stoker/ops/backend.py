"""A backend runs the ops. It also packs weights, captures steps and samples tokens."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from stoker.contract.settings import Dtype
from stoker.ops.interface import Array, BufferType, Matrix, Ops
from stoker.ops.layouts import MatrixShape
from stoker.ops.rows import Part

T = TypeVar("T")
Later = Callable[[], T]  # calling it waits for the device


def to_numpy(array: Array) -> NDArray[Any]:
    """Returns a copy on the host, once the device has finished with the array."""
    if isinstance(array, np.ndarray):
        return array.copy()
    copied: NDArray[Any] = array.to("cpu", copy=True).numpy()
    return copied


def upload(ops: Ops, values: NDArray[Any], dtype: BufferType = "float32") -> Array:
    """Returns a new buffer that holds these values."""
    buffer = ops.buffer(values.shape, dtype)
    ops.write(buffer, values)
    return buffer


class Draw(NamedTuple):
    """How to pick one token. The filters apply in the order min-p, top-k, top-p."""

    temperature: float  # 0 picks the best token
    top_k: int  # 0 keeps all
    top_p: float
    min_p: float
    uniform: float  # in [0, 1): a place on the kept tokens' cumulative mass, in id order


class Scores(NamedTuple):
    """Of equal logits, the lower id ranks first."""

    ids: Array  # [rows, 1 + best]: the row's own token, and then the best ones
    logprobs: Array  # of the same
    ranks: Array  # [rows]: of its own token, from 1


class Backend(Ops):
    description: str
    dtype: Dtype  # of caches; float32 also keeps activations from being rounded
    asynchronous = False  # whether ops and writes only join a queue, which leaves the host free
    rounds_operands = False  # whether attention and products take activations in `dtype`

    def read(self, buffer: Array) -> Later[list[Any]]:
        """What it holds after the ops so far. Getting that waits for no op that comes later."""
        values = buffer.tolist()
        return lambda: values

    @abstractmethod
    def matrix(self, shape: MatrixShape, experts: Iterable[Iterable[Part]]) -> Matrix:
        """Packs each expert's parts, reading their rows one run at a time."""

    def loaded(self) -> None:
        """The last matrix has been made."""

    def check_queue(self) -> None:
        """Raises any fault of the steps that have been queued, without waiting for them."""

    def capture(self, forward: Callable[[int], object], most_rows: int) -> Callable[[int], object]:
        """Something that does what `forward(rows)` does, perhaps without running its Python.

        `forward` must only call ops, and pass each the first `rows` rows of fixed buffers.
        """
        return forward

    pulse: Callable[[], object] = staticmethod(lambda: None)
    """The worker's sign of life. A backend calls it between launches, and never while waiting."""

    @abstractmethod
    def reweigh(
        self, logits: Array, tokens: NDArray[Any], penalty: float, offsets: NDArray[np.float32]
    ) -> None:
        """In one row, shrinks these distinct tokens' logits by `penalty`, then adds `offsets`.

        To shrink is to divide a positive logit and to multiply a negative one.
        """

    @abstractmethod
    def sample(self, logits: Array, draws: list[Draw]) -> Array:
        """A new int32 array: a token per row, or -1 if it holds NaN or has no finite largest."""

    @abstractmethod
    def score(self, logits: Array, tokens: Array, best: int) -> Scores:
        """New arrays. `tokens` is int32, and one outside the row counts as the nearest within."""
