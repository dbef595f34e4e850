"""The pre-norm decoder behind Llama, Mistral, GraniteMoe and the Qwens, hybrid ones included."""

import numpy as np

from stoker.layers.attention import Attention
from stoker.layers.basic import Mlp, RmsNorm
from stoker.layers.moe import Moe
from stoker.layers.recurrence import DeltaShape, GatedDeltaNet
from stoker.models.base import Model
from stoker.models.config.decoder import DecoderConfig
from stoker.ops.interface import Activation, Array, Batch, Ops
from stoker.weights.blueprint import Blueprint


class Layer:
    def __init__(self, plan: Blueprint, config: DecoderConfig, name: str, index: int) -> None:
        width, eps = config.hidden_size, config.rms_norm_eps
        self.residual_scale = config.residual_multiplier
        self.normed = plan.scratch("normed", width)
        self.attention_norm, self.mlp_norm = (
            RmsNorm(plan, f"{name}.{norm}_layernorm", width, eps, centred=config.hybrid)
            for norm in ("input", "post_attention")
        )
        self.attention = (_recurrence if config.is_recurrent(index) else _attention)(
            plan, config, name
        )
        self.mlp = (_experts if config.has_experts(index) else _dense)(plan, config, name)

    def attend(self, ops: Ops, x: Array, batch: Batch, angles: Array) -> None:
        normed = self.attention_norm(ops, self.normed[: x.shape[0]], x)
        self.attention.add_to(ops, x, normed, self.residual_scale, batch, angles)

    def run_mlp(self, ops: Ops, x: Array) -> None:
        normed = self.mlp_norm(ops, self.normed[: x.shape[0]], x)
        self.mlp.add_to(ops, x, normed, self.residual_scale)


class Decoder(Model):
    def __init__(self, plan: Blueprint, config: DecoderConfig) -> None:
        super().__init__(plan, config, centred=config.hybrid)
        self.layers = plan.stack(
            config.num_hidden_layers, lambda n: Layer(plan, config, f"{self.root}.layers.{n}", n)
        )
        frequencies = config.rope.frequencies(config.rotated_dim)
        self.frequencies = plan.constant(np.array(frequencies, np.float32))
        self.amplitude = config.rope.amplitude()
        self.angles = plan.scratch("angles", config.rotated_dim)
        if config.hybrid:
            plan.skip(r"mtp\..*")  # the layer that drafts a further token
            plan.skip(r"model\.visual\..*")  # Qwen3.5's vision tower

    def transform(self, ops: Ops, x: Array, batch: Batch) -> None:
        angles = self.angles[: x.shape[0]]
        ops.rope_angles(angles, batch.positions, self.frequencies.value, self.amplitude)
        for layer in self.layers:
            layer.attend(ops, x, batch, angles)
            if layer is not self.layers[-1] or not self.last_mlp_waits:
                layer.run_mlp(ops, x)

    def output(self, ops: Ops, x: Array) -> Array:
        if self.last_mlp_waits:
            self.layers[-1].run_mlp(ops, x)
        return super().output(ops, x)


def _attention(plan: Blueprint, config: DecoderConfig, name: str) -> Attention:
    scale = config.attention_multiplier
    return Attention(
        plan,
        f"{name}.self_attn",
        width=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        scale=config.head_dim**-0.5 if scale is None else scale,
        qkv_bias=config.attention_bias or config.qkv_bias,
        output_bias=config.attention_bias,
        head_norm_eps=config.rms_norm_eps if config.head_norm else None,
        centred_norms=config.hybrid,
        gated=config.hybrid,
    )


def _recurrence(plan: Blueprint, config: DecoderConfig, name: str) -> GatedDeltaNet:
    shape = DeltaShape(
        key_heads=config.linear_num_key_heads,
        heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
    )
    gate: Activation = "sigmoid" if config.output_gate_type == "sigmoid" else "silu"
    return GatedDeltaNet(
        plan, f"{name}.linear_attn", config.hidden_size, shape, config.rms_norm_eps, gate
    )


def _dense(plan: Blueprint, config: DecoderConfig, name: str) -> Mlp:
    return Mlp(
        plan, f"{name}.mlp", config.hidden_size, config.intermediate_size, bias=config.mlp_bias
    )


def _experts(plan: Blueprint, config: DecoderConfig, name: str) -> Moe:
    name, width = f"{name}.{config.moe_module}", config.hidden_size
    shared = config.shared_expert_intermediate_size
    return Moe(
        plan,
        name,
        width=width,
        inner=config.moe_intermediate_size or config.intermediate_size,
        experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        renormalise=config.norm_topk_prob,
        shared=Mlp(plan, f"{name}.shared_expert", width, shared) if shared else None,
        shared_gate=shared > 0,
    )
