"""ModernBERT: a pre-norm encoder with RoPE and a gated MLP, most of whose layers have a window."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

import msgspec

from stoker.contract.pooling import DenseActivation, PoolingModel, SequencePooling
from stoker.layers.interface import ForwardBatch
from stoker.layers.mixers.encoder_attention import EncoderAttention
from stoker.layers.mlp import Mlp, MlpNames
from stoker.layers.norm import LayerNorm
from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import Architecture
from stoker.models.encoder import (
    ALLOWED_IN_ENCODERS,
    GELU_NAMES,
    Encoder,
    EncoderConfig,
    EncoderLayer,
    is_exact_gelu,
)
from stoker.models.fields import AllowedValues, Count, Json, Positive
from stoker.models.pooling.head import HeadLayer, Projection
from stoker.models.windowed import SLIDING_ATTENTION, RopeByLayerTypeConfig
from stoker.ops.interface import Array, Glu, Ops


class ModernBertConfig(EncoderConfig, RopeByLayerTypeConfig, kw_only=True):
    """The file states each layer's window and RoPE as a decoder's does, so they are read alike."""

    vocab_size: Count = 50368
    hidden_size: Count = 768
    intermediate_size: Count = 1152
    num_hidden_layers: Count = 22
    num_attention_heads: Count = 12
    max_position_embeddings: Count = 8192
    hidden_activation: str = "gelu"
    norm_eps: Positive = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    # Half of this window lies on each side of a token.
    local_attention: Annotated[int, msgspec.Meta(ge=2)] = 128
    global_attn_every_n_layers: Count = 3
    global_rope_theta: Positive = 160000.0
    local_rope_theta: Positive = 10000.0
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_activation: DenseActivation = "gelu"
    classifier_bias: bool = False

    allowed_values: ClassVar[AllowedValues] = {
        **ALLOWED_IN_ENCODERS,
        "hidden_activation": GELU_NAMES,
        "rope_scaling": (),
    }
    tensor_renames: ClassVar[Mapping[str, str]] = {"model.": ""}
    head_tensors: ClassVar[str] = r"(head|decoder|classifier)\..*"

    def read_sliding_window(self, raw: Json) -> int | None:
        return self.local_attention // 2

    def slides_by_default(self, raw: Json, index: int) -> bool:
        return index % self.global_attn_every_n_layers != 0

    def default_rope(self, raw: Json, layer_type: str) -> Json:
        # In older files, a null gives the local layers the base of the global ones.
        has_own = layer_type == SLIDING_ATTENTION and raw.get("local_rope_theta", True) is not None
        return {"rope_theta": self.local_rope_theta if has_own else self.global_rope_theta}

    @property
    def classifier_pooling_type(self) -> SequencePooling:
        return "MEAN" if self.classifier_pooling == "mean" else "CLS"

    def layer_norm(self, builder: ManifestBuilder, name: str) -> LayerNorm:
        return LayerNorm(builder, name, self.hidden_size, self.norm_eps, bias=self.norm_bias)

    def build_encoder(self, builder: ManifestBuilder) -> Encoder:
        def norm_in_place(name: str) -> EncoderLayer:
            norm = self.layer_norm(builder, name)

            def layer(ops: Ops, x: Array, batch: ForwardBatch) -> None:
                norm(ops, x, out=x)

            return layer

        ropes = self.build_ropes(builder)
        return Encoder(
            builder,
            self,
            embedding_module="embeddings.tok_embeddings",
            build_input=lambda: norm_in_place("embeddings.norm"),
            build_layer=lambda index: ModernBertLayer(builder, index, self, ropes[index]),
            build_output=lambda: norm_in_place("final_norm"),
            ropes=list(dict.fromkeys(ropes)),
        )

    def build_classifier(self, builder: ManifestBuilder, pooling: PoolingModel) -> list[HeadLayer]:
        width = self.hidden_size
        dense = Projection(
            builder,
            "head.dense",
            width,
            width,
            bias=self.classifier_bias,
            activation=self.classifier_activation,
        )
        norm = self.layer_norm(builder, "head.norm")
        classifier = Projection(builder, "classifier", width, len(pooling.labels))
        return [dense, lambda ops, x: norm(ops, x, out=x), classifier]


class ModernBertLayer:
    """Computes x += attention(norm(x)), and then x += mlp(norm(x))."""

    def __init__(
        self, builder: ManifestBuilder, index: int, config: ModernBertConfig, rope: RotaryEmbedding
    ) -> None:
        name = f"layers.{index}"
        # The first layer has no such norm, since the embeddings have just had one.
        self._attention_norm = config.layer_norm(builder, f"{name}.attn_norm") if index else None
        self._attention = EncoderAttention(
            builder,
            [f"{name}.attn.Wqkv"],
            f"{name}.attn.Wo",
            hidden_size=config.hidden_size,
            num_heads=config.num_attention_heads,
            bias=config.attention_bias,
            rope=rope,
            window=config.window(index),
        )
        self._mlp_norm = config.layer_norm(builder, f"{name}.mlp_norm")
        self._mlp = Mlp(
            builder,
            f"{name}.mlp",
            config.hidden_size,
            config.intermediate_size,
            bias=config.mlp_bias,
            glu=Glu("gelu" if is_exact_gelu(config.hidden_activation) else "gelu_tanh"),
            names=MlpNames(gate_up="Wi", down="Wo"),
        )
        self._normed = builder.scratch("normed", config.hidden_size)

    def __call__(self, ops: Ops, x: Array, batch: ForwardBatch) -> None:
        normed = self._normed.rows(len(x))
        source = self._attention_norm(ops, x, out=normed) if self._attention_norm else x
        self._attention(ops, source, batch, add_to=x)
        self._mlp(ops, self._mlp_norm(ops, x, out=normed), add_to=x)


_NAMES = (
    "ModernBertModel",
    "ModernBertForMaskedLM",
    "ModernBertForSequenceClassification",
    "ModernBertForTokenClassification",
)
ARCHITECTURES = [Architecture(name, "modernbert", ModernBertConfig.read) for name in _NAMES]
