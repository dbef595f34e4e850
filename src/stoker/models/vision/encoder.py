"""The transformer inside a vision tower, in which every patch of a tile attends to all."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from stoker.contract.settings import PAGE_TOKENS
from stoker.layers.linear import Linear, split_columns
from stoker.layers.norm import LayerNorm, RmsNorm
from stoker.manifest.builder import ManifestBuilder
from stoker.models.vision.tower import VisionConfig
from stoker.ops.interface import Activation, Array, Batch, Ops, kv_bytes_per_token

SLICE_ROWS = 1024  # Patches go through a block this many at a time.

VisionLinear = partial(Linear, min_precision="dtype", role="vision")  # A tower is never rounded.


def row_slices(num_rows: int) -> Iterator[tuple[slice, int]]:
    """Yields slices of at most `SLICE_ROWS` rows, each with its length."""
    for first in range(0, num_rows, SLICE_ROWS):
        yield slice(first, first + SLICE_ROWS), min(SLICE_ROWS, num_rows - first)


class EncoderBlock(NamedTuple):
    attention_norm: RmsNorm | LayerNorm
    qkv_proj: Linear
    o_proj: Linear
    mlp_norm: RmsNorm | LayerNorm
    up_proj: Linear
    down_proj: Linear
    activation: Activation | None = None  # None if `up_proj` is gated
    qk_norms: Sequence[RmsNorm] = ()  # of each head's query and key


class Encoder:
    """Its keys and values go to pages of the tile's own.

    So attention is the language model's kernel, and no matrix of patches by patches is built.
    Memory is held only while a tile is encoded.
    """

    def __init__(
        self, builder: ManifestBuilder, config: VisionConfig, blocks: Sequence[EncoderBlock]
    ) -> None:
        width = config.hidden_size
        self.blocks = blocks
        self._num_heads = config.num_attention_heads
        self._head_dim = width // self._num_heads
        self._kv_bytes = kv_bytes_per_token(self._num_heads, self._head_dim, builder.dtype)
        self._slice_widths = width, 3 * width, blocks[0].up_proj.outputs
        # Each patch has three fp32 rows: its hidden state, its queries and its angles.
        nbytes = config.max_patches * (3 * 4 * width + self._kv_bytes)
        builder.workspace("vision encoder", nbytes + SLICE_ROWS * 4 * sum(self._slice_widths))

    def __call__(self, ops: Ops, x: Array, angles: Array | None = None) -> None:
        """Runs every block on [patches, hidden_size], in place."""
        num_patches, width = x.shape
        num_pages = -(-num_patches // PAGE_TOKENS)
        pages = ops.buffer((num_pages, PAGE_TOKENS * self._kv_bytes), "uint8")
        cache = ops.kv_cache(pages, self._num_heads, self._head_dim)
        queries = ops.buffer(x.shape)
        narrow, qkv, wide = (ops.buffer((SLICE_ROWS, each)) for each in self._slice_widths)
        # Patches and pages are both numbered in order. Rows that claim the last position see all.
        counting = _integers(ops, list(range(num_patches)))
        last_positions = _integers(ops, [num_patches - 1] * num_patches)
        query_starts = ops.buffer((2,), "int32")

        for block in self.blocks:
            for part, rows in row_slices(num_patches):
                normed = block.attention_norm(ops, x[part], out=narrow[:rows])
                qk, v = split_columns(block.qkv_proj(ops, normed, out=qkv[:rows]), 2 * width)
                ops.rotate_and_cache(
                    cache,
                    qk,
                    v,
                    counting[part],
                    head_dim=self._head_dim,
                    angles=None if angles is None else angles[part],
                    norms=[norm.weight.value for norm in block.qk_norms],
                    eps=block.qk_norms[0].eps if block.qk_norms else 0.0,
                )
                queries[part] = qk[:, :width]
            for part, rows in row_slices(num_patches):
                ops.write(query_starts, [0, rows])
                batch = Batch(
                    positions=last_positions[part],
                    slot_mapping=counting[part],
                    query_starts=query_starts,
                    page_table=counting[None, :num_pages],
                    state_slots=counting,
                )
                ops.attention(narrow[:rows], queries[part], cache, batch, self._head_dim**-0.5)
                block.o_proj(ops, narrow[:rows], out=x[part], accumulate=True)
                normed = block.mlp_norm(ops, x[part], out=narrow[:rows])
                hidden = block.up_proj(ops, normed, out=wide[:rows])
                if block.activation:
                    ops.activate(hidden, block.activation)
                block.down_proj(ops, hidden, out=x[part], accumulate=True)


def _integers(ops: Ops, values: list[int]) -> Array:
    buffer = ops.buffer((len(values),), "int32")
    ops.write(buffer, values)
    return buffer
