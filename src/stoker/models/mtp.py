"""Multi-token prediction (MTP): an extra layer that some checkpoints ship for drafting.

From the model's final hidden state at one position and the token at the next, it predicts the token
after that. Its own output then serves as the hidden state for a further guess.
"""

from collections.abc import Sequence
from typing import NamedTuple

from stoker.layers.interface import ForwardBatch
from stoker.layers.linear import Linear, split_columns
from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.models.model import DecoderLayer, Model
from stoker.ops.interface import Array, Ops


class MtpNames(NamedTuple):
    embedding_norm: str
    hidden_norm: str
    projection: str  # from the two normed vectors, side by side, to the layer's input
    output_norm: str


class Mtp:
    """A `Network` that borrows its target's embedding table, and is read by its target's head.

    Each step begins with `take_target_rows` or `take_own_rows`, which supply the hidden states.
    """

    def __init__(
        self,
        builder: ManifestBuilder,
        target: Model,
        names: MtpNames,
        layer: DecoderLayer,
        *,
        ropes: Sequence[RotaryEmbedding] = (),
        blanks_first_token: bool = False,  # the row at position 0 gets zeros for its embedding
    ) -> None:
        hparams = target.hparams
        width = self._width = hparams.hidden_size
        self.target = target
        self.blanks_first_token = blanks_first_token
        self.embedding_norm = hparams.rms_norm(builder, names.embedding_norm)
        self.hidden_norm = hparams.rms_norm(builder, names.hidden_norm)
        self.projection = Linear(
            builder, {names.projection: width}, 2 * width, min_precision="int8"
        )
        self.layer = layer
        self.output_norm = hparams.rms_norm(builder, names.output_norm)
        self.hidden = builder.scratch("residual", width)
        self._ropes = ropes
        self._previous = builder.scratch("previous hidden states", target.hidden.spec.width)
        self._joined = builder.scratch("joined", 2 * width)
        builder.skip(".*")  # The target accounts for the other tensors.

    def take_target_rows(self, ops: Ops, rows: Array) -> None:
        previous = self._previous.rows(len(rows))
        ops.gather(previous, self.target.hidden.value, rows)
        self.target.final_hidden(ops, previous)

    def take_own_rows(self, ops: Ops, rows: Array) -> None:
        ops.gather(self._previous.rows(len(rows))[:, : self._width], self.hidden.value, rows)

    def embed(self, ops: Ops, tokens: Array) -> None:
        self.target.embedding(ops, tokens, out=self.hidden.rows(len(tokens)))

    def forward(self, ops: Ops, x: Array, batch: ForwardBatch) -> None:
        joined = self._joined.rows(len(x))
        left, right = split_columns(joined, self._width)
        self.embedding_norm(ops, x, out=left)
        self.hidden_norm(ops, self._previous.rows(len(x))[:, : self._width], out=right)
        self.projection(ops, joined, out=x)
        for rope in self._ropes:
            rope.prepare(ops, batch)
        self.layer.mix(ops, x, batch)
        self.layer.feed_forward(ops, x)
        self.output_norm(ops, x, out=x)

    def final_hidden(self, ops: Ops, x: Array) -> Array:
        return x
