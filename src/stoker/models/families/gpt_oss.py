"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases."""

from collections.abc import Mapping
from typing import ClassVar

from stoker.layers.interface import FeedForward, Mixer
from stoker.layers.mixers.attention import Attention
from stoker.layers.moe import Moe, MoeNames, MoeShape, Routing
from stoker.layers.rope import RopeConfig, RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import Architecture
from stoker.models.fields import Count, Json, Positive, check_top_k
from stoker.models.overrides import ROPE_OBJECTS
from stoker.models.windowed import WindowedConfig
from stoker.ops.interface import Glu

MOE_NAMES = MoeNames(routers=("router",), interleaved=True)
DEFAULT_SCALING = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


class GptOssConfig(WindowedConfig, kw_only=True):
    max_position_embeddings: Count = 131072
    rms_norm_eps: float = 1e-5
    num_key_value_heads: Count = 8
    head_dim: Count = 64
    attention_bias: bool = True
    num_local_experts: Count = 128
    num_experts_per_tok: Count = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    default_rope_theta: ClassVar[float] = 150000.0
    default_sliding_window: ClassVar[int | None] = 128
    field_aliases: ClassVar[Mapping[str, str]] = {"num_experts": "num_local_experts"}
    # llm-compressor gives each expert modules of its own, and once nested them one level deeper.
    tensor_renames: ClassVar[Mapping[str, str]] = {".experts.experts.": ".experts."}

    def complete(self, raw: Json) -> None:
        super().complete(raw)
        check_top_k(self.num_experts_per_tok, self.num_local_experts)

    def slides_by_default(self, raw: Json, index: int) -> bool:
        return index % 2 == 0

    def read_rope(self, raw: Json) -> RopeConfig:
        if all(raw.get(name) is None for name in ROPE_OBJECTS):
            raw = raw | {"rope_scaling": DEFAULT_SCALING}
        return super().read_rope(raw)

    def build_mixer(
        self, builder: ManifestBuilder, layer: str, index: int, rope: RotaryEmbedding
    ) -> Mixer:
        return Attention(
            builder,
            f"{layer}.self_attn",
            self.attention_shape,
            rope,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            window=self.window(index),
            sinks="sinks",
        )

    def build_mlp(self, builder: ManifestBuilder, layer: str, index: int) -> FeedForward:
        shape = MoeShape(
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            num_experts=self.num_local_experts,
            top_k=self.num_experts_per_tok,
        )
        routing = Routing(renormalise=True)
        glu = Glu(limit=self.swiglu_limit, slope=self.swiglu_alpha, up_offset=1.0)
        return Moe(builder, f"{layer}.mlp", shape, routing, names=MOE_NAMES, glu=glu, bias=True)


ARCHITECTURES = [Architecture("GptOssForCausalLM", "gpt_oss", GptOssConfig.read)]
