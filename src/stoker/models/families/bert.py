"""BERT: an encoder with learned positions and token types, and a norm after each sublayer."""

from collections.abc import Mapping
from typing import ClassVar

from stoker.contract.pooling import PoolingModel
from stoker.layers.interface import ForwardBatch
from stoker.layers.linear import Linear, Span
from stoker.layers.mixers.encoder_attention import EncoderAttention
from stoker.layers.mlp import Mlp, MlpNames
from stoker.layers.norm import LayerNorm
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import Architecture
from stoker.models.encoder import (
    ALLOWED_IN_ENCODERS,
    TOKEN_TYPES,
    Encoder,
    EncoderConfig,
    is_exact_gelu,
)
from stoker.models.fields import AllowedValues, Count, Positive
from stoker.models.pooling.head import HeadLayer, Projection
from stoker.ops.interface import Array, Glu, Ops

# Checkpoints that were converted from TensorFlow have these names.
OLD_NORM_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class BertConfig(EncoderConfig, kw_only=True):
    vocab_size: Count = 30522
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    max_position_embeddings: Count = 512
    type_vocab_size: Count = 2
    layer_norm_eps: Positive = 1e-12
    hidden_act: str = "gelu"
    classifier_has_pooler: bool = True  # It is false only for a GGUF, whose converter drops that.

    allowed_values: ClassVar[AllowedValues] = {
        **ALLOWED_IN_ENCODERS,
        "position_embedding_type": ("absolute",),
    }
    tensor_renames: ClassVar[Mapping[str, str]] = {"bert.": "", **OLD_NORM_NAMES}
    head_tensors: ClassVar[str] = r"(pooler|cls|classifier)\..*"
    # A sequence classifier is the first of these modules, a tanh, and the second.
    classifier_modules: ClassVar[tuple[str, str]] = ("pooler.dense", "classifier")

    @property
    def num_token_types(self) -> int:
        return self.type_vocab_size

    @property
    def first_position(self) -> int:
        """The row of the table of positions that an input's first token gets."""
        return 0

    @property
    def context_limit(self) -> int:
        return self.max_position_embeddings - self.first_position

    def layer_norm(self, builder: ManifestBuilder, parent: str) -> LayerNorm:
        return LayerNorm(builder, f"{parent}.LayerNorm", self.hidden_size, self.layer_norm_eps)

    def build_encoder(self, builder: ManifestBuilder) -> Encoder:
        builder.skip(r"embeddings\.(position|token_type)_ids")  # Older exports store these buffers.
        return Encoder(
            builder,
            self,
            embedding_module="embeddings.word_embeddings",
            build_input=lambda: BertInput(builder, self),
            build_layer=lambda index: BertLayer(builder, f"encoder.layer.{index}", self),
        )

    def build_classifier(self, builder: ManifestBuilder, pooling: PoolingModel) -> list[HeadLayer]:
        width = self.hidden_size
        num_labels = len(pooling.labels)
        if pooling.task == "token_classify" or not self.classifier_has_pooler:
            return [Projection(builder, "classifier", width, num_labels)]
        inner, outer = self.classifier_modules
        return [
            Projection(builder, inner, width, width, activation="tanh"),
            Projection(builder, outer, width, num_labels),
        ]


class BertInput:
    """Adds the embeddings of each token's type and position to its own, and normalises the sum."""

    def __init__(self, builder: ManifestBuilder, config: BertConfig) -> None:
        def table(name: str, num_rows: int, first: int) -> Linear:
            module = f"embeddings.{name}_embeddings"
            return Linear(
                builder,
                {module: num_rows},
                config.hidden_size,
                spans=[Span(module, first, num_rows - first)],
                min_precision="stored",
                role="lookup",
            )

        self._types = table("token_type", config.type_vocab_size, 0)
        self._positions = table("position", config.max_position_embeddings, config.first_position)
        self._norm = config.layer_norm(builder, "embeddings")
        self._addend = builder.scratch("embedding", config.hidden_size)
        builder.row_input(TOKEN_TYPES)

    def __call__(self, ops: Ops, x: Array, batch: ForwardBatch) -> None:
        addend = self._addend.rows(len(x))
        for table, indices in (
            (self._types, batch.inputs[TOKEN_TYPES]),
            (self._positions, batch.sequences.positions),
        ):
            ops.embed(addend, indices, table.matrix.value, 1.0)
            ops.add(x, addend)
        self._norm(ops, x, out=x)


class BertLayer:
    """Computes x = norm(x + attention(x)), and then x = norm(x + mlp(x))."""

    def __init__(self, builder: ManifestBuilder, name: str, config: BertConfig) -> None:
        self._attention = EncoderAttention(
            builder,
            [f"{name}.attention.self.{each}" for each in ("query", "key", "value")],
            f"{name}.attention.output.dense",
            hidden_size=config.hidden_size,
            num_heads=config.num_attention_heads,
            bias=True,
        )
        self._attention_norm = config.layer_norm(builder, f"{name}.attention.output")
        self._mlp = Mlp(
            builder,
            name,
            config.hidden_size,
            config.intermediate_size,
            bias=True,
            glu=Glu("plain_gelu" if is_exact_gelu(config.hidden_act) else "plain_gelu_tanh"),
            names=MlpNames(up="intermediate.dense", down="output.dense"),
        )
        self._mlp_norm = config.layer_norm(builder, f"{name}.output")

    def __call__(self, ops: Ops, x: Array, batch: ForwardBatch) -> None:
        self._attention(ops, x, batch, add_to=x)
        self._attention_norm(ops, x, out=x)
        self._mlp(ops, x, add_to=x)
        self._mlp_norm(ops, x, out=x)


_NAMES = (
    "BertModel",
    "BertForMaskedLM",
    "BertForPreTraining",
    "BertForSequenceClassification",
    "BertForTokenClassification",
)
ARCHITECTURES = [
    Architecture(name, "bert", BertConfig.read, default_tokenizer_class="BertTokenizer")
    for name in _NAMES
]
