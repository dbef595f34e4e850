"""Attention among the patches of one tile, with no causal mask."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from stoker.contract.settings import PAGE_TOKENS, Dtype
from stoker.layers.linear import split_columns
from stoker.layers.norm import RmsNorm
from stoker.models.vision.tower import Patches, Sliced
from stoker.ops.interface import Array, Batch, Ops, kv_bytes_per_token


class Heads(NamedTuple):
    num_heads: int
    head_dim: int
    dtype: Dtype  # of the keys and values

    @property
    def width(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def kv_bytes(self) -> int:
        """The size of one patch's keys and values."""
        return kv_bytes_per_token(self.num_heads, self.head_dim, self.dtype)


class TileAttention:
    """Holds one block's queries, keys and values at a time, while a tile is encoded.

    The keys and values go to pages of the tile's own. So attention is the language model's kernel,
    and no matrix of patches by patches is built. A block must `store` every patch, in order, before
    any of them can `attend`. In a windowed block, a patch sees only its own window.
    """

    def __init__(
        self, ops: Ops, patches: Patches, heads: Heads, angles: Array | None = None
    ) -> None:
        self._ops = ops
        self._patches = patches
        self._heads = heads
        self._angles = angles
        self._whole = _Windows(ops, [patches.num_patches])
        self._windows = self._whole
        if len(patches.window_lengths) > 1:
            self._windows = _Windows(ops, patches.window_lengths)
        pages = ops.buffer((self._windows.num_pages, PAGE_TOKENS * heads.kv_bytes), "uint8")
        self._cache = ops.kv_cache(pages, heads.num_heads, heads.head_dim)
        self._queries = ops.buffer((patches.num_patches, heads.width))

    def store(
        self, qkv: Array, part: slice, qk_norms: Sequence[RmsNorm] = (), *, windowed: bool = False
    ) -> None:
        """Norms, rotates and keeps these patches' queries, keys and values. It overwrites `qkv`."""
        width = self._heads.width
        qk, v = split_columns(qkv, 2 * width)
        windows = self._windows if windowed else self._whole
        self._ops.rotate_and_cache(
            self._cache,
            qk,
            v,
            windows.slots[part],
            head_dim=self._heads.head_dim,
            angles=None if self._angles is None else self._angles[part],
            norms=[norm.weight.value for norm in qk_norms],
            eps=qk_norms[0].eps if qk_norms else 0.0,
        )
        self._queries[part] = qk[:, :width]

    def attend(
        self, out: Array, part: slice, scale: float, *, windowed: bool = False
    ) -> Sliced[None]:
        """Writes these patches' results to `out`. The larger the tile, the fewer go at once."""
        windows = self._windows if windowed else self._whole
        queries = self._queries[part]
        for run in self._patches.runs(len(out), 2 * self._heads.width * windows.longest):
            batch = windows.batch(part.start + run.part.start, part.start + run.part.stop)
            self._ops.attention(out[run.part], queries[run.part], self._cache, batch, scale)
            yield run.work


class _Windows:
    """Presents consecutive runs of patches to the attention op as sequences."""

    def __init__(self, ops: Ops, lengths: Sequence[int]) -> None:
        self._ops = ops
        self.longest = max(lengths)
        self._first_rows = list(accumulate(lengths, initial=0))
        page_counts = [-(-length // PAGE_TOKENS) for length in lengths]
        self.num_pages = sum(page_counts)

        table_width = max(page_counts)
        slots: list[int] = []
        last_positions: list[int] = []  # A row that claims its window's last position sees it all.
        page_table: list[int] = []
        first_page = 0
        for length, num_pages in zip(lengths, page_counts, strict=True):
            slots += range(first_page * PAGE_TOKENS, first_page * PAGE_TOKENS + length)
            last_positions += [length - 1] * length
            page_table += range(first_page, first_page + num_pages)
            page_table += [first_page] * (table_width - num_pages)
            first_page += num_pages
        self.slots = _integers(ops, slots)
        self._last_positions = _integers(ops, last_positions)
        self._page_table = _integers(ops, page_table).reshape(len(lengths), table_width)
        self._query_starts = ops.buffer((len(lengths) + 1,), "int32")

    def batch(self, start: int, end: int) -> Batch:
        """Describes the patches from `start` up to `end`, until the next call."""
        first = bisect_right(self._first_rows, start) - 1
        last = bisect_left(self._first_rows, end)
        inner_starts = [row - start for row in self._first_rows[first + 1 : last]]
        query_starts = self._query_starts[: last - first + 1]
        self._ops.write(query_starts, [0, *inner_starts, end - start])
        return Batch(
            positions=self._last_positions[start:end],
            slot_mapping=self.slots[start:end],
            query_starts=query_starts,
            page_table=self._page_table[first:last],
            state_slots=self.slots,  # Attention reads no state.
        )


def _integers(ops: Ops, values: list[int]) -> Array:
    buffer = ops.buffer((len(values),), "int32")
    ops.write(buffer, values)
    return buffer
