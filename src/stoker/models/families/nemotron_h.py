"""Nemotron-H: each layer is only one of Mamba-2, attention, an MLP or a mixture of experts.

Attention has no positions (NoPE), whatever `rope_theta` says. MLPs and experts have no gate, and
their activation is ReLU². Its checkpoints may ship an MTP layer.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import ClassVar

from stoker.contract.errors import StartupError, short_repr
from stoker.layers.interface import FeedForward, ForwardBatch, Mixer
from stoker.layers.mixers.attention import Attention, AttentionShape
from stoker.layers.mixers.mamba import Mamba2, MambaShape
from stoker.layers.mlp import Mlp
from stoker.layers.moe import LatentMoe, Moe, MoeNames, MoeShape, Routing
from stoker.layers.norm import RmsNorm
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import Architecture, ModelConfig
from stoker.models.fields import (
    AllowedValues,
    Count,
    Json,
    check_expert_groups,
    check_per_layer,
    read_field,
)
from stoker.models.mamba import ATTENTION, MAMBA, current_layer_types, read_step_limits
from stoker.models.model import DecoderLayer, Model
from stoker.models.mtp import Mtp, MtpNames
from stoker.ops.interface import RELU2, Array, Ops

MLP = "mlp"
MOE = "moe"
LETTERS = {"M": MAMBA, "*": ATTENTION, "-": MLP, "E": MOE}  # of `hybrid_override_pattern`

MOE_NAMES = MoeNames(stacks=(("experts.up_proj", "experts.down_proj"),))


class MixerLayer:
    """Computes x += mixer(norm(x))."""

    def __init__(self, norm: RmsNorm, mixer: Mixer) -> None:
        self.norm = norm
        self.mixer = mixer

    def mix(self, ops: Ops, x: Array, batch: ForwardBatch) -> None:
        self.mixer(ops, self.norm(ops, x), batch, add_to=x)

    def feed_forward(self, ops: Ops, x: Array) -> None:
        pass


class FeedForwardLayer:
    """Computes x += mlp(norm(x))."""

    def __init__(self, norm: RmsNorm, mlp: FeedForward) -> None:
        self.norm = norm
        self.mlp = mlp

    def mix(self, ops: Ops, x: Array, batch: ForwardBatch) -> None:
        pass

    def feed_forward(self, ops: Ops, x: Array) -> None:
        self.mlp(ops, self.norm(ops, x), add_to=x)


class LayerRun:
    """Several layers in the place of one, as the MTP layer is."""

    def __init__(self, layers: Sequence[DecoderLayer]) -> None:
        self.layers = layers

    def mix(self, ops: Ops, x: Array, batch: ForwardBatch) -> None:
        for layer in self.layers[:-1]:
            layer.mix(ops, x, batch)
            layer.feed_forward(ops, x)
        self.layers[-1].mix(ops, x, batch)

    def feed_forward(self, ops: Ops, x: Array) -> None:
        self.layers[-1].feed_forward(ops, x)


class NemotronHConfig(ModelConfig, kw_only=True):
    intermediate_size: Count = 21504
    max_position_embeddings: Count = 4096
    layer_norm_epsilon: float = 1e-5
    layers_block_type: tuple[str, ...] = ()  # by default, from `hybrid_override_pattern`
    mtp_layers_block_type: tuple[str, ...] = ()  # by default, from `mtp_hybrid_override_pattern`
    num_hidden_layers: Count = 1  # As in transformers, the list of layers overrules this.

    num_key_value_heads: Count = 8
    head_dim: Count = 128

    mamba_num_heads: Count = 128
    mamba_head_dim: Count = 64
    n_groups: Count = 8  # of Mamba heads
    ssm_state_size: Count = 128
    conv_kernel: Count = 4
    use_conv_bias: bool = True
    use_bias: bool = False  # in Mamba's projections
    step_limits: tuple[float, float] = (0.0, math.inf)  # derived, from `time_step_limit`

    mlp_bias: bool = False
    n_routed_experts: Count = 8
    num_experts_per_tok: Count = 2
    moe_intermediate_size: Count = 7688
    moe_shared_expert_intermediate_size: Count = 7688
    moe_latent_size: Count | None = None
    n_group: Count = 1  # of experts
    topk_group: Count = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0

    allowed_values: ClassVar[AllowedValues] = {
        "mamba_hidden_act": ("silu", "swish"),
        "mlp_hidden_act": ("relu2",),
        "n_shared_experts": (1,),
        "sliding_window": (),
    }
    field_aliases: ClassVar[Mapping[str, str]] = {
        "layer_types": "layers_block_type",
        "mamba_conv_bias": "use_conv_bias",
        "mamba_d_conv": "conv_kernel",
        "mamba_n_groups": "n_groups",
        "num_local_experts": "n_routed_experts",
    }
    tensor_renames: ClassVar[Mapping[str, str]] = {
        "backbone.": "model.",
        "model.embeddings.": "model.embed_tokens.",
        "model.norm_f.": "model.norm.",
    }

    def complete(self, raw: Json) -> None:
        self.rms_norm_eps = self.layer_norm_epsilon
        layers = self.layers_block_type or _read_pattern(raw, "hybrid_override_pattern", "ME*-")
        self.layers_block_type = current_layer_types(layers)
        self.num_hidden_layers = len(layers)
        check_per_layer("layers_block_type", self.layers_block_type, len(layers), LETTERS.values())
        mtp = self.mtp_layers_block_type or _read_pattern(raw, "mtp_hybrid_override_pattern", "*E")
        self.mtp_layers_block_type = current_layer_types(mtp)

        limits = "mamba_dt_limit" if "mamba_dt_limit" in raw else "time_step_limit"
        self.step_limits = read_step_limits(raw, limits)
        if self.mamba_num_heads % self.n_groups:
            raise StartupError("mamba_num_heads must be a multiple of n_groups")
        if self.num_attention_heads % self.num_key_value_heads:
            raise StartupError("num_attention_heads must be a multiple of num_key_value_heads")
        check_expert_groups(
            self.num_experts_per_tok,
            self.n_routed_experts,
            num_groups=self.n_group,
            top_groups=self.topk_group,
        )

    def build(self, builder: ManifestBuilder) -> Model:
        builder.skip(r"mtp\..*")
        build_layer = partial(self._build_layer, builder, self.layers_block_type)
        return Model(builder, self.hparams, build_layer)

    def build_mtp(self, builder: ManifestBuilder, model: Model) -> Mtp | None:
        layer_types = self.mtp_layers_block_type
        names = MtpNames(
            embedding_norm="mtp.layers.0.enorm",
            hidden_norm="mtp.layers.0.hnorm",
            projection="mtp.layers.0.eh_proj",
            output_norm=f"mtp.layers.{len(layer_types) - 1}.final_layernorm",
        )
        if not builder.checkpoint.holds(names.projection):
            return None
        known = ATTENTION, MLP, MOE
        check_per_layer("mtp_layers_block_type", layer_types, len(layer_types), known)
        layers = [
            self._build_layer(builder, layer_types, f"mtp.layers.{index}", index)
            for index in range(len(layer_types))
        ]
        return Mtp(builder, model, names, LayerRun(layers))

    def _build_layer(
        self, builder: ManifestBuilder, layer_types: Sequence[str], layer: str, index: int
    ) -> DecoderLayer:
        norm = self.hparams.rms_norm(builder, f"{layer}.norm", "normed")
        name = f"{layer}.mixer"  # The checkpoint calls an MLP a mixer too.
        if layer_types[index] == MAMBA:
            return MixerLayer(norm, self._build_mamba(builder, name))
        if layer_types[index] == ATTENTION:
            return MixerLayer(norm, self._build_attention(builder, name))
        if layer_types[index] == MOE:
            return FeedForwardLayer(norm, self._build_moe(builder, name))
        return FeedForwardLayer(norm, self._build_mlp(builder, name, self.intermediate_size))

    def _build_mamba(self, builder: ManifestBuilder, name: str) -> Mamba2:
        shape = MambaShape(
            hidden_size=self.hidden_size,
            num_heads=self.mamba_num_heads,
            head_dim=self.mamba_head_dim,
            num_groups=self.n_groups,
            state_size=self.ssm_state_size,
            conv_kernel_size=self.conv_kernel,
        )
        return Mamba2(
            builder,
            name,
            shape,
            norm_eps=self.rms_norm_eps,
            step_limits=self.step_limits,
            conv_bias=self.use_conv_bias,
            projection_bias=self.use_bias,
        )

    def _build_attention(self, builder: ManifestBuilder, name: str) -> Attention:
        shape = AttentionShape(
            hidden_size=self.hidden_size,
            num_heads=self.num_attention_heads,
            num_kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
        )
        return Attention(builder, name, shape, rope=None)

    def _build_mlp(self, builder: ManifestBuilder, name: str, intermediate_size: int) -> Mlp:
        return Mlp(
            builder, name, self.hidden_size, intermediate_size, bias=self.mlp_bias, glu=RELU2
        )

    def _build_moe(self, builder: ManifestBuilder, name: str) -> FeedForward:
        shape = MoeShape(
            hidden_size=self.hidden_size,
            intermediate_size=self.moe_intermediate_size,
            num_experts=self.n_routed_experts,
            top_k=self.num_experts_per_tok,
        )
        routing = Routing(
            renormalise=self.norm_topk_prob,
            sigmoid=True,
            scale=self.routed_scaling_factor,
            num_groups=self.n_group,
            top_groups=self.topk_group,
        )
        shared_size = self.moe_shared_expert_intermediate_size
        shared = self._build_mlp(builder, f"{name}.shared_experts", shared_size)
        if self.moe_latent_size is None:
            return Moe(
                builder, name, shape, routing, names=MOE_NAMES, glu=RELU2, shared_expert=shared
            )
        return LatentMoe(
            builder,
            name,
            shape,
            routing,
            latent_size=self.moe_latent_size,
            names=MOE_NAMES,
            glu=RELU2,
            bias=self.mlp_bias,
            shared_expert=shared,
        )


def _read_pattern(raw: Json, name: str, default: str) -> tuple[str, ...]:
    """Returns the layer types that an older file spells with a letter each."""
    pattern = read_field(raw, name, str | None) or default
    for letter in pattern:
        if letter not in LETTERS:
            raise StartupError(f"{name} holds {short_repr(letter)}, which is not implemented")
    return tuple(LETTERS[letter] for letter in pattern)


ARCHITECTURES = [Architecture("NemotronHForCausalLM", "nemotron_h", NemotronHConfig.read)]
