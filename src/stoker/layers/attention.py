"""Grouped-query attention with rotary positions, over the paged cache."""

from stoker.layers.basic import Linear, RmsNorm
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
    ) -> None:
        self.head_dim = head_dim
        self.scale = scale
        self.q_width, self.kv_width = heads * head_dim, kv_heads * head_dim
        widths = {"q_proj": self.q_width, "k_proj": self.kv_width, "v_proj": self.kv_width}
        self.qkv = Linear(plan, {f"{name}.{p}": w for p, w in widths.items()}, width, bias=qkv_bias)
        self.output = Linear(plan, {f"{name}.o_proj": width}, self.q_width, bias=output_bias)
        self.head_norms = [
            RmsNorm(plan, f"{name}.{norm}", head_dim, head_norm_eps)
            for norm in ("q_norm", "k_norm")
            if head_norm_eps is not None
        ]
        self.projected = plan.scratch("qkv", self.qkv.outputs)
        self.mixed = plan.scratch("attention", self.q_width)
        self.cache = plan.cache(
            kv_bytes_per_token(kv_heads, head_dim, plan.dtype),
            lambda ops, pages: ops.kv_cache(pages, kv_heads, head_dim),
        )

    def add_to(
        self, ops: Ops, residual: Array, x: Array, scale: float, batch: Batch, angles: Array
    ) -> None:
        rows, k_end = x.shape[0], self.q_width + self.kv_width
        qkv = self.qkv(ops, self.projected[:rows], x)
        q, k, v = qkv[:, : self.q_width], qkv[:, self.q_width : k_end], qkv[:, k_end:]
        for norm, heads in zip(self.head_norms, (q, k), strict=False):
            norm(ops, heads, heads)
        ops.rope(qkv[:, :k_end], angles, self.head_dim)
        ops.write_cache(self.cache.value, k, v, batch.slots)
        ops.attention(self.mixed[:rows], q, self.cache.value, batch, self.scale)
        self.output(ops, residual, self.mixed[:rows], scale, accumulate=True)
