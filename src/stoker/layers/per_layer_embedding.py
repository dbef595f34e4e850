"""Per-layer embeddings (PLE): a small input of its own for each layer, looked up by the token.

All layers' inputs stand side by side behind the hidden state, in the same row. So they are summed
across ranks with the embedding, and travel with it through a pipeline and to the rows of the head.
"""

from typing import NamedTuple

from stoker.layers.adapters import embedding_adapters
from stoker.layers.embedding import NO_TOKEN, VocabParallelEmbedding
from stoker.layers.linear import Linear, Span
from stoker.layers.norm import RmsNorm
from stoker.manifest.builder import ManifestBuilder
from stoker.ops.interface import Array, Ops


class PerLayerShape(NamedTuple):
    hidden_size: int
    num_layers: int
    width: int  # of one layer's input
    vocab_size: int
    norm_eps: float

    @property
    def total_width(self) -> int:
        return self.num_layers * self.width


class PerLayerEmbedding:
    """Computes table[token] + norm(projection(embedding)) for every layer at once.

    Each rank has a run of the table's tokens, and the whole projection.
    """

    def __init__(
        self, builder: ManifestBuilder, root: str, shape: PerLayerShape, image_token: int | None
    ) -> None:
        """`image_token` is looked up for the rows of an image, if the model takes images."""
        module = f"{root}.embed_tokens_per_layer"
        self._table_scale = shape.width**0.5
        self._projection_scale = shape.hidden_size**-0.5
        self.table = VocabParallelEmbedding(
            builder,
            module,
            shape.vocab_size,
            shape.total_width,
            tied=False,
            scale=self._table_scale,
        )
        self.image_row = None
        if image_token is not None and builder.sharding.rank == 0:
            self.image_row = Linear(
                builder,
                {module: shape.vocab_size},
                shape.total_width,
                spans=[Span(module, image_token, 1)],
                min_precision="int8",
                role="lookup",
            )
            self._image_adapters = embedding_adapters(builder, self.image_row.matrix.spec, module)
        projection = {f"{root}.per_layer_model_projection": shape.total_width}
        self.projection = Linear(builder, projection, shape.hidden_size, min_precision="int8")
        self.norm = RmsNorm(
            builder, f"{root}.per_layer_projection_norm", shape.width, shape.norm_eps
        )
        self._term = builder.scratch("per-layer term", shape.total_width)

    def look_up(self, ops: Ops, tokens: Array, *, out: Array) -> None:
        """Writes this rank's part of the table's term. The ranks' parts have yet to be summed."""
        self.table(ops, tokens, out=out)
        if self.image_row:
            # An image's rows have `NO_TOKEN`, which is the only token of this table of one row.
            term = self._term.rows(len(tokens))
            row = self.image_row.matrix.value
            adapters = self._image_adapters.for_rows(len(tokens))
            ops.embed(term, tokens, row, self._table_scale, NO_TOKEN, adapters)
            ops.add(out, term)

    def add_projection(self, ops: Ops, embeddings: Array, *, add_to: Array) -> None:
        """Adds the other term. By now, `embeddings` holds the features of any images."""
        term = self._term.rows(len(embeddings))
        self.projection(ops, embeddings, out=term, scale=self._projection_scale)
        ops.add(add_to, self.norm(ops, term, out=term))


class PerLayerInput:
    """Computes x += norm(projection(gelu(gate(x)) * input / sqrt(2))). Every rank has all of it."""

    def __init__(
        self, builder: ManifestBuilder, layer: str, index: int, shape: PerLayerShape
    ) -> None:
        hidden_size = shape.hidden_size
        width = shape.width
        self._columns = slice(index * width, (index + 1) * width)
        gate = {f"{layer}.per_layer_input_gate": width}
        self.gate = Linear(builder, gate, hidden_size, scratch="per-layer gate")
        projection = {f"{layer}.per_layer_projection": hidden_size}
        self.projection = Linear(builder, projection, width, scratch="sublayer output")
        self.norm = RmsNorm(
            builder, f"{layer}.post_per_layer_input_norm", hidden_size, shape.norm_eps
        )

    def __call__(self, ops: Ops, x: Array, inputs: Array) -> None:
        """`inputs` holds those of all layers, and this overwrites its own."""
        own = inputs[:, self._columns]
        ops.activate(own, "gelu_tanh", self.gate(ops, x))
        y = self.projection(ops, own, scale=2**-0.5)
        ops.add(x, self.norm(ops, y, out=y))
