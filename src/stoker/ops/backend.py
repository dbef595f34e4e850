"""A backend runs the ops. It also packs weights, captures steps and samples tokens."""

import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from stoker.contract.settings import Dtype
from stoker.ops.interface import AdapterWeights, Array, BufferType, Matrix, Ops
from stoker.ops.layouts import AdapterShape, MatrixShape
from stoker.ops.rows import Part
from stoker.system.page_cache import PageCache

T = TypeVar("T")
Later = Callable[[], T]  # a result that is read by calling it, which waits for the device
Restore = Callable[[], object]  # takes back memory that was freed

# A backend's other abstract methods all compute.
STORAGE_OPS = {
    "buffer",
    "write",
    "matrix",
    "kv_cache",
    "row_cache",
    "adapter_weights",
    "write_adapter",
    "discard",
}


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
    uniform: float  # a random number in [0, 1), located on the kept tokens' CDF in id order

    @property
    def has_filter(self) -> bool:
        return bool(self.top_k or self.top_p < 1 or self.min_p)


class Scores(NamedTuple):
    """Log-probabilities for some rows of logits. Of two equal logits, the lower id ranks first."""

    ids: Array  # [rows, 1 + best]: the row's scored token, and then the top tokens
    logprobs: Array  # [rows, 1 + best]
    ranks: Array  # [rows]: the scored token's rank, counted from 1


class Capture:
    """A pass and its recording. The recording holds addresses, and can be made again."""

    def __init__(self, forward: Callable[[int], object], most_rows: int) -> None:
        self.forward = forward
        self.most_rows = most_rows
        self.replay: Callable[[int], object] | None = None

    def __call__(self, rows: int) -> object:
        assert self.replay, "the captures have been released"
        return self.replay(rows)


class DecodeLoop(NamedTuple):
    """A step that has just run, with one row for each of its sequences."""

    passes: Sequence[Capture]  # from `tokens` to `logits`
    tokens: Array  # int32
    counters: Sequence[Array]  # int32, such as positions, in which each row grows by 1 a step
    logits: Array  # [rows, vocab_size]


class LowRank(NamedTuple):
    """One module's LoRA adapter, for each of a matrix's experts. The arrays are contiguous."""

    a: NDArray[np.float32]  # [experts, rank, inputs]
    b: NDArray[np.float32]  # [experts, the module's outputs in the matrix, rank]
    gains: NDArray[np.float32] | None = None  # DoRA's, [experts, the same outputs]


