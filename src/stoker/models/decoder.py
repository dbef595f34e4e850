"""The pre-norm decoder behind Llama, Mistral, Qwen2, Qwen3, Qwen3-MoE and GraniteMoe."""

import numpy as np

from stoker.layers.attention import Attention
from stoker.layers.basic import Linear, Mlp, RmsNorm
from stoker.layers.moe import Moe
from stoker.models.config import DecoderConfig
from stoker.ops.interface import Array, Batch, Ops
from stoker.weights.blueprint import Blueprint

TABLE, HEAD = "model.embed_tokens", "lm_head"


class Layer:
    def __init__(self, plan: Blueprint, config: DecoderConfig, index: int) -> None:
        name, width, eps = f"model.layers.{index}", config.hidden_size, config.rms_norm_eps
        scale = config.attention_multiplier
        self.residual_scale = config.residual_multiplier
        self.normed = plan.scratch("normed", width)
        self.attention_norm = RmsNorm(plan, f"{name}.input_layernorm", width, eps)
        self.attention = Attention(
            plan,
            f"{name}.self_attn",
            width=width,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            scale=config.head_dim**-0.5 if scale is None else scale,
            qkv_bias=config.attention_bias or config.qkv_bias,
            output_bias=config.attention_bias,
            head_norm_eps=eps if config.head_norm else None,
        )
        self.mlp_norm = RmsNorm(plan, f"{name}.post_attention_layernorm", width, eps)
        self.mlp: Mlp | Moe
        if config.has_experts(index):
            self.mlp = Moe(
                plan,
                f"{name}.{config.moe_module}",
                width=width,
                inner=config.moe_intermediate_size or config.intermediate_size,
                experts=config.num_experts,
                top_k=config.num_experts_per_tok,
                renormalise=config.norm_topk_prob,
            )
        else:
            self.mlp = Mlp(
                plan, f"{name}.mlp", width, config.intermediate_size, bias=config.mlp_bias
            )

    def __call__(self, ops: Ops, x: Array, batch: Batch, angles: Array) -> None:
        normed, scale = self.normed[: x.shape[0]], self.residual_scale
        self.attention.add_to(ops, x, self.attention_norm(ops, normed, x), scale, batch, angles)
        self.mlp.add_to(ops, x, self.mlp_norm(ops, normed, x), scale)


class Decoder:
    """A step is `embed`, `transform` and, for the rows that need them, `logits`."""

    def __init__(self, plan: Blueprint, config: DecoderConfig) -> None:
        width, vocabulary = config.hidden_size, config.vocab_size
        self.config = config
        # A tied checkpoint may keep either tensor or both. If they differ, both count, as they do
        # in transformers: merged fine-tunes can look like that.
        stored = [name for name in (TABLE, HEAD) if f"{name}.weight" in plan.stored]
        tied = config.tie_word_embeddings and (
            len(stored) < 2 or plan.stored[f"{TABLE}.weight"].equals(plan.stored[f"{HEAD}.weight"])
        )
        self.table = Linear(plan, {stored[0] if tied and stored else TABLE: vocabulary}, width)
        self.layers = [Layer(plan, config, index) for index in range(config.num_hidden_layers)]
        self.norm = RmsNorm(plan, "model.norm", width, config.rms_norm_eps)
        self.head = self.table if tied else Linear(plan, {HEAD: vocabulary}, width)
        frequencies = config.rope.frequencies(config.head_dim)
        self.frequencies = plan.constant(np.array(frequencies, np.float32))
        self.hidden = plan.scratch("residual", width)
        self.angles = plan.scratch("angles", config.head_dim)
        plan.skip(r".*\.rotary_emb\.inv_freq")  # older exports store this derived buffer
        if tied:
            plan.skip(r"lm_head\.weight")

    def embed(self, ops: Ops, tokens: Array) -> Array:
        x = self.hidden[: tokens.shape[0]]
        ops.embed(x, tokens, self.table.matrix.value, self.config.embedding_multiplier)
        return x

    def transform(self, ops: Ops, x: Array, batch: Batch, layers: slice = slice(None)) -> Array:
        """Runs a range of layers on the hidden states, in place."""
        angles = self.angles[: x.shape[0]]
        ops.rope_angles(
            angles, batch.positions, self.frequencies.value, self.config.rope.amplitude()
        )
        for layer in self.layers[layers]:
            layer(ops, x, batch, angles)
        return x

    def logits(self, ops: Ops, out: Array, x: Array) -> None:
        """Overwrites `x`."""
        self.head(ops, out, self.norm(ops, x, x), 1 / self.config.logits_scaling)
