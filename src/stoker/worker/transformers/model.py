"""Declares a transformers model to the manifest, and runs it as a model runner's `Network`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from stoker.contract.errors import StartupError
from stoker.contract.model_files import ModelFiles
from stoker.contract.settings import Settings
from stoker.layers.interface import ForwardBatch
from stoker.manifest.builder import ManifestBuilder
from stoker.manifest.handles import Handle
from stoker.manifest.records import ModuleSpec
from stoker.models.config import ModelConfig
from stoker.models.registry import check_context_length
from stoker.ops.backend import Backend
from stoker.ops.interface import Array, AttentionOptions, Ops
from stoker.weights.store import WeightStore
from stoker.worker.model.checkpoint import Checkpoint
from stoker.worker.model.precision import choose_precision
from stoker.worker.model.rank_model import OnLoaded, RankModel
from stoker.worker.transformers.module import CausalLm, read_hf_config
from stoker.worker.transformers.probes import AttentionLayer, check_rows_stand_alone, outline

DEFAULT_CONTEXT = 2048  # for a config that states no limit, as in vLLM
ACTIVATIONS_PER_WIDTH = 32  # about how many floats a row needs for each of the hidden width


class TransformersConfig(ModelConfig, kw_only=True):
    files: ModelFiles


def read_config(files: ModelFiles, max_model_len: int | None) -> TransformersConfig:
    with _errors_name_the_flag():
        text = read_hf_config(files).get_text_config()
    limit = getattr(text, "max_position_embeddings", None) or DEFAULT_CONTEXT
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length, transformers changes the rotation of every token in the step.
        limit = rope.get("original_max_position_embeddings", limit)
    config = TransformersConfig(
        files=files,
        vocab_size=text.vocab_size,
        hidden_size=text.hidden_size,
        intermediate_size=getattr(text, "intermediate_size", None) or 4 * text.hidden_size,
        num_hidden_layers=text.num_hidden_layers,
        num_attention_heads=getattr(text, "num_attention_heads", 1),
        max_position_embeddings=limit,
    )
    check_context_length(config, max_model_len)
    return config


class PagedAttention:
    """One layer's attention, between transformers' tensors and the backend's ops."""

    def __init__(self, builder: ManifestBuilder, name: str, layer: AttentionLayer) -> None:
        self._layer = layer
        self._cache = builder.kv_cache(
            name,
            layer.num_kv_heads,
            layer.head_dim,
            window=layer.window or 0,
            value_dim=layer.value_dim,
        )
        self._inputs = (
            builder.scratch("queries", layer.num_heads * layer.head_dim),
            builder.scratch("keys", layer.num_kv_heads * layer.head_dim),
            builder.scratch("values", layer.num_kv_heads * layer.value_dim),
        )
        self._attended = builder.scratch("attention", layer.num_heads * layer.value_dim)
        self._sinks = builder.scratch("sinks", layer.num_heads)

    def __call__(
        self, ops: Ops, batch: ForwardBatch, qkv: tuple[Tensor, ...], sinks: Tensor | None
    ) -> Tensor:
        num_rows = qkv[0].shape[2]
        for scratch, heads in zip(self._inputs, qkv, strict=True):
            torch.as_tensor(scratch.rows(num_rows)).copy_(heads[0].transpose(0, 1).flatten(1))
        if sinks is not None:
            torch.as_tensor(self._sinks.rows(1)).copy_(sinks)
        attended = torch.as_tensor(self.run_ops(ops, batch, num_rows))
        return attended.to(qkv[0].dtype, copy=True).view(1, num_rows, self._layer.num_heads, -1)

    def run_ops(self, ops: Ops, batch: ForwardBatch, num_rows: int) -> Array:
        layer = self._layer
        cache = self._cache.value
        queries, keys, values = (scratch.rows(num_rows) for scratch in self._inputs)
        attended = self._attended.rows(num_rows)
        metadata = batch.for_cache(self._cache)
        metadata = metadata._replace(
            positions=metadata.positions[:num_rows], slot_mapping=metadata.slot_mapping[:num_rows]
        )
        options = AttentionOptions(
            window=layer.window,
            sinks=self._sinks.rows(1)[0] if layer.has_sinks else None,
            soft_cap=layer.soft_cap,
        )
        ops.write_cache(cache, keys, values, metadata.slot_mapping)
        ops.attention(attended, queries, cache, metadata, layer.scale, options=options)
        return attended