class Backend(Ops):
    description: str
    machine_use: str | None = None  # says where its threads and memory are, for the log
    page_cache: PageCache | None = None  # set if cached files could push its memory off its nodes
    dtype: Dtype  # of the caches; float32 also keeps activations from being rounded
    asynchronous = False  # whether ops and writes return at once, and run later on a device
    is_dry_run = False  # whether ops are only recorded, and their buffers hold no values
    rounds_operands = False  # whether attention and products take activations in `dtype`

    def read(self, buffer: Array) -> Later[list[Any]]:
        """Returns the buffer's contents after the ops so far. Later ops do not delay the result."""
        values = buffer.tolist()
        return lambda: values

    def read_array(self, buffer: Array) -> Later[NDArray[Any]]:
        """Does what `read` does, for contents that are too large for a list."""
        values = to_numpy(buffer)
        return lambda: values

    @abstractmethod
    def matrix(self, shape: MatrixShape, experts: Iterable[Iterable[Part]]) -> Matrix:
        """Packs each expert's parts, reading their rows one run at a time."""

    @abstractmethod
    def adapter_weights(self, shape: AdapterShape) -> AdapterWeights:
        """Returns a matrix's adapter slots, which are empty."""

    @abstractmethod
    def write_adapter(
        self, weights: AdapterWeights, slot: int, modules: Sequence[LowRank | None]
    ) -> None:
        """Replaces what a slot holds. A module that has None is not adapted."""

    def loaded(self) -> None:
        """Tells the backend that the last matrix has been made."""

    def unloaded(self) -> None:
        """Tells the backend that its matrices have been dropped, so that it frees their memory."""

    @abstractmethod
    def discard(self, buffers: list[Array]) -> Restore:
        """Frees whole buffers. Once restored, they and their views work again, as if new."""

    def offload(self, weights: list[Matrix | Array]) -> Restore | None:
        """Moves weights from a GPU to the host's memory until they are restored. A CPU's stay."""
        return None

    def copy_state(self, out: Array, x: Array) -> None:
        """Sets out = x between steps. Both are 2-D, and may hold hundreds of megabytes."""
        out[:] = x

    def check_queue(self) -> None:
        """Raises any fault of the steps that have been queued, without waiting for them."""

    def capture(self, forward: Callable[[int], object], most_rows: int) -> Capture:
        """Returns a function that does what `forward(rows)` does, perhaps without its Python.

        The GPU backend captures CUDA graphs, and the CPU backend records its kernel launches. So
        `forward` must only call ops, and must pass each the first `rows` rows of fixed buffers.
        """
        capture = Capture(forward, most_rows)
        capture.replay = self._record(forward, most_rows)
        self._captures[capture] = None
        return capture

    def can_repeat(self, passes: Sequence[Capture]) -> bool:
        """Returns whether `repeat_decode` can run a step that consists of these passes."""
        return False

    def repeat_decode(
        self, loop: DecodeLoop, draws: list[Draw], stop_tokens: list[int], descriptor: int
    ) -> list[list[int]]:
        """Runs further steps without Python, and returns the tokens of each.

        A step advances the counters, runs the passes, and samples into `loop.tokens`. `draws` has
        the rows of each step in turn. The loop ends after a stop token or a row without a token,
        and before a step if `descriptor` is readable. It sends no heartbeat.
        """
        raise NotImplementedError

    def release_captures(self) -> None:
        """Forgets what every capture has recorded, so that weights and caches can be replaced."""
        for capture in self._captures:
            capture.replay = None
        self._are_captures_released = True

    def restore_captures(self) -> None:
        """Records any released captures again, in their first order, as collectives need."""
        if self._are_captures_released:
            for capture in list(self._captures):
                capture.replay = self._record(capture.forward, capture.most_rows)
            self._are_captures_released = False

    def _record(self, forward: Callable[[int], object], most_rows: int) -> Callable[[int], object]:
        """The backend's own part of `capture`."""
        return forward

    _are_captures_released = False

    @cached_property
    def _captures(self) -> weakref.WeakKeyDictionary[Capture, None]:
        """The captures that are still in use, oldest first."""
        return weakref.WeakKeyDictionary()

    pulse: Callable[[], object] = staticmethod(lambda: None)
    """The worker's heartbeat. A backend calls it between launches, and never while waiting."""

    @abstractmethod
    def reweigh(
        self, logits: Array, tokens: NDArray[Any], penalty: float, offsets: NDArray[np.float32]
    ) -> None:
        """Applies a repetition penalty to these distinct tokens of one row, and adds `offsets`.

        The penalty divides a positive logit and multiplies a negative one.
        """

    @abstractmethod
    def sample(self, logits: Array, draws: list[Draw]) -> Array:
        """Returns a new int32 array with a token for each row.

        A row gets -1 if it holds NaN or its largest logit is not finite.
        """

    @abstractmethod
    def process_logits(self, out: Array, logits: Array, draws: list[Draw], tokens: Array) -> None:
        """Divides each row by its temperature, and puts minus infinity where its filters drop.

        `out` may be `logits`. A greedy row stays as it is. The row's sampled token is always kept,
        in case `sample` rounded differently at a filter's very edge.
        """

    @abstractmethod
    def score(self, logits: Array, tokens: Array, best: int) -> Scores:
        """Returns new arrays that score each row's token and its `best` top tokens.

        `tokens` is int32, and is clamped to the vocabulary.
        """
