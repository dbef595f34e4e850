"""GLM-5.3-Flash's language model: KDA and sparse MLA on a residual of several streams."""

import re

from stoker.layers.basic import Mlp, RmsNorm
from stoker.layers.moe import Moe
from stoker.layers.recurrence import DeltaShape, Kda
from stoker.layers.sparse import SparseAttention, SparseShape
from stoker.layers.streams import HyperConnection
from stoker.models.base import Model
from stoker.models.config.glm import GlmConfig
from stoker.ops.interface import Array, Batch, Ops
from stoker.weights.blueprint import Blueprint


class Layer:
    def __init__(self, plan: Blueprint, config: GlmConfig, name: str, index: int) -> None:
        width, eps = config.hidden_size, config.rms_norm_eps
        self.attention_link, self.mlp_link = (
            HyperConnection(
                plan,
                f"{name}.hc_{sublayer}",
                width=width,
                streams=config.hc_mult,
                norm_eps=eps,
                eps=config.hc_eps,
                rounds=config.hc_sinkhorn_iters,
            )
            for sublayer in ("attn", "ffn")
        )
        self.attention_norm = RmsNorm(plan, f"{name}.input_layernorm", width, eps)
        self.attention = attention(plan, config, f"{name}.self_attn", index)
        self.mlp_norm = RmsNorm(plan, f"{name}.post_attention_layernorm", width, eps)
        self.mlp = mlp(plan, config, f"{name}.mlp", index)

    def attend(self, ops: Ops, streams: Array, batch: Batch) -> None:
        x, y = self.attention_link.read(ops, streams)
        self.attention.add_to(ops, y, self.attention_norm(ops, x, x), batch)
        self.attention_link.write(ops, streams, y)

    def run_mlp(self, ops: Ops, streams: Array) -> None:
        x, y = self.mlp_link.read(ops, streams)
        self.mlp.add_to(ops, y, self.mlp_norm(ops, x, x))
        self.mlp_link.write(ops, streams, y)


class Glm(Model):
    def __init__(self, plan: Blueprint, config: GlmConfig) -> None:
        super().__init__(plan, config, streams=config.hc_mult)
        count = config.num_hidden_layers
        self.layers = plan.stack(
            count,
            lambda n: Layer(plan, config, f"{self.root}.layers.{n}", n),
            config.fresh_layers(),
        )
        drafting = f"{self.root}.layers.{count}"  # the MTP layer follows the last
        if plan.holds(f"{drafting}.eh_proj"):
            plan.skip(re.escape(drafting) + r"\..*")
        if config.vision is None:  # a text-only export may have kept the tower's tensors
            plan.skip(r"model\.visual\..*")

    def transform(self, ops: Ops, x: Array, batch: Batch) -> None:
        for layer in self.layers:
            layer.attend(ops, x, batch)
            if layer is not self.layers[-1] or not self.last_mlp_waits:
                layer.run_mlp(ops, x)

    def output(self, ops: Ops, x: Array) -> Array:
        if self.last_mlp_waits:
            self.layers[-1].run_mlp(ops, x)
        mean = x[:, : self.config.hidden_size]
        ops.read_streams(mean, x)
        return super().output(ops, mean)


def attention(plan: Blueprint, config: GlmConfig, name: str, index: int) -> Kda | SparseAttention:
    width, eps = config.hidden_size, config.rms_norm_eps
    if config.is_recurrent(index):
        heads, dim = config.linear_num_heads, config.linear_head_dim
        delta = DeltaShape(heads, heads, dim, dim, config.linear_conv_kernel_dim)
        return Kda(plan, name, width, delta, eps, config.linear_lower_bound or 0.0)
    shape = SparseShape(
        heads=config.num_attention_heads,
        query_rank=config.q_lora_rank,
        rank=config.kv_lora_rank,
        key_dim=config.qk_nope_head_dim,
        value_dim=config.v_head_dim,
        index_heads=config.index_n_heads,
        index_dim=config.index_head_dim,
        pool=config.index_kpool,
        budget=config.index_topk,
    )
    own = config.indexer_types[index] == "full"
    return SparseAttention(
        plan, name, width, shape, eps, bias=config.attention_bias, own_indexer=own
    )


def mlp(plan: Blueprint, config: GlmConfig, name: str, index: int) -> Mlp | Moe:
    width, limit = config.hidden_size, config.swiglu_limit
    if config.mlp_layer_types[index] == "dense":
        return Mlp(plan, name, width, config.intermediate_size, limit=limit)
    shared = config.moe_intermediate_size * config.n_shared_experts
    return Moe(
        plan,
        name,
        width=width,
        inner=config.moe_intermediate_size,
        experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        renormalise=config.norm_topk_prob,
        sigmoid=True,
        routed_scale=config.routed_scaling_factor,
        limit=limit,
        shared=Mlp(plan, f"{name}.shared_experts", width, shared, limit=limit) if shared else None,
    )
