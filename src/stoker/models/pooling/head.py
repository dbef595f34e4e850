"""The small layers that turn pooled hidden states into an embedding, or into classes' logits."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from stoker.contract.pooling import DenseActivation, PoolingModel
from stoker.layers.embedding import HEAD_MODULE
from stoker.layers.linear import Linear, Span
from stoker.manifest.builder import ManifestBuilder
from stoker.models.model import Model
from stoker.ops.interface import Array, Ops

# This maps [rows, inputs] to [rows, outputs], each row by itself, and may overwrite its input.
HeadLayer = Callable[[Ops, Array], Array]

SCORE_MODULE = "score"  # a decoder's classifier
# A reranker's GGUF has only the rows of the head that belong to its classifier's tokens.
TOKEN_ROWS_MODULE = f"{SCORE_MODULE}.token_rows"


class ReplacedLayer(NamedTuple):
    """A LoRA adapter's own weights for a `Projection`, as fp32 arrays on the host."""

    weight: Any  # [outputs, inputs]
    bias: Any | None


class Projection:
    """Computes activation(linear(x)). It is never quantised, since its errors reach the result."""

    def __init__(
        self,
        builder: ManifestBuilder,
        module: str,
        inputs: int,
        outputs: int,
        *,
        bias: bool = True,
        activation: DenseActivation = "identity",
    ) -> None:
        self.module = module
        self.shape = outputs, inputs
        self.has_bias = bias
        self._linear = Linear(
            builder,
            {module: outputs},
            inputs,
            bias=bias,
            min_precision="stored",
            scratch=module,
            takes_adapters=False,
        )
        self._activation = activation
        if activation == "relu":
            self._bounds = builder.constant("relu", [0.0, math.inf])

    def __call__(self, ops: Ops, x: Array) -> Array:
        return self.activate(ops, self._linear(ops, x))

    def activate(self, ops: Ops, y: Array) -> Array:
        match self._activation:
            case "identity":
                pass
            case "tanh":
                ops.soft_cap(y, 1.0)
            case "relu":
                ops.clamp(y, y, self._bounds.value)
            case kind:
                ops.activate(y, kind)
        return y


class TokenLogits:
    """Computes the logits of only a few tokens, from their rows of the language model's head."""

    def __init__(self, builder: ManifestBuilder, model: Model, tokens: Sequence[int]) -> None:
        hparams = self._hparams = model.hparams
        module = model.embedding.stored_module if model.embedding.is_tied else HEAD_MODULE
        self._linear = Linear(
            builder,
            {module: hparams.vocab_size},
            hparams.hidden_size,
            spans=[Span(module, token, 1) for token in tokens],
            min_precision="stored",
            scratch="token logits",
            takes_adapters=False,
        )

    def __call__(self, ops: Ops, x: Array) -> Array:
        logits = self._linear(ops, x, scale=self._hparams.logits_scale)
        if self._hparams.logits_soft_cap:
            ops.soft_cap(logits, self._hparams.logits_soft_cap)
        return logits


class PoolingHead:
    """Takes the place of the language model's head. Only rank 0 holds its layers.

    As a `Head` it passes the final hidden states on, so a model runner gives those for logits.
    They are then pooled into `input`, and `project` runs the layers on that.
    """

    def __init__(
        self, builder: ManifestBuilder, hidden_size: int, layers: Sequence[HeadLayer], width: int
    ) -> None:
        self.vocab_size = self.padded_vocab_size = hidden_size
        self.input = builder.scratch("pooled", hidden_size)
        self.output = builder.scratch("projected", width) if layers else self.input
        self.layers = layers
        # The layers that LoRA adapters replace, by each adapter's digest and then by module.
        self.replaced: dict[bytes, Mapping[str, ReplacedLayer]] = {}

    def __call__(self, ops: Ops, x: Array, *, out: Array) -> None:
        ops.copy(out, x)

    def project(self, ops: Ops, num_rows: int) -> None:
        """Fills the first rows of `output` from those of `input`."""
        x = self.input.rows(num_rows)
        for layer in self.layers:
            x = layer(ops, x)
        if self.layers:
            ops.copy(self.output.rows(num_rows), x)


def dense_layers(builder: ManifestBuilder, pooling: PoolingModel) -> list[HeadLayer]:
    """Declares sentence-transformers' Dense modules."""
    return [
        Projection(
            builder,
            f"{dense.path}.linear",
            dense.in_features,
            dense.out_features,
            bias=dense.bias,
            activation=dense.activation,
        )
        for dense in pooling.dense_modules
    ]


def decoder_classifier(builder: ManifestBuilder, model: Model, pooling: PoolingModel) -> HeadLayer:
    hidden_size = model.hparams.hidden_size
    if tokens := pooling.classifier_tokens:
        if builder.checkpoint.holds(TOKEN_ROWS_MODULE):
            return Projection(builder, TOKEN_ROWS_MODULE, hidden_size, len(tokens), bias=False)
        return TokenLogits(builder, model, tokens)
    has_bias = f"{SCORE_MODULE}.bias" in builder.checkpoint
    return Projection(builder, SCORE_MODULE, hidden_size, len(pooling.labels), bias=has_bias)