class TransformersNetwork:
    """It is its own head too. transformers runs in host calls, so every replay runs its Python."""

    def __init__(self, builder: ManifestBuilder, config: TransformersConfig) -> None:
        self._config = config
        self._hf_config = read_hf_config(config.files)
        self._dtype: torch.dtype = getattr(torch, builder.dtype)
        self._model: CausalLm | None = None  # It stays None in a dry run.
        empty = CausalLm(self._hf_config, self._dtype)
        layers, hidden_width, self.vocab_size = outline(empty, config.context_limit)
        self.padded_vocab_size = self.vocab_size
        self.hidden = builder.scratch("residual", hidden_width)
        self._layers = [
            PagedAttention(builder, f"layers.{index}", layer) for index, layer in enumerate(layers)
        ]
        nbytes = sum(weight.nbytes for weight in empty.module.parameters())
        self.weights = builder.register(Handle(ModuleSpec(name="transformers", nbytes=nbytes)))

    def load(self) -> None:
        """The buffers must have been allocated, since the model goes to their device."""
        self._model = self.weights.value = CausalLm(
            self._hf_config, self._dtype, self._config.files
        )
        self._model.module.to(torch.as_tensor(self.hidden.value).device)
        check_rows_stand_alone(self._model, self._config.vocab_size)

    def drop(self) -> None:
        self._model = self.weights.value = None

    def embed(self, ops: Ops, tokens: Array) -> None:
        """The decoder looks the tokens up itself, so this only notes where they are."""
        self._tokens = tokens

    def forward(self, ops: Ops, x: Array, batch: ForwardBatch) -> None:
        model = self._model
        if model is None:
            for layer in self._layers:
                layer.run_ops(ops, batch, len(x))
            return

        def run(num_rows: int) -> None:
            layers = iter(self._layers)

            def attend(query: Tensor, key: Tensor, value: Tensor, named: dict[str, Any]) -> Tensor:
                return next(layers)(ops, batch, (query, key, value), named.get("s_aux"))

            model.attend = attend
            # A GPU's trial runs on buffers that nothing has written.
            tokens = _indices(self._tokens[:num_rows], self._config.vocab_size)
            positions = _indices(batch.sequences.positions[:num_rows], self._config.context_limit)
            torch.as_tensor(x[:num_rows]).copy_(model.hidden_states(tokens, positions))

        ops.host_call(run, len(x))

    def final_hidden(self, ops: Ops, x: Array) -> Array:
        return x

    def __call__(self, ops: Ops, x: Array, *, out: Array) -> None:
        """Computes the logits."""

        def run(num_rows: int) -> None:
            if self._model:
                logits = self._model.logits(torch.as_tensor(x[:num_rows]))
                torch.as_tensor(out[:num_rows]).copy_(logits)

        ops.host_call(run, len(x))


class TransformersRankModel(RankModel):
    network: TransformersNetwork

    def check(self) -> None:
        """transformers matches the checkpoint's tensors to the model as it loads them."""

    def drop_weights(self) -> None:
        self.network.drop()

    def load_weights(self, ops: Backend, on_loaded: OnLoaded) -> None:
        super().load_weights(ops, on_loaded)
        if not ops.is_dry_run:
            with _errors_name_the_flag():
                self.network.load()
            on_loaded(self.network.weights)


def declare_model(settings: Settings, checkpoint: Checkpoint) -> RankModel:
    config, source = checkpoint.config, checkpoint.source
    assert isinstance(config, TransformersConfig)
    precision = choose_precision(settings, config, source.tensors)
    store = WeightStore(source, precision.dtype)
    builder = ManifestBuilder(source, store, fp8_cache=precision.fp8_cache)
    with _errors_name_the_flag():
        network = TransformersNetwork(builder, config)
    floats_per_row = ACTIVATIONS_PER_WIDTH * config.hidden_size
    builder.workspace("activations", 4 * settings.token_budget * floats_per_row)
    return TransformersRankModel(config, builder, store, network=network, head=network)


def _indices(values: Array, limit: int) -> Tensor:
    return torch.as_tensor(values).long().clamp(0, limit - 1)


@contextlib.contextmanager
def _errors_name_the_flag() -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise StartupError(f"--model-impl transformers cannot serve this model: {error}") from None
