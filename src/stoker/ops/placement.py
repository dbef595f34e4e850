"""The CPU backend on a machine whose cores or memory are not all alike.

Linux gives a page to the NUMA node of the thread that first touches it. So each matrix is copied to
fresh memory by the very threads that will read it. That needs no `mbind`, which containers refuse
by default. The pages are small, since one huge page would hold several nodes' shares.
"""

import contextlib
import mmap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.contract.settings import Dtype
from stoker.ops.interface import Array, BufferType
from stoker.ops.layouts import MatrixShape
from stoker.ops.native import NativeOps, load_kernels
from stoker.ops.packing import HUGE_PAGE, PackedPart, Packer, mapping_of, zero_pages
from stoker.ops.rows import Part
from stoker.ops.threads import Cluster, pinned_pool
from stoker.system.page_cache import PageCache

MOST_SCRATCH_BYTES = 32 << 20  # of packed parts that have been copied, before they are freed


class PlacedOps(NativeOps):
    def __init__(
        self,
        dtype: Dtype,
        threads: int,
        clusters: Sequence[Cluster],
        nodes: list[int],
        *,
        squeeze: bool,
    ) -> None:
        """Without `clusters` no thread is pinned, and without `nodes` no memory is placed."""
        kernels = load_kernels()
        pool = pinned_pool(kernels, clusters) if clusters else None
        super().__init__(dtype, threads, kernels, squeeze=squeeze, pool=pool)
        self._nodes = nodes
        self.interleaves = len(nodes) > 1 and self._interleave(zero_pages(1, huge=False))
        if nodes:
            self.page_cache = PageCache(nodes)
            self.packer = PlacingPacker(self.packer, self.page_cache, is_divided=len(nodes) > 1)

    def buffer(self, shape: tuple[int, ...], dtype: BufferType = "float32") -> Array:
        """Any thread may read any page of a cache, so a large buffer's pages go round the nodes."""
        buffer = super().buffer(shape, dtype)
        if self.interleaves and buffer.nbytes >= HUGE_PAGE:
            self._interleave(buffer)
        return buffer

    def _interleave(self, buffer: NDArray[Any]) -> bool:
        whole = np.frombuffer(mapping_of(buffer), np.uint8)
        return bool(self._kernels.interleave(whole, self._nodes))


class PlacingPacker(Packer):
    """It stands in for a plain packer, which then only prepares the parts that are to be divided."""

    copies_mapped_parts = True

    def __init__(self, plain: Packer, page_cache: PageCache, *, is_divided: bool) -> None:
        """`is_divided` says whether the threads are in several nodes, or all in one."""
        super().__init__(
            plain._kernels,
            plain._pool,
            round_activations=plain._round_activations,
            squeeze=plain._squeeze,
        )
        self._plain = plain
        self._page_cache = page_cache
        self._is_divided = is_divided

    def pack(self, shape: MatrixShape, experts: Iterable[Iterable[Part]]) -> Iterator[PackedPart]:
        if not self._is_divided:
            yield from super().pack(shape, experts)
            return
        for part in self._plain.pack(shape, experts):
            yield self.copy(shape, part)
            if self._plain.arena_bytes > MOST_SCRATCH_BYTES:
                self._plain.release_arena()

    def release_staging(self) -> None:
        super().release_staging()
        self._plain.release_staging()
        self._plain.release_arena()

    def _new_arena(self, size: int) -> NDArray[np.uint8]:
        if not self._is_divided:
            return super()._new_arena(size)
        arena = zero_pages(size, huge=False)
        with contextlib.suppress(OSError):  # A system may use huge pages unasked, or have none.
            mapping_of(arena).madvise(mmap.MADV_NOHUGEPAGE)
        return arena

    def _take(self, size: int) -> NDArray[np.uint8]:
        self._page_cache.commit(size)
        return super()._take(size)
