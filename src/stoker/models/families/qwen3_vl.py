"""Qwen3-VL: Qwen3 with M-RoPE, behind Qwen's tower with deepstack.

The tower gives each image token several embeddings. The first is the token's input, and each later
one is added to the token's hidden state after one of the first layers.
"""

from collections.abc import Callable
from typing import ClassVar

from stoker.layers.interface import ForwardBatch
from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import Architecture
from stoker.models.decoder import DecoderConfig
from stoker.models.families.qwen3 import Qwen3Config
from stoker.models.families.qwen3_moe import Qwen3MoeConfig
from stoker.models.fields import AllowedValues, Count, CountOrZero, Json
from stoker.models.model import DecoderLayer, Hyperparameters, Model
from stoker.models.vision.qwen3 import ACTIVATIONS, Qwen3VisionConfig
from stoker.ops.interface import Array, Ops

TOKENIZER = "Qwen2Tokenizer"


class Qwen3VlVisionConfig(Qwen3VisionConfig, kw_only=True):
    deepstack_visual_indexes: tuple[CountOrZero, ...] = (8, 16, 24)
    mrope_section: tuple[CountOrZero, ...] = (24, 20, 20)

    allowed_values: ClassVar[AllowedValues] = {"hidden_act": tuple(ACTIVATIONS)}


class Qwen3VlConfig(Qwen3Config, kw_only=True):
    max_position_embeddings: Count = 128000

    default_rope_theta: ClassVar[float] = 500000.0

    def read_sliding_window(self, raw: Json) -> int | None:
        return None

    def build(self, builder: ManifestBuilder) -> Model:
        return build_with_deepstack(builder, self)


class Qwen3VlMoeConfig(Qwen3MoeConfig, kw_only=True):
    max_position_embeddings: Count = 128000
    intermediate_size: Count = 5632
    num_key_value_heads: Count = 16
    num_experts: CountOrZero = 60
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Count = 1408
    norm_topk_prob: bool = True

    default_rope_theta: ClassVar[float] = 500000.0
    allowed_values: ClassVar[AllowedValues] = {"norm_topk_prob": (True,), "sliding_window": ()}

    def read_sliding_window(self, raw: Json) -> int | None:
        return None

    def build(self, builder: ManifestBuilder) -> Model:
        return build_with_deepstack(builder, self)


def build_with_deepstack(builder: ManifestBuilder, config: DecoderConfig) -> Model:
    rope = RotaryEmbedding(builder, config.rope)
    num_levels = config.vision.embeddings_per_token - 1 if config.vision else 0
    if config.vision is None:  # A text-only export may have kept the tower's tensors.
        builder.skip(Qwen3VlVisionConfig.tensor_pattern)

    def build_layer(name: str, index: int) -> DeepstackLayer:
        layer = config.build_layer(builder, name, index, rope)
        return DeepstackLayer(layer, config.hidden_size, index if index < num_levels else None)

    return DeepstackModel(builder, config.hparams, build_layer, rope=rope, num_levels=num_levels)


class DeepstackModel(Model):
    """A row holds the hidden state and then the deepstack embeddings, which are zeros for text.

    So those reach every rank and stage in the same way as the token's own embedding.
    """

    def __init__(
        self,
        builder: ManifestBuilder,
        hparams: Hyperparameters,
        build_layer: Callable[[str, int], DecoderLayer],
        *,
        rope: RotaryEmbedding,
        num_levels: int,
    ) -> None:
        self._carried_width = num_levels * hparams.hidden_size
        super().__init__(
            builder, hparams, build_layer, ropes=[rope], carried_width=self._carried_width
        )

    def embed(self, ops: Ops, tokens: Array) -> None:
        super().embed(ops, tokens)
        if self._carried_width:
            ops.clear(self.hidden.rows(len(tokens))[:, self.hparams.hidden_size :])


class DeepstackLayer:
    """Runs a layer on a row's hidden state, and then adds the embedding of this level, if any."""

    def __init__(self, layer: DecoderLayer, hidden_size: int, level: int | None) -> None:
        self.layer = layer
        self._width = hidden_size
        self._level = level

    def mix(self, ops: Ops, x: Array, batch: ForwardBatch) -> None:
        self.layer.mix(ops, x[:, : self._width], batch)

    def feed_forward(self, ops: Ops, x: Array) -> None:
        hidden = x[:, : self._width]
        self.layer.feed_forward(ops, hidden)
        if self._level is not None:
            first = (1 + self._level) * self._width
            ops.add(hidden, x[:, first : first + self._width])


ARCHITECTURES = [
    Architecture(
        "Qwen3VLForConditionalGeneration",
        "qwen3_vl",
        Qwen3VlConfig.read,
        may_nest=True,
        vision=Qwen3VlVisionConfig,
        tokenizer_class=TOKENIZER,
    ),
    Architecture(
        "Qwen3VLMoeForConditionalGeneration",
        "qwen3_vl_moe",
        Qwen3VlMoeConfig.read,
        may_nest=True,
        vision=Qwen3VlVisionConfig,
        tokenizer_class=TOKENIZER,
    ),
]
