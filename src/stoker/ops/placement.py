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
from stoker.ops.builds import load_kernels
from stoker.ops.interface import Array, BufferType
from stoker.ops.layouts import MatrixShape
from stoker.ops.native import NativeOps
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
        self._clusters = clusters
        self._nodes = nodes
        self.interleaves = len(nodes) > 1 and self._interleave(zero_pages(1, huge=False))
        if nodes:
            self.page_cache = PageCache(nodes)
            packer = DividingPacker if len(nodes) > 1 else LocalPacker
            self.packer = packer(
                kernels,
                self._pool,
                self.page_cache,
                round_activations=dtype != "float32",
                round_to_bfloat16=dtype == "bfloat16",
                squeeze=squeeze,
            )

    def sibling(self, dtype: Dtype) -> NativeOps:
        return PlacedOps(dtype, self.threads, self._clusters, self._nodes, squeeze=True)

    def buffer(self, shape: tuple[int, ...], dtype: BufferType = "float32") -> Array:
        """Any thread may read any page of a cache, so a large buffer's pages go round the nodes."""
        buffer = super().buffer(shape, dtype)
        if self.interleaves and buffer.nbytes >= HUGE_PAGE:
            self._interleave(buffer)
        return buffer

    def loaded(self) -> None:
        """After a wake-up or an update, the files have taken the KV cache's room again."""
        super().loaded()
        if self.page_cache:
            self.page_cache.files_were_used()

    def _interleave(self, buffer: NDArray[Any]) -> bool:
        whole = np.frombuffer(mapping_of(buffer), np.uint8)
        return bool(self._kernels.interleave(whole, self._nodes))


class LocalPacker(Packer):
    """Serves threads that are all in one node. What they pack lies there without more ado."""

    def __init__(self, kernels: Any, pool: Any, page_cache: PageCache, **options: bool) -> None:
        super().__init__(kernels, pool, **options)
        self._page_cache = page_cache

    def localise(self, shape: MatrixShape, parts: list[PackedPart]) -> list[PackedPart]:
        return [self._copy(shape, part) for part in parts]

    def _copy(self, shape: MatrixShape, part: PackedPart) -> PackedPart:
        matrix = self._describe(shape, part.form)
        matrix.adopt(part.memory, part.squeeze_tables)
        if self._committed < matrix.bytes < 2 * HUGE_PAGE:
            self._commit_ahead()
        memory = self._take(len(part.memory))
        self._kernels.copy_by_shares(self._pool, memory, matrix, part.form.column, shape.outputs)
        return part._replace(memory=memory)

    def _take(self, size: int) -> NDArray[np.uint8]:
        self._page_cache.commit(size)
        return super()._take(size)


class DividingPacker(LocalPacker):
    """Serves threads in several nodes. It packs each part in scratch memory, and then copies it."""

    def __init__(self, kernels: Any, pool: Any, page_cache: PageCache, **options: bool) -> None:
        super().__init__(kernels, pool, page_cache, **options)
        self._scratch = Packer(kernels, pool, **options)

    def pack(self, shape: MatrixShape, experts: Iterable[Iterable[Part]]) -> Iterator[PackedPart]:
        for part in self._scratch.pack(shape, experts):
            yield self._copy(shape, part)
            if self._scratch.arena_bytes > MOST_SCRATCH_BYTES:
                self._scratch.release_arena()

    def release_staging(self) -> None:
        self._scratch.release_staging()
        self._scratch.release_arena()

    def _new_arena(self, size: int) -> NDArray[np.uint8]:
        arena = zero_pages(size, huge=False)
        with contextlib.suppress(OSError):  # A system may use huge pages unasked, or have none.
            mapping_of(arena).madvise(mmap.MADV_NOHUGEPAGE)
        return arena

    def _commit_ahead(self) -> None:
        """Only the copy may touch the arena."""
