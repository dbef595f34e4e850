"""What the encoder families share. An encoder's tokens all see one another, and it has no cache."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar, Protocol

from stoker.contract.errors import StartupError
from stoker.contract.pooling import PoolingModel, SequencePooling
from stoker.layers.embedding import VocabParallelEmbedding
from stoker.layers.interface import ForwardBatch
from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import ModelConfig
from stoker.models.fields import GELU_TANH_NAMES, AllowedValues, Json
from stoker.models.pooling.head import HeadLayer
from stoker.ops.interface import Array, Ops

TOKEN_TYPES = "token_types"  # the row input that tells the two texts of a pair apart
GELU_NAMES = ("gelu", *GELU_TANH_NAMES)
ALLOWED_IN_ENCODERS: AllowedValues = {
    "is_causal": (False,),
    "is_decoder": (False,),
    "add_cross_attention": (False,),
}


class EncoderLayer(Protocol):
    def __call__(self, ops: Ops, x: Array, batch: ForwardBatch) -> None:
        """Updates the hidden states in place."""


class Encoder:
    """A `Network` whose `forward` leaves the final hidden states of every row."""

    def __init__(
        self,
        builder: ManifestBuilder,
        config: ModelConfig,
        *,
        embedding_module: str,
        build_input: Callable[[], EncoderLayer],  # what follows the lookup of the tokens
        build_layer: Callable[[int], EncoderLayer],
        build_output: Callable[[], EncoderLayer] | None = None,  # what follows the last layer
        ropes: Sequence[RotaryEmbedding] = (),
    ) -> None:
        sharding = builder.sharding
        if sharding.context.size > 1:
            raise StartupError("--decode-context-parallel-size divides a cache; encoders have none")
        self.hidden = builder.scratch("residual", config.hidden_size)
        self._ropes = ropes
        self._layers: list[EncoderLayer] = []

        def add(build: Callable[[], EncoderLayer], is_local: bool) -> None:
            with builder.held_here(is_local):
                layer = build()
            if is_local:
                self._layers.append(layer)

        with builder.held_here(sharding.stage == 0):
            self._embedding = VocabParallelEmbedding(
                builder,
                embedding_module,
                config.vocab_size,
                config.hidden_size,
                tied=False,
                lookup_precision="int8",
            )
        add(build_input, sharding.stage == 0)
        every_layer = range(config.num_hidden_layers)
        own_layers = sharding.layers(len(every_layer), every_layer)
        for index in every_layer:
            add(partial(build_layer, index), index in own_layers)
        if build_output:
            add(build_output, sharding.stage == sharding.stages - 1)

    def embed(self, ops: Ops, tokens: Array) -> None:
        self._embedding(ops, tokens, out=self.hidden.rows(len(tokens)))

    def forward(self, ops: Ops, x: Array, batch: ForwardBatch) -> None:
        for rope in self._ropes:
            rope.prepare(ops, batch)
        for layer in self._layers:
            layer(ops, x, batch)

    def final_hidden(self, ops: Ops, x: Array) -> Array:
        return x


class EncoderConfig(ModelConfig, kw_only=True):
    """An encoder family subclasses this, and implements its two `build` methods."""

    is_encoder: ClassVar[bool] = True
    hidden_acts: ClassVar[tuple[str, ...]] = GELU_NAMES
    allowed_values: ClassVar[AllowedValues] = ALLOWED_IN_ENCODERS
    head_tensors: ClassVar[str]  # a regular expression for those of all the heads that it may have

    def complete(self, raw: Json) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise StartupError("hidden_size must be a multiple of num_attention_heads")
        super().complete(raw)

    @property
    def num_token_types(self) -> int:
        return 0

    @property
    def classifier_pooling_type(self) -> SequencePooling:
        """The pooling that its sequence classifier was trained with."""
        return "CLS"

    def build_encoder(self, builder: ManifestBuilder) -> Encoder:
        raise NotImplementedError

    def build_classifier(self, builder: ManifestBuilder, pooling: PoolingModel) -> list[HeadLayer]:
        """Returns the layers that give the logits of `pooling.task`."""
        raise NotImplementedError


def is_exact_gelu(name: str) -> bool:
    """Tells the exact function from its approximation by tanh, given one of `GELU_NAMES`."""
    return name.strip().lower() not in GELU_TANH_NAMES
