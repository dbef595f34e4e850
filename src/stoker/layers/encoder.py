"""The transformer inside a vision tower, in which every patch of a picture attends to all."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stoker.contract.settings import PAGE_TOKENS
from stoker.layers.basic import LayerNorm, Linear, RmsNorm, columns, norm_weights
from stoker.ops.interface import Activation, Array, Batch, Ops, kv_bytes_per_token
from stoker.weights.blueprint import Blueprint, upload

SLICE_ROWS = 1024  # patches go through a block this many at a time


def slices(rows: int, size: int = SLICE_ROWS) -> Iterator[tuple[slice, int]]:
    """Each slice with its length."""
    for first in range(0, rows, size):
        yield slice(first, first + size), min(size, rows - first)


class Block(NamedTuple):
    attention_norm: RmsNorm | LayerNorm
    qkv: Linear
    head_norms: Sequence[RmsNorm]  # of queries and keys, or none
    output: Linear
    mlp_norm: RmsNorm | LayerNorm
    up: Linear
    activation: Activation | None  # None: `up` is gated
    down: Linear


class Encoder:
    """Keys and values go to pages of the picture's own, so attention is the text model's kernel
    and builds no matrix of patches by patches. Memory is held only while a picture is encoded."""

    def __init__(
        self, plan: Blueprint, blocks: list[Block], width: int, heads: int, most_patches: int
    ) -> None:
        self.blocks, self.heads, self.head_dim = blocks, heads, width // heads
        self.token_bytes = kv_bytes_per_token(heads, self.head_dim, plan.dtype)
        self.slice_widths = width, 3 * width, blocks[0].up.outputs
        plan.reserved_bytes += most_patches * (3 * 4 * width + self.token_bytes)
        plan.reserved_bytes += SLICE_ROWS * 4 * sum(self.slice_widths)

    def __call__(self, ops: Ops, x: Array, angles: Array | None = None) -> None:
        """Runs every block on [patches, width], in place."""
        patches, width = x.shape
        pages = -(-patches // PAGE_TOKENS)
        memory = ops.buffer((pages, PAGE_TOKENS * self.token_bytes), "uint8")
        cache, queries = ops.kv_cache(memory, self.heads, self.head_dim), ops.buffer(x.shape)
        narrow, projected, wide = (ops.buffer((SLICE_ROWS, each)) for each in self.slice_widths)
        slots, starts = upload(np.arange(patches), ops, "int32"), ops.buffer((2,), "int32")
        lasts = upload(np.full(patches, patches - 1), ops, "int32")
        for block in self.blocks:
            for part, rows in slices(patches):
                normed = block.attention_norm(ops, narrow[:rows], x[part])
                qk, v = columns(block.qkv(ops, projected[:rows], normed), 2 * width)
                turns, norms = (
                    None if angles is None else angles[part],
                    norm_weights(block.head_norms),
                )
                ops.rotate_and_cache(cache, qk, v, slots[part], self.head_dim, turns, *norms)
                queries[part] = qk[:, :width]
            for part, rows in slices(patches):
                ops.write(starts, [0, rows])
                batch = Batch(lasts[part], slots[part], starts, slots[None, :pages], slots)
                ops.attention(narrow[:rows], queries[part], cache, batch, self.head_dim**-0.5)
                block.output(ops, x[part], narrow[:rows], accumulate=True)
                hidden = block.up(ops, wide[:rows], block.mlp_norm(ops, narrow[:rows], x[part]))
                if block.activation:
                    ops.activate(hidden, block.activation)
                block.down(ops, x[part], hidden, accumulate=True)
