"""The `triton` backend: every group of ops together, and capturing steps as graphs."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

from stoker.contract.settings import Dtype
from stoker.ops.triton.attention import Attention
from stoker.ops.triton.caches import Caches
from stoker.ops.triton.convolution import Convolution
from stoker.ops.triton.device import EVERY_ROW, Device
from stoker.ops.triton.indexer import Indexer
from stoker.ops.triton.moe import Experts
from stoker.ops.triton.pointwise import Pointwise
from stoker.ops.triton.recurrence import Recurrence
from stoker.ops.triton.sampling import Sampling
from stoker.ops.triton.scoring import Scoring
from stoker.ops.triton.streams import Streams

# A step of more rows keeps a card busy for longer than Python takes to launch it.
BUCKETS = (1, 2, 4, 8, 16, 32, 64, *range(128, 1025, 128))


class TritonOps(
    Pointwise, Experts, Caches, Attention, Indexer, Convolution, Recurrence, Streams, Sampling,
    Scoring,
):  # fmt: skip
    asynchronous = rounds_operands = True

    def __init__(self, dtype: Dtype, threads: int, device: Device, *, eager: bool = False) -> None:
        super().__init__(dtype, threads, device)
        self.eager = eager

    def loaded(self) -> None:
        self.device.check_kernels(wait=True)

    def check_queue(self) -> None:
        self.device.check_queue()

    def capture(self, forward: Callable[[int], object], most_rows: int) -> Callable[[int], object]:
        if self.eager:
            return forward
        buckets = sorted({min(size, most_rows) for size in BUCKETS})
        self.device.live.fill_(0)
        graphs = {size: self.device.graph(partial(forward, size)) for size in reversed(buckets)}
        self.device.live.fill_(EVERY_ROW)

        def replay(rows: int) -> None:
            if rows > buckets[-1]:
                forward(rows)
            elif (bucket := buckets[bisect_left(buckets, rows)]) == rows:
                graphs[bucket]()
            else:
                self.device.live.fill_(rows)
                graphs[bucket]()
                self.device.live.fill_(EVERY_ROW)

        return replay


class TrialOps(TritonOps):
    """Capturing runs only what takes the most memory: the largest graph, and the largest step."""

    def capture(self, forward: Callable[[int], object], most_rows: int) -> Callable[[int], object]:
        self.device.live.fill_(0)
        if not self.eager:
            self.device.graph(partial(forward, min(BUCKETS[-1], most_rows)))
        forward(most_rows)
        self.device.live.fill_(EVERY_ROW)
        return forward
