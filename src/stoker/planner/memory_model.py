"""Declares a model's ranks for any layout, only in order to measure their manifests."""

from collections import Counter

import msgspec

from stoker.contract.errors import StartupError
from stoker.contract.settings import Settings
from stoker.manifest.records import MatrixSpec, Piece
from stoker.models.registry import read_config_for_any_length
from stoker.models.resolve import check_draft_files, draft_settings, needs_mtp
from stoker.weights.formats import Stored, StoredWeight
from stoker.weights.inferred import InferredQuantisation
from stoker.weights.schemes import Scheme
from stoker.weights.source import TensorSource
from stoker.weights.store import WeightStore
from stoker.worker.model.checkpoint import Checkpoint, dummy_checkpoint
from stoker.worker.model.rank_model import RankModel
from stoker.worker.startup.checkpoint_info import CheckpointInfo, read_checkpoint_info
from stoker.worker.startup.declaration import (
    Declaration,
    declare_features,
    declare_rank_model,
    has_optional_tower,
    read_served_config,
)

# No model's manifest depends on these settings.
_ONLY_FOR_SIZING = (
    "max_model_len",
    "kv_cache_memory_bytes",
    "gpu_memory_utilization",
    "max_num_batched_tokens",
)


class InferredSource(TensorSource):
    """It stands in for headers that are not at hand, and makes up each as the config implies."""

    def __init__(self, inferred: InferredQuantisation, schemes: tuple[Scheme, ...]) -> None:
        super().__init__({}, schemes)
        self._inferred = inferred

    def weight(self, piece: Piece, inputs: int) -> StoredWeight:
        self.tensors |= self._inferred.quantised_tensors(piece.name, piece.shape)
        return super().weight(piece, inputs)


class OneExpertStore(WeightStore):
    """It lets a layer's first expert stand for its hundreds, which makes a plan far quicker."""

    def distinct_experts(self, matrix: MatrixSpec) -> range:
        return matrix.experts[:1]


class MemoryModel:
    def __init__(self, settings: Settings, info: CheckpointInfo) -> None:
        """Refuses what `stoker serve` would refuse, except for a lack of memory."""
        self.config = config = read_served_config(settings, info.files)
        self.inferred = InferredQuantisation(info.files.config) if info.tensors is None else None
        self.files = info.files
        self._checkpoint = Checkpoint.of(config, info.tensors or {})
        self._draft: Checkpoint | None = None
        self._declared: dict[str, Declaration] = {}
        self._store_class: type[WeightStore] = OneExpertStore
        self._leaves_out_tower = False
        if self.inferred or settings.model_impl == "transformers":
            return
        try:
            self._check_tensors(settings)
        except StartupError:
            if not has_optional_tower(settings, config):
                raise
            self._leaves_out_tower = True
            self._declared.clear()
            self._check_tensors(settings)

    def _check_tensors(self, settings: Settings) -> None:
        model = self.rank(settings, 0).model
        if _experts_are_alike(self._checkpoint.source.tensors, model):
            skipped = (*model.manifest.skipped_tensors, r".*\.experts\.[1-9].*")
            model.store.check(msgspec.structs.replace(model.manifest, skipped_tensors=skipped))
        else:
            self._store_class = WeightStore
            self._declared.clear()
            self.rank(settings, 0).model.check()

    def rank(self, settings: Settings, rank: int) -> Declaration:
        stated = msgspec.structs.asdict(settings)
        key = repr([rank, *(stated[name] for name in stated if name not in _ONLY_FOR_SIZING)])
        if key not in self._declared:
            self._declared[key] = self._declare(settings, rank)
        return self._declared[key]

    def _declare(self, settings: Settings, rank: int) -> Declaration:
        checkpoint = self._checkpoint
        if self._leaves_out_tower:
            settings = msgspec.structs.replace(settings, language_model_only=True)
        if self.inferred:
            checkpoint = Checkpoint(self.config, InferredSource(self.inferred, self.config.schemes))
            if self.inferred.is_float16 and settings.dtype == "auto":
                settings = msgspec.structs.replace(settings, dtype="float16")
        checkpoint = checkpoint._replace(make_store=self._store_class)
        model = declare_rank_model(settings, checkpoint, rank)
        model.sharding.check()
        if self.inferred and needs_mtp(settings):
            raise StartupError("config.json alone does not show an MTP layer; name the checkpoint")
        features = declare_features(settings, model, lambda: self._open_draft(settings))
        return Declaration(settings, model, features)

    def _open_draft(self, settings: Settings) -> Checkpoint:
        if self._draft is None:
            info = read_checkpoint_info(draft_settings(settings))
            if info.why_not:
                raise StartupError(info.why_not)
            check_draft_files(info.files, self.files)
            config = read_config_for_any_length(info.files)
            if info.tensors:
                self._draft = Checkpoint.of(config, info.tensors)
            else:
                self._draft = dummy_checkpoint(config, info.files)
        return self._draft


def _experts_are_alike(tensors: Stored, model: RankModel) -> bool:
    """Returns whether each layer has all its experts, with tensors of the same types and shapes."""
    counts: Counter[object] = Counter()
    for name, tensor in tensors.items():
        layer, _, within_experts = name.partition(".experts.")
        if within_expert := within_experts.partition(".")[2]:
            counts[layer, within_expert, tensor.dtype, tensor.shape] += 1
    matrices = model.manifest.everywhere(MatrixSpec)
    num_experts = max((len(each.experts) for each in matrices if each.role == "expert"), default=0)
    return set(counts.values()) <= {num_experts}
