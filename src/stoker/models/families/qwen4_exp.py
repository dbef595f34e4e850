"""Qwen3.8-Flash-Next: the successor of Qwen3-Next, which transformers calls Qwen4-Exp.

It has Qwen3.5's mixers, experts and tower. Its residual is several streams, which gates join to
each sublayer in the place of norms. Its attention reads only what an indexer chooses, and an early
layer adds an embedding of n-grams. Its checkpoints may ship an MTP layer.
"""

from typing import Annotated, ClassVar

import msgspec

from stoker.contract.errors import StartupError
from stoker.contract.settings import PAGE_TOKENS
from stoker.layers.gated_residual import GatedReadout, GatedResidual, StreamNorm, StreamShape
from stoker.layers.interface import FeedForward, ForwardBatch, Mixer
from stoker.layers.linear import Linear, split_columns
from stoker.layers.mixers.attention import Indexer
from stoker.layers.mixers.averaging_indexer import AveragingIndexer, IndexerShape
from stoker.layers.ngram_embedding import NgramEmbedding, NgramShape
from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import Architecture
from stoker.models.decoder import DERIVED
from stoker.models.families.qwen3_5 import TOKENIZER, Qwen35MoeConfig
from stoker.models.families.qwen3_next import ATTENTION
from stoker.models.fields import Count, CountOrZero, Json
from stoker.models.model import DecoderLayer, Hyperparameters, Model
from stoker.models.mtp import MtpNetwork
from stoker.models.vision.qwen3 import Qwen3VisionConfig
from stoker.ops.interface import Array, Ops

INDEXED_ATTENTION = "indexed_attention"  # transformers' name for what the files call full
INDEXER_FIELDS = (
    "indexer_n_heads",
    "indexer_kv_heads",
    "indexer_head_dim",
    "indexer_budget",
    "indexer_compress_ratio",
)

# These bounds keep the search for a table's primes short.
_SmallCount = Annotated[int, msgspec.Meta(gt=0, le=64)]
_TableRows = Annotated[int, msgspec.Meta(gt=0, le=1 << 32)]
_Multiplier = Annotated[int, msgspec.Meta(gt=0, le=(1 << 63) - 1)]


class GatedLayer:
    def __init__(
        self,
        builder: ManifestBuilder,
        name: str,
        shape: StreamShape,
        *,
        mixer: Mixer,
        mlp: FeedForward,
        ngrams: NgramEmbedding | None = None,
    ) -> None:
        self.ngrams = ngrams
        self.mixer_residual = GatedResidual(builder, f"{name}.attn_hyper_connection", shape)
        self.mixer = mixer
        self.mlp_residual = GatedResidual(builder, f"{name}.mlp_hyper_connection", shape)
        self.mlp = mlp

    def mix(self, ops: Ops, x: Array, batch: ForwardBatch) -> None:
        if self.ngrams:
            self.ngrams.add_to(ops, x, batch)
        merged, y = self.mixer_residual.read(ops, x)
        self.mixer(ops, merged, batch, add_to=y)
        self.mixer_residual.write(ops, x, y)

    def feed_forward(self, ops: Ops, x: Array) -> None:
        merged, y = self.mlp_residual.read(ops, x)
        self.mlp(ops, merged, add_to=y)
        self.mlp_residual.write(ops, x, y)


class StreamMtp(MtpNetwork):
    """Each stream starts as fc_hidden(norm(its previous value)) + fc_embedding(norm(embedding)).

    The previous values are those from before the readout, of the target or of this layer itself.
    """

    def __init__(
        self,
        builder: ManifestBuilder,
        target: Model,
        shape: StreamShape,
        layer: DecoderLayer,
        rope: RotaryEmbedding,
    ) -> None:
        super().__init__(builder, target, shape.width)
        size = shape.hidden_size
        self._shape = shape
        self._rope = rope
        self.embedding_norm = target.hparams.rms_norm(builder, "mtp.pre_fc_norm_embedding")
        self.hidden_norm = StreamNorm(builder, "mtp.pre_fc_norm_hidden", shape)
        self.embedding_proj = Linear(
            builder, {"mtp.fc_embedding": size}, size, min_precision="int8", scratch="sublayer"
        )
        self.hidden_proj = Linear(builder, {"mtp.fc_hidden": size}, size, min_precision="int8")
        self.layer = layer
        self.readout = GatedReadout(builder, "mtp.hyper_connection_mixer", shape)

    def finish_target_rows(self, ops: Ops, x: Array) -> None:
        self.target.finish_layers(ops, x)

    def forward(self, ops: Ops, x: Array, batch: ForwardBatch) -> None:
        previous = self.previous.rows(len(x))
        self.hidden_norm(ops, previous, out=previous)
        widths = [self._shape.hidden_size] * (self._shape.num_streams - 1)
        streams = split_columns(x, *widths)
        embedding = self.embedding_proj(ops, self.embedding_norm(ops, streams[0], out=streams[0]))
        for stream, old in zip(streams, split_columns(previous, *widths), strict=True):
            self.hidden_proj(ops, old, out=stream)
            ops.add(stream, embedding)
        self._rope.prepare(ops, batch)
        self.layer.mix(ops, x, batch)
        self.layer.feed_forward(ops, x)

    def final_hidden(self, ops: Ops, x: Array) -> Array:
        return self.readout(ops, x)


