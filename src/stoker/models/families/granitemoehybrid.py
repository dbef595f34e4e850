"""Granite 4: Granite's multipliers, with Mamba-2 or attention in each layer.

Every layer has an MLP, and beside it perhaps experts. Attention has RoPE only if the config asks.
"""

import math
from collections.abc import Mapping
from typing import ClassVar, Literal

from stoker.contract.errors import StartupError
from stoker.layers.interface import FeedForward, Mixer
from stoker.layers.mixers.attention import Attention
from stoker.layers.mixers.mamba import Mamba2, MambaShape
from stoker.layers.mlp import Mlp, MlpNames
from stoker.layers.moe import Moe, MoeShape, Routing
from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import PLAIN_TOKENIZER, Architecture
from stoker.models.families.granitemoe import MOE_NAMES, GraniteMoeConfig
from stoker.models.fields import Count, Json, check_per_layer
from stoker.models.mamba import ATTENTION, MAMBA, current_layer_types, read_step_limits
from stoker.models.model import Model, PreNormLayer

MLP_NAMES = MlpNames(gate_up="input_linear", down="output_linear")


class GraniteMoeHybridConfig(GraniteMoeConfig, kw_only=True):
    layer_types: tuple[str, ...] = ()  # by default, every layer is Mamba-2
    position_embedding_type: Literal["rope", "nope"] = "nope"
    shared_intermediate_size: Count = 1024

    mamba_expand: Count = 2  # the width of all Mamba heads together, over `hidden_size`
    mamba_n_heads: Count = 128
    mamba_d_head: Count | Literal["auto"] = "auto"
    mamba_n_groups: Count = 1
    mamba_d_state: Count = 256
    mamba_d_conv: Count = 4
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    step_limits: tuple[float, float] = (0.0, math.inf)  # derived, from `time_step_limit`

    field_aliases: ClassVar[Mapping[str, str]] = {
        **GraniteMoeConfig.field_aliases,
        "layers_block_type": "layer_types",
    }

    def complete(self, raw: Json) -> None:
        super().complete(raw)
        num_layers = self.num_hidden_layers
        self.layer_types = current_layer_types(self.layer_types) or (MAMBA,) * num_layers
        check_per_layer("layer_types", self.layer_types, num_layers, (MAMBA, ATTENTION))
        self.step_limits = read_step_limits(raw)
        if MAMBA in self.layer_types[:num_layers]:
            self._check_mamba_shape()

    def read_sliding_window(self, raw: Json) -> int | None:
        return None

    @property
    def mamba_shape(self) -> MambaShape:
        return MambaShape(
            hidden_size=self.hidden_size,
            num_heads=self.mamba_n_heads,
            head_dim=self.mamba_expand * self.hidden_size // self.mamba_n_heads,
            num_groups=self.mamba_n_groups,
            state_size=self.mamba_d_state,
            conv_kernel_size=self.mamba_d_conv,
        )

    def build(self, builder: ManifestBuilder) -> Model:
        rope = None
        if self.position_embedding_type == "rope":
            rope = RotaryEmbedding(builder, self.rope)

        def build_layer(name: str, index: int) -> PreNormLayer:
            mixer = self.build_mixer(builder, name, index, rope)
            mlp = self.build_mlp(builder, name, index)
            return PreNormLayer(builder, name, self.hparams, mixer=mixer, mlp=mlp)

        return Model(builder, self.hparams, build_layer, ropes=[rope] if rope else [])

    def build_mixer(
        self, builder: ManifestBuilder, layer: str, index: int, rope: RotaryEmbedding | None
    ) -> Mixer:
        if self.layer_types[index] == ATTENTION:
            return Attention(
                builder,
                f"{layer}.self_attn",
                self.attention_shape,
                rope,
                softmax_scale=self.attention_multiplier,
                qkv_bias=self.attention_bias,
                output_bias=self.attention_bias,
            )
        return Mamba2(
            builder,
            f"{layer}.mamba",
            self.mamba_shape,
            norm_eps=self.rms_norm_eps,
            step_limits=self.step_limits,
            conv_bias=self.mamba_conv_bias,
            projection_bias=self.mamba_proj_bias,
        )

    def build_mlp(self, builder: ManifestBuilder, layer: str, index: int) -> FeedForward:
        size = self.shared_intermediate_size
        shared = Mlp(builder, f"{layer}.shared_mlp", self.hidden_size, size, names=MLP_NAMES)
        if not self.num_experts:
            return shared
        shape = MoeShape(
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            num_experts=self.num_experts,
            top_k=self.num_experts_per_tok,
        )
        name = f"{layer}.block_sparse_moe"
        routing = Routing(renormalise=True)
        return Moe(builder, name, shape, routing, names=MOE_NAMES, shared_expert=shared)

    def _check_mamba_shape(self) -> None:
        shape = self.mamba_shape
        has_stated_width = self.mamba_d_head in ("auto", shape.head_dim)
        if shape.inner_size != self.mamba_expand * self.hidden_size or not has_stated_width:
            raise StartupError("mamba_n_heads * mamba_d_head must be mamba_expand * hidden_size")
        if shape.num_heads % shape.num_groups:
            raise StartupError("mamba_n_heads must be a multiple of mamba_n_groups")


ARCHITECTURES = [
    Architecture(
        "GraniteMoeHybridForCausalLM",
        "granitemoehybrid",
        GraniteMoeHybridConfig.read,
        tokenizer_class=PLAIN_TOKENIZER,
    )
]
