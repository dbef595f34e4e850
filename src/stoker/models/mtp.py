"""Multi-token prediction (MTP): an extra layer that some checkpoints ship for drafting.

From the model's final hidden state at one position and the token at the next, it predicts the token
after that. Its own output then serves as the hidden state for a further guess.
"""

import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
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


class MtpNetwork(ABC):
    """A `Network` that borrows its target's embedding table, and is read by its target's head.

    Each step begins with `take_target_rows` or `take_own_rows`, which fill `previous`.
    """

    blanks_first_token = False  # the row at position 0 gets zeros for its embedding

    def __init__(self, builder: ManifestBuilder, target: Model, width: int) -> None:
        """`width` is that of the layer's own hidden states."""
        self.target = target
        self.hidden = builder.scratch("residual", width)
        self.previous = builder.scratch("previous hidden states", target.hidden.spec.width)
        builder.skip(".*")  # The target accounts for the other tensors.

    def take_target_rows(self, ops: Ops, rows: Array) -> None:
        previous = self.previous.rows(len(rows))
        ops.gather(previous, self.target.hidden.value, rows)
        self.finish_target_rows(ops, previous)

    def take_own_rows(self, ops: Ops, rows: Array) -> None:
        previous = self.previous.rows(len(rows))[:, : self.hidden.spec.width]
        ops.gather(previous, self.hidden.value, rows)

    def embed(self, ops: Ops, tokens: Array) -> None:
        out = self.hidden.rows(len(tokens))[:, : self.target.hparams.hidden_size]
        self.target.embedding(ops, tokens, out=out)

    @abstractmethod
    def finish_target_rows(self, ops: Ops, x: Array) -> None:
        """Turns rows that the target's `forward` left into what this layer reads, in place."""

    @abstractmethod
    def forward(self, ops: Ops, x: Array, batch: ForwardBatch) -> None: ...

    @abstractmethod
    def final_hidden(self, ops: Ops, x: Array) -> Array: ...


class Mtp(MtpNetwork):
    """The usual form, which projects the normed embedding and hidden state together."""

    def __init__(
        self,
        builder: ManifestBuilder,
        target: Model,
        names: MtpNames,
        layer: DecoderLayer,
        *,
        ropes: Sequence[RotaryEmbedding] = (),
        blanks_first_token: bool = False,
    ) -> None:
        hparams = target.hparams
        width = self._width = hparams.hidden_size
        super().__init__(builder, target, width)
        self.blanks_first_token = blanks_first_token
        self.embedding_norm = hparams.rms_norm(builder, names.embedding_norm)
        self.hidden_norm = hparams.rms_norm(builder, names.hidden_norm)
        self.projection = Linear(
            builder, {names.projection: width}, 2 * width, min_precision="int8"
        )
        self.layer = layer
        self.output_norm = hparams.rms_norm(builder, names.output_norm)
        self._ropes = ropes
        self._joined = builder.scratch("joined", 2 * width)

    def finish_target_rows(self, ops: Ops, x: Array) -> None:
        self.target.final_hidden(ops, x)

    def forward(self, ops: Ops, x: Array, batch: ForwardBatch) -> None:
        joined = self._joined.rows(len(x))
        left, right = split_columns(joined, self._width)
        self.embedding_norm(ops, x, out=left)
        self.hidden_norm(ops, self.previous.rows(len(x))[:, : self._width], out=right)
        self.projection(ops, joined, out=x)
        for rope in self._ropes:
            rope.prepare(ops, batch)
        self.layer.mix(ops, x, batch)
        self.layer.feed_forward(ops, x)
        self.output_norm(ops, x, out=x)

    def final_hidden(self, ops: Ops, x: Array) -> Array:
        return x


def skip_appended_layers(builder: ManifestBuilder, model: Model) -> None:
    """Leaves unread the MTP layers that DeepSeek's layout stores as if they followed the last."""
    for index in itertools.count(model.hparams.num_layers):
        name = f"{model.root}.layers.{index}"
        if not builder.checkpoint.holds(f"{name}.eh_proj"):
            return
        builder.skip(re.escape(name) + r"\..*")


def build_appended_mtp(
    builder: ManifestBuilder,
    model: Model,
    build_layer: Callable[[str], DecoderLayer],  # from the layer's name
    *,
    ropes: Sequence[RotaryEmbedding] = (),
) -> Mtp | None:
    """Returns the first MTP layer in DeepSeek's layout, if the checkpoint has one."""
    name = f"{model.root}.layers.{model.hparams.num_layers}"
    if not builder.checkpoint.holds(f"{name}.eh_proj"):
        return None
    names = MtpNames(
        embedding_norm=f"{name}.enorm",
        hidden_norm=f"{name}.hnorm",
        projection=f"{name}.eh_proj",
        output_norm=f"{name}.shared_head.norm",
    )
    return Mtp(builder, model, names, build_layer(name), ropes=ropes, blanks_first_token=True)
