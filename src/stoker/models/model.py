"""The language model that every family builds: an embedding, a stack of layers and a final norm."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from stoker.layers.embedding import LmHead, VocabParallelEmbedding
from stoker.layers.interface import FeedForward, ForwardBatch, Mixer
from stoker.layers.norm import RmsNorm, WeightlessRmsNorm
from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.manifest.handles import Scratch
from stoker.ops.interface import Array, Ops

# When transformers saves a multimodal model, it puts the language model under one of these names,
# whatever that model's own family is.
_NESTED_ROOTS = ("model.language_model", "model.text_model")


class Hyperparameters(NamedTuple):
    """What the parts that all families share need to know of a config."""

    vocab_size: int
    hidden_size: int
    num_layers: int
    norm_eps: float
    tie_word_embeddings: bool
    one_plus_weight: bool = False  # the RMS norms multiply by 1 + the stored weight
    embedding_scale: float = 1.0
    normed_embedding: bool = False  # a weightless RMS norm follows the lookup
    residual_scale: float = 1.0  # on what each sublayer adds
    logits_scale: float = 1.0
    logits_soft_cap: float | None = None  # a scaled logit x becomes cap * tanh(x / cap)
    num_streams: int = 1  # of the residual, side by side in each row

    def rms_norm(self, builder: ManifestBuilder, name: str, scratch: str = "") -> RmsNorm:
        """Declares a norm of the hidden states."""
        return RmsNorm(
            builder,
            name,
            self.hidden_size,
            self.norm_eps,
            one_plus_weight=self.one_plus_weight,
            scratch=scratch,
        )


class Network(Protocol):
    """What a model runner can run: a model, or the MTP layer that drafts for one."""

    hidden: Scratch  # a step's hidden states, [tokens, hidden.spec.width]

    def embed(self, ops: Ops, tokens: Array) -> None:
        """Starts the hidden states from token ids."""

    def forward(self, ops: Ops, x: Array, batch: ForwardBatch) -> None:
        """Runs this pipeline stage's layers on the hidden states, in place."""

    def final_hidden(self, ops: Ops, x: Array) -> Array:
        """Turns rows that `forward` left into what a head reads. This overwrites `x`."""


class Head(Protocol):
    """What turns a network's final hidden states into logits."""

    vocab_size: int
    padded_vocab_size: int

    def __call__(self, ops: Ops, x: Array, *, out: Array) -> None:
        """`out` is [rows, padded_vocab_size]."""


class DecoderLayer(Protocol):
    """A layer's two halves. Each updates the hidden states `x` in place.

    `feed_forward` may read only `x`, and nothing that `mix` left in a scratch buffer. In the last
    layer it runs later, on a copy of only some rows.
    """

    def mix(self, ops: Ops, x: Array, batch: ForwardBatch) -> None: ...

    def feed_forward(self, ops: Ops, x: Array) -> None: ...


class PreNormLayer:
    """Computes x += scale * mixer(norm(x)), and then x += scale * mlp(norm(x))."""

    def __init__(
        self,
        builder: ManifestBuilder,
        name: str,
        hparams: Hyperparameters,
        *,
        mixer: Mixer,
        mlp: FeedForward,
    ) -> None:
        self.mixer_norm = hparams.rms_norm(builder, f"{name}.input_layernorm", "normed")
        self.mixer = mixer
        self.mlp_norm = hparams.rms_norm(builder, f"{name}.post_attention_layernorm", "normed")
        self.mlp = mlp
        self.scale = hparams.residual_scale

    def mix(self, ops: Ops, x: Array, batch: ForwardBatch) -> None:
        self.mixer(ops, self.mixer_norm(ops, x), batch, add_to=x, scale=self.scale)

    def feed_forward(self, ops: Ops, x: Array) -> None:
        self.mlp(ops, self.mlp_norm(ops, x), add_to=x, scale=self.scale)


# This turns the last layer's hidden states into the head's input, which may overwrite them.
Readout = Callable[[Ops, Array], Array]


class NormedReadout:
    """Applies the final norm, to the mean of the streams if there are several."""

    def __init__(self, builder: ManifestBuilder, name: str, hparams: Hyperparameters) -> None:
        self._hparams = hparams
        self.norm = hparams.rms_norm(builder, name)

    def __call__(self, ops: Ops, x: Array) -> Array:
        hidden = x[:, : self._hparams.hidden_size]
        if self._hparams.num_streams > 1:
            ops.read_streams(hidden, x)
        return self.norm(ops, hidden, out=hidden)


