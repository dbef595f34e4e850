"""The `triton` backend. It combines the groups of ops, and captures steps as CUDA graphs."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any

from stoker.contract.settings import Dtype
from stoker.ops.backend import Capture, Restore
from stoker.ops.storages import free_storages
from stoker.ops.triton.devices.base import EVERY_ROW, Device
from stoker.ops.triton.gated_streams import GatedStreams
from stoker.ops.triton.logits.sampling import Sampling
from stoker.ops.triton.logits.scoring import Scoring
from stoker.ops.triton.matmul.moe import Experts
from stoker.ops.triton.mixers.attention import Attention
from stoker.ops.triton.mixers.caches import Caches
from stoker.ops.triton.mixers.convolution import Convolution
from stoker.ops.triton.mixers.encoder_attention import EncoderAttention
from stoker.ops.triton.mixers.indexed_attention import IndexedAttention
from stoker.ops.triton.mixers.indexer import Indexer
from stoker.ops.triton.mixers.latent_attention import LatentAttention
from stoker.ops.triton.mixers.recurrence import Recurrence
from stoker.ops.triton.mixers.scan import Scan
from stoker.ops.triton.pointwise import Pointwise
from stoker.ops.triton.streams import Streams


def buckets(most_rows: int) -> list[int]:
    """Returns the numbers of rows for which a graph is captured, in ascending order.

    A step is padded to the next of these sizes. Above 1,024 rows, padding adds at most a quarter.
    """
    sizes = [1]
    while sizes[-1] < most_rows:
        last = sizes[-1]
        if last < 128:
            increment = last
        else:
            power_of_two = 1 << (last.bit_length() - 1)
            increment = max(128, power_of_two // 4)
        sizes.append(min(most_rows, last + increment))
    return sizes


class TritonOps(
    Pointwise,
    Experts,
    Caches,
    LatentAttention,
    IndexedAttention,
    Attention,
    EncoderAttention,
    Indexer,
    Convolution,
    Recurrence,
    Scan,
    Streams,
    GatedStreams,
    Sampling,
    Scoring,
):
    """Runs every op on `device`. With `eager` (--enforce-eager), it captures no graphs."""

    asynchronous = True
    rounds_operands = True

    def __init__(self, dtype: Dtype, threads: int, device: Device, *, eager: bool = False) -> None:
        super().__init__(dtype, threads, device)
        self.eager = eager

    def loaded(self) -> None:
        self.device.check_kernels(wait=True)

    def discard(self, buffers: list[Any]) -> Restore:
        return self._free(buffers, keep_contents=False)

    def offload(self, weights: list[Any]) -> Restore:
        return self._free(weights, keep_contents=True)

    def _free(self, values: list[Any], *, keep_contents: bool) -> Restore:
        """The memory comes back at other addresses, so the graphs have to be captured again."""
        self.release_captures()
        restore = free_storages(values, keep_contents=keep_contents)
        self.device.release()
        return restore

    def check_queue(self) -> None:
        self.device.check_queue()

    def unloaded(self) -> None:
        self.device.release()

    def _record(self, forward: Callable[[int], object], most_rows: int) -> Callable[[int], object]:
        if self.eager:
            return forward
        sizes = buckets(most_rows)
        self.device.live.fill_(0)  # capturing runs the step, which must not touch the caches
        # The largest goes first, so that the others fit in the memory that it leaves in the pool.
        graphs = self.device.graphs([partial(forward, size) for size in reversed(sizes)])[::-1]
        self.device.live.fill_(EVERY_ROW)

        def replay(rows: int) -> None:
            index = bisect_left(sizes, rows)
            if sizes[index] == rows:
                graphs[index]()
            else:
                self.device.live.fill_(rows)
                graphs[index]()
                self.device.live.fill_(EVERY_ROW)

        return replay


class TrialOps(TritonOps):
    """The backend of the memory profiling run.

    Capturing runs every size of step, even with graphs off, so that each kernel is loaded and each
    collective is connected before the GPU's memory is measured.
    """

    def capture(self, forward: Callable[[int], object], most_rows: int) -> Capture:
        if self.eager:
            self.device.live.fill_(0)
            for size in buckets(most_rows):
                forward(size)
            self.device.live.fill_(EVERY_ROW)
        return super().capture(forward, most_rows)
