"""Grouped-query attention with rotary positions, over the paged cache."""

from stoker.layers.basic import (
    Linear,
    RmsNorm,
    RowParallelLinear,
    columns,
    norm_weights,
    per_head,
    shares,
)
from stoker.layers.context import SharedContext
from stoker.ops.interface import Array, Batch, Ops, kv_bytes_per_token
from stoker.weights.blueprint import Blueprint


class Attention:
    def __init__(
        self,
        plan: Blueprint,
        name: str,
        *,
        width: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        scale: float,
        qkv_bias: bool,
        output_bias: bool,
        head_norm_eps: float | None,  # None where queries and keys are not normalised
        centred_norms: bool,
        gated: bool,  # each head's query is followed by a gate for its output
    ) -> None:
        self.head_dim, self.scale, self.gated = head_dim, scale, gated
        own, own_kv = plan.split.share(heads, "attention heads"), plan.split.cached_heads(kv_heads)
        self.q_width, self.kv_width = len(own) * head_dim, len(own_kv) * head_dim
        q, k, v = (f"{name}.{each}_proj" for each in "qkv")
        modules = {q: heads * head_dim * (1 + gated)} | dict.fromkeys((k, v), kv_heads * head_dim)
        queries = per_head(q, own, (head_dim, head_dim)) if gated else shares(plan, q, modules[q])
        pairs = [(each, own_kv.start * head_dim, self.kv_width) for each in (k, v)]
        spans = [*queries[: len(own)], *pairs, *queries[len(own) :]]
        self.qkv = Linear(plan, modules, width, spans=spans, bias=qkv_bias, sensitive=v)
        self.output = RowParallelLinear(
            plan, f"{name}.o_proj", width, heads * head_dim, bias=output_bias
        )
        self.context = SharedContext(plan, len(own), head_dim)
        self.head_norms = [
            RmsNorm(plan, f"{name}.{norm}", head_dim, head_norm_eps, centred=centred_norms)
            for norm in ("q_norm", "k_norm")
            if head_norm_eps is not None
        ]
        self.projected = plan.scratch("qkv", self.qkv.outputs)
        self.mixed = plan.scratch("attention", self.q_width)
        self.cache = plan.cache(
            kv_bytes_per_token(len(own_kv), head_dim, plan.dtype, plan.fp8_cache),
            lambda ops, pages: ops.kv_cache(pages, len(own_kv), head_dim, plan.fp8_cache),
        )

    def add_to(
        self, ops: Ops, residual: Array, x: Array, scale: float, batch: Batch, angles: Array
    ) -> None:
        qkv, mixed = self.qkv(ops, self.projected[: x.shape[0]], x), self.mixed[: x.shape[0]]
        qk, v, gate = columns(qkv, self.q_width + self.kv_width, self.kv_width)
        norms = norm_weights(self.head_norms)
        ops.rotate_and_cache(
            self.cache.value, qk, v, batch.slot_mapping, self.head_dim, angles, *norms
        )

        def attend(out: Array, queries: Array, log_sums: Array) -> None:
            ops.attention(out, queries, self.cache.value, batch.local(), self.scale, log_sums)

        self.context(ops, mixed, qk[:, : self.q_width], attend)
        if self.gated:
            ops.activate(mixed, "sigmoid", gate)
        self.output.add_to(ops, residual, mixed, scale)
