"""Declares all that one rank will hold. That checks the checkpoint, and reads no weight."""

import functools
import operator
from typing import TYPE_CHECKING, cast

from msgspec.structs import replace

from stoker.contract.errors import StartupError
from stoker.contract.model_files import ModelFiles
from stoker.contract.settings import Dtype, Settings
from stoker.manifest.adapters import AdapterLimits
from stoker.models.config import ModelConfig
from stoker.models.registry import read_config
from stoker.ops.backend import Backend
from stoker.parallel.control import ControlChannel
from stoker.parallel.sharding import Sharding
from stoker.worker.model.checkpoint import Checkpoint, OpenDraft
from stoker.worker.model.precision import check_cache_format, choose_precision
from stoker.worker.model.rank_model import OnLoaded, PageCounts, RankModel, declare_model
from stoker.worker.startup.cache_layout import CacheLayout, PagesPerGroup
from stoker.worker.step.executor import Executor
from stoker.worker.step.feature import Feature
from stoker.worker.step.model_runner import ModelRunner, StepLimits

if TYPE_CHECKING:
    from stoker.parallel.distributed import Ring


class Declaration:
    """A rank's model and features. Sizing, `plan`, `doctor` and the loader all start from this."""

    def __init__(self, settings: Settings, model: RankModel, features: list[Feature]) -> None:
        self.settings = settings
        self.model = model
        self.features = features
        self.why_no_images: str | None = None  # set if an optional tower had to be left out
        self.models = [model, *(each for feature in features for each in feature.models)]
        manifests = [each.manifest for each in self.models] + [each.manifest for each in features]
        self.manifest = functools.reduce(operator.add, manifests)
        self.cache_layout = CacheLayout(settings, self.manifest)
        # This is the longest context that is asked for. Sizing may then choose less.
        self.max_model_len = settings.max_model_len or model.config.default_max_model_len

    @property
    def weight_formats(self) -> str:
        return self.model.store.describe(self.model.manifest)

    @property
    def pages_per_snapshot(self) -> int:
        """Each network keeps its state in its own share of the same pages."""
        return max(model.manifest.snapshot_pages for model in self.models)

    def load(
        self, ops: Backend, *, pages: PagesPerGroup | None, num_slots: int, on_loaded: OnLoaded
    ) -> None:
        """Without `pages`, each cache group gets one, which is enough for a trial."""
        num_pages = self._page_counts(pages)
        state_copies = max((feature.state_copies for feature in self.features), default=1)
        self.model.load(
            ops,
            num_rows=max_step_rows(self.settings, self.model.config),
            num_pages=num_pages,
            num_slots=state_copies * num_slots,
            on_loaded=on_loaded,
        )
        for feature in self.features:
            feature.load(ops, num_pages=num_pages, num_slots=num_slots, on_loaded=on_loaded)

    def allocate_caches(self, ops: Backend, pages: PagesPerGroup) -> None:
        for model in self.models:
            model.allocate_caches(ops, self._page_counts(pages))

    def _page_counts(self, pages: PagesPerGroup | None) -> PageCounts:
        groups = self.manifest.cache_groups
        return dict(zip(groups, pages, strict=True)) if pages else dict.fromkeys(groups, 1)

    def capture(
        self, ops: Backend, control: ControlChannel, ring: "Ring | None" = None
    ) -> Executor:
        """Captures the loaded model's steps, and those of its features."""
        limits = StepLimits(
            max_rows=max_step_rows(self.settings, self.model.config),
            max_sequences=min(self.settings.token_budget, self.settings.max_num_seqs),
            max_model_len=self.max_model_len,
            cache_groups=self.manifest.cache_groups,
        )
        for feature in self.features:
            feature.before_capture(ops)
        executor = Executor(ModelRunner(ops, self.model, limits, ring), control)
        for feature in self.features:
            feature.attach(executor, limits)
        return executor


def max_step_rows(settings: Settings, config: ModelConfig) -> int:
    """Returns the most rows in a step. An encoder's longest input may exceed the token budget."""
    if config.is_encoder:
        return max(settings.token_budget, settings.max_model_len or config.default_max_model_len)
    return settings.token_budget


def read_served_config(settings: Settings, files: ModelFiles) -> ModelConfig:
    """Returns the config that the model's family reads, or else the one that transformers does."""
    if settings.model_impl == "transformers":
        from stoker.worker.transformers import model as transformers_model

        return transformers_model.read_config(files, settings.max_model_len)
    return read_config(files, settings.max_model_len)


def declare(
    settings: Settings, checkpoint: Checkpoint, rank: int, open_draft: OpenDraft | None = None
) -> Declaration:
    why_no_images = None
    try:
        model = declare_rank_model(settings, checkpoint, rank)
        model.check()
    except StartupError as error:
        if not has_optional_tower(settings, checkpoint.config):
            raise
        # Every rank checks the tower, so all decide alike. A fault elsewhere is raised again here.
        why_no_images = str(error)
        settings = replace(settings, language_model_only=True)
        model = declare_rank_model(settings, checkpoint, rank)
        model.check()
    declaration = Declaration(settings, model, declare_features(settings, model, open_draft))
    declaration.why_no_images = why_no_images
    return declaration


def has_optional_tower(settings: Settings, config: ModelConfig) -> bool:
    return bool(config.vision and config.vision.is_optional and not settings.language_model_only)


def declare_rank_model(settings: Settings, checkpoint: Checkpoint, rank: int) -> RankModel:
    """Declares the model alone, and leaves it to the caller to check it against the checkpoint."""
    if settings.model_impl == "transformers":
        from stoker.worker.transformers import model as transformers_model

        return transformers_model.declare_model(settings, checkpoint)
    precision = choose_precision(settings, checkpoint.config, checkpoint.source.tensors)
    model = declare_model(
        checkpoint.config,
        checkpoint.make_store(checkpoint.source, precision.dtype, precision.round_to),
        Sharding(settings, rank),
        fp8_cache=precision.fp8_cache,
        with_tower=not settings.language_model_only,
        adapters=adapter_limits(settings),
    )
    check_cache_format(settings, model.manifest)
    return model


def adapter_limits(settings: Settings) -> AdapterLimits | None:
    if not settings.enable_lora:
        return None
    return AdapterLimits(
        num_slots=settings.max_loras,
        max_rank=settings.lora_rank,
        max_expert_rank=settings.max_expert_lora_rank or 0,
        dtype=None if settings.lora_dtype == "auto" else cast(Dtype, settings.lora_dtype),
        target_modules=tuple(settings.lora_target_modules),
    )


def declare_features(
    settings: Settings, model: RankModel, open_draft: OpenDraft | None
) -> list[Feature]:
    """A feature that is switched off is not even imported."""
    features: list[Feature] = []
    if settings.speculation:
        from stoker.worker.speculation.feature import SpeculationFeature

        features.append(SpeculationFeature(settings, model, open_draft))
    if pooling := model.config.pooling:
        from stoker.worker.pooling.feature import PoolingFeature

        features.append(PoolingFeature(pooling))
    if settings.enable_lora:
        from stoker.worker.lora.feature import LoraFeature

        features.append(LoraFeature(settings, model))
    if settings.enable_return_routed_experts:
        from stoker.worker.routing.feature import RoutingFeature

        features.append(RoutingFeature(settings, model))
    return features