class Qwen4ExpConfig(Qwen35MoeConfig, kw_only=True):
    num_experts: CountOrZero = 512
    num_experts_per_tok: Count = 10
    hc_count: Annotated[int, msgspec.Meta(gt=1)] = 4
    hc_lowrank: Count = 320

    # A config that states none of these has no indexer.
    indexer_n_heads: Count = 0
    indexer_kv_heads: Count = 0
    indexer_head_dim: Count = 0
    indexer_budget: Count = 0  # in tokens
    indexer_compress_ratio: Count = 0  # the tokens in a pool

    ple_layer_ids: tuple[Count, ...] = ()  # the layers with an n-gram table, counted from 1
    ple_embed_dim: Count = DERIVED  # hidden_size
    ple_conv_kernel_size: Count = 4
    ngram_size: _SmallCount = 3
    heads_per_ngram: _SmallCount = 8
    ngram_vocab_size_base: _TableRows = 20_000_000
    make_ngram_vocab_size_divisible_by: _TableRows = 128
    split_ngram_parts: Annotated[int, msgspec.Meta(gt=0, le=1 << 16)] = 512
    seed: int = 1234
    eos_token_id: CountOrZero | tuple[CountOrZero, ...] = ()
    # A GGUF states its table's hash outright. These then replace what the three fields `seed`,
    # `ngram_vocab_size_base` and `eos_token_id` imply.
    ngram_multipliers: tuple[_Multiplier, ...] = ()
    ngram_head_rows: tuple[_TableRows, ...] = ()
    ngram_boundary_token: CountOrZero | None = None

    default_partial_rotary_factor: ClassVar[float | None] = 1.0

    def complete(self, raw: Json) -> None:
        self.layer_types = tuple(
            ATTENTION if each == INDEXED_ATTENTION else each for each in self.layer_types
        )
        super().complete(raw)
        self.ple_layer_ids = tuple(sorted(set(self.ple_layer_ids)))
        self.ple_embed_dim = self.ple_embed_dim or self.hidden_size
        if any(getattr(self, name) for name in INDEXER_FIELDS):
            self._check_indexer()
        if self.ple_layer_ids:
            self._check_ngrams()

    def _check_indexer(self) -> None:
        if missing := [name for name in INDEXER_FIELDS if not getattr(self, name)]:
            raise StartupError(f"the indexer also needs {', '.join(missing)}")
        if self.indexer_kv_heads != 1:
            raise StartupError(
                f"indexer_kv_heads {self.indexer_kv_heads} is not implemented, only 1"
            )
        pool_size = self.indexer_compress_ratio
        if self.indexer_budget % pool_size or PAGE_TOKENS % pool_size:
            raise StartupError(
                "indexer_compress_ratio must divide indexer_budget and the page's "
                f"{PAGE_TOKENS} tokens"
            )
        if self.indexer_head_dim < self.rope.rotary_dim:
            raise StartupError(
                f"indexer_head_dim must be at least the {self.rope.rotary_dim} rotated columns"
            )

    def _check_ngrams(self) -> None:
        if self.ple_layer_ids[-1] > self.num_hidden_layers:
            raise StartupError(f"ple_layer_ids must be from 1 to {self.num_hidden_layers}")
        has_boundary = self.ngram_boundary_token is not None or self.eos_token_id != ()
        if not has_boundary or self.boundary_token >= self.vocab_size:
            raise StartupError("the n-gram table needs an eos_token_id within the vocabulary")
        if self.ngram_size < 2:
            raise StartupError("ngram_size must be at least 2")
        num_heads = self.ngram_shape.num_heads
        if self.ple_embed_dim % num_heads:
            raise StartupError(f"ple_embed_dim must be a multiple of the {num_heads} n-gram heads")
        if len(self.ngram_multipliers) not in (0, self.ngram_size):
            raise StartupError(f"the n-gram hash needs {self.ngram_size} multipliers")
        if len(self.ngram_head_rows) not in (0, num_heads):
            raise StartupError(f"the n-gram table needs the sizes of {num_heads} heads")

    @property
    def boundary_token(self) -> int:
        if self.ngram_boundary_token is not None:
            return self.ngram_boundary_token
        return self.eos_token_id if isinstance(self.eos_token_id, int) else self.eos_token_id[0]

    @property
    def hparams(self) -> Hyperparameters:
        return super().hparams._replace(num_streams=self.hc_count)

    @property
    def stream_shape(self) -> StreamShape:
        return StreamShape(
            hidden_size=self.hidden_size,
            num_streams=self.hc_count,
            gate_rank=self.hc_lowrank,
            norm_eps=self.rms_norm_eps,
        )

    @property
    def ngram_shape(self) -> NgramShape:
        return NgramShape(
            vocab_size=self.vocab_size,
            boundary_token=self.boundary_token,
            ngram_size=self.ngram_size,
            heads_per_ngram=self.heads_per_ngram,
            embedding_size=self.ple_embed_dim,
            min_rows_per_head=self.ngram_vocab_size_base,
            row_multiple=self.make_ngram_vocab_size_divisible_by,
            num_shards=self.split_ngram_parts,
            seed=self.seed,
            conv_kernel_size=self.ple_conv_kernel_size,
            multipliers=self.ngram_multipliers,
            head_rows=self.ngram_head_rows,
        )

    def build(self, builder: ManifestBuilder) -> Model:
        self.skip_other_networks(builder)
        rope = RotaryEmbedding(builder, self.rope)
        return Model(
            builder,
            self.hparams,
            lambda name, index: self.build_layer(builder, name, index, rope),
            ropes=[rope],
            build_readout=lambda root: GatedReadout(
                builder, f"{root}.hyper_connection_mixer", self.stream_shape
            ),
        )

    def build_layer(
        self, builder: ManifestBuilder, name: str, index: int, rope: RotaryEmbedding
    ) -> DecoderLayer:
        ngrams = None
        if index + 1 in self.ple_layer_ids:
            ngrams = NgramEmbedding(
                builder,
                f"{name}.ple",
                self.ngram_shape,
                self.stream_shape,
                table_index=self.ple_layer_ids.index(index + 1),
            )
        mixer = self.build_mixer(builder, name, index, rope)
        mlp = self.build_mlp(builder, name, index)
        return GatedLayer(builder, name, self.stream_shape, mixer=mixer, mlp=mlp, ngrams=ngrams)

    def build_indexer(
        self, builder: ManifestBuilder, name: str, rope: RotaryEmbedding
    ) -> Indexer | None:
        if not self.indexer_n_heads:
            return None
        shape = IndexerShape(
            hidden_size=self.hidden_size,
            num_heads=self.indexer_n_heads,
            head_dim=self.indexer_head_dim,
            rotary_dim=self.rope.rotary_dim,
            pool_size=self.indexer_compress_ratio,
            top_k=self.indexer_budget,
        )
        return AveragingIndexer(builder, name, shape, rope, norm_eps=self.rms_norm_eps)

    def build_mtp(self, builder: ManifestBuilder, model: Model) -> MtpNetwork | None:
        if not builder.checkpoint.holds("mtp.fc_hidden"):
            return None
        name = "mtp.layers.0"
        rope = RotaryEmbedding(builder, self.rope)
        mixer = self.build_attention(builder, name, rope)
        mlp = self.build_mlp(builder, name, 0)
        layer = GatedLayer(builder, name, self.stream_shape, mixer=mixer, mlp=mlp)
        return StreamMtp(builder, model, self.stream_shape, layer, rope)


ARCHITECTURES = [
    Architecture(
        "Qwen4ExpForCausalLM",
        "qwen4_exp_text",
        Qwen4ExpConfig.read,
        may_nest=True,
        default_tokenizer_class=TOKENIZER,
    ),
    Architecture(
        "Qwen4ExpForConditionalGeneration",
        "qwen4_exp",
        Qwen4ExpConfig.read,
        may_nest=True,
        vision=Qwen3VisionConfig,
        tokenizer_class=TOKENIZER,
    ),
]