class Model:
    """A `Network` that has no head. A pipeline's last stage sends its result back to stage 0.

    Only a head reads what the last layer's MLP adds. So that MLP is left to `final_hidden`, which
    runs on the few rows that are sampled. Under a pipeline it stays with its layer.
    """

    def __init__(
        self,
        builder: ManifestBuilder,
        hparams: Hyperparameters,
        build_layer: Callable[[str, int], DecoderLayer],  # from a layer's name and index
        *,
        ropes: Sequence[RotaryEmbedding] = (),  # those that the layers use
        stage_starts: Sequence[int] = (),  # the layers that may begin a stage; by default all
        carried_width: int = 0,  # of columns after the streams, with inputs for later layers
        # From the name of the model's root, this makes what takes the final norm's place.
        build_readout: Callable[[str], Readout] | None = None,
    ) -> None:
        sharding = builder.sharding
        self.hparams = hparams
        self.root = _find_root(builder)
        row_width = hparams.num_streams * hparams.hidden_size + carried_width
        self.hidden = builder.scratch("residual", row_width)
        self._ropes = ropes

        with builder.held_here(sharding.stage == 0):
            self.embedding = VocabParallelEmbedding(
                builder,
                f"{self.root}.embed_tokens",
                hparams.vocab_size,
                hparams.hidden_size,
                tied=hparams.tie_word_embeddings,
                scale=hparams.embedding_scale,
            )
            self.embedding_norm = None
            if hparams.normed_embedding:
                self.embedding_norm = WeightlessRmsNorm(
                    builder, hparams.hidden_size, hparams.norm_eps
                )
            if build_readout:
                self.readout = build_readout(self.root)
            else:
                self.readout = NormedReadout(builder, f"{self.root}.norm", hparams)

        every_layer = range(hparams.num_layers)
        own_layers = sharding.layers(hparams.num_layers, stage_starts or every_layer)
        self.layers: list[DecoderLayer] = []
        for index in every_layer:
            with builder.held_here(index in own_layers), builder.in_layer(index, len(every_layer)):
                layer = build_layer(f"{self.root}.layers.{index}", index)
            if index in own_layers:
                self.layers.append(layer)
        self._deferred_layer = self.layers[-1] if sharding.stages == 1 else None

        builder.skip(r".*\.rotary_emb\.inv_freq")  # Older exports store this derived buffer.
        # Of all that calibrates attention, only an FP8 KV cache reads the scales that it needs.
        calibration = r"(q|k|v|kv|prob)_(scale|zero_point)|[kv]_proj\.([kv]_bias|output_scale)"
        builder.skip(rf".*\.(self_attn|mixer)\.(\w+\.)?({calibration})")

    def build_lm_head(self, builder: ManifestBuilder) -> LmHead:
        with builder.held_here(builder.sharding.stage == 0):
            hparams = self.hparams
            return LmHead(builder, self.embedding, hparams.logits_scale, hparams.logits_soft_cap)

    def embed(self, ops: Ops, tokens: Array) -> None:
        """Every stream starts as a copy of the embedding."""
        x = self.hidden.rows(len(tokens))
        width = self.hparams.hidden_size
        for stream in range(self.hparams.num_streams):
            self.embedding(ops, tokens, out=x[:, stream * width : (stream + 1) * width])
        if self.embedding_norm:  # Other ranks' tokens are zeros here, and the norm keeps them so.
            self.embedding_norm(ops, x, out=x)

    def replace_embeddings(self, first_row: int, features: Array) -> None:
        """Puts image features into these rows. They fill a row, or else each of its streams."""
        num_rows, width = features.shape
        x = self.hidden.rows(first_row + num_rows)[first_row:]
        x.reshape(num_rows, -1, width)[:] = features[:, None]

    def forward(self, ops: Ops, x: Array, batch: ForwardBatch) -> None:
        for rope in self._ropes:
            rope.prepare(ops, batch)
        for layer in self.layers:
            layer.mix(ops, x, batch)
            if layer is not self._deferred_layer:
                layer.feed_forward(ops, x)

    def run_last_mlp_on_every_row(self) -> None:
        """Has `forward` leave nothing out. It must be called before steps are captured."""
        self._deferred_layer = None

    def finish_layers(self, ops: Ops, x: Array) -> None:
        """Runs, on some rows, the MLP that `forward` has left out."""
        if self._deferred_layer:
            self._deferred_layer.feed_forward(ops, x)

    def final_hidden(self, ops: Ops, x: Array) -> Array:
        self.finish_layers(ops, x)
        return self.readout(ops, x)


def _find_root(builder: ManifestBuilder) -> str:
    holds = builder.checkpoint.holds
    stored = (
        root for root in _NESTED_ROOTS if holds(f"{root}.norm") or holds(f"{root}.embed_tokens")
    )
    return next(stored, "model")
