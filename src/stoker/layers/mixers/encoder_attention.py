"""Attention among all the tokens of an input, which lies whole in one step and needs no cache."""

from collections.abc import Sequence

from stoker.layers.interface import ForwardBatch
from stoker.layers.linear import Linear, RowParallelLinear, Span, split_columns
from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.ops.interface import Array, Ops


class EncoderAttention:
    """Each rank has a share of the heads."""

    def __init__(
        self,
        builder: ManifestBuilder,
        qkv_modules: Sequence[str],  # those of queries, keys and values, or one that has all three
        output_module: str,
        *,
        hidden_size: int,
        num_heads: int,
        bias: bool,
        rope: RotaryEmbedding | None = None,
        window: int | None = None,  # a row sees the rows that are at most so far away
    ) -> None:
        self._head_dim = hidden_size // num_heads
        self._rope = rope
        self._window = window
        heads = builder.sharding.share(num_heads, "attention heads")
        first = heads.start * self._head_dim
        width = self._width = len(heads) * self._head_dim
        fields_per_module = 3 // len(qkv_modules)
        spans = [
            Span(module, field * hidden_size + first, width)
            for module in qkv_modules
            for field in range(fields_per_module)
        ]
        self.qkv_proj = Linear(
            builder,
            dict.fromkeys(qkv_modules, fields_per_module * hidden_size),
            hidden_size,
            spans=spans,
            bias=bias,
            keep_6_bits=spans[2],
            scratch="qkv",
        )
        self.o_proj = RowParallelLinear(
            builder, output_module, inputs=hidden_size, outputs=hidden_size, bias=bias
        )
        self._attended = builder.scratch("attention", width)

    def __call__(
        self, ops: Ops, x: Array, batch: ForwardBatch, *, add_to: Array, scale: float = 1.0
    ) -> None:
        """`add_to` may be `x`."""
        head_dim = self._head_dim
        qk, v = split_columns(self.qkv_proj(ops, x), 2 * self._width)
        if self._rope:
            ops.rope(qk, self._rope.angles(len(x)), head_dim)
        q, k = split_columns(qk, self._width)
        attended = self._attended.rows(len(x))
        starts = batch.sequences.query_starts
        ops.encoder_attention(attended, q, k, v, starts, head_dim, head_dim**-0.5, self._window)
        self.o_proj(ops, attended, add_to=add_to, scale=scale)
