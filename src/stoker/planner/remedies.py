"""Searches for changes to the settings that would make a model fit."""

import bisect
from collections.abc import Iterator
from typing import Any

import msgspec

from stoker.contract.errors import StartupError
from stoker.contract.settings import Settings
from stoker.manifest.records import MatrixSpec
from stoker.planner.forecast import Forecaster

MOST_RANKS = 64  # No larger layout is suggested.

Changes = dict[str, Any]  # by the name of a setting


class Remedies:
    def __init__(self, forecaster: Forecaster, settings: Settings) -> None:
        self._forecaster = forecaster
        self._model = forecaster.model
        self._settings = settings
        self._manifest = self._model.rank(settings, 0).manifest

    def find(self) -> list[Changes]:
        """Returns sets of changes, any one of which makes the model fit."""
        found = self._on_this_hardware()
        if self._forecaster.device_memory:
            layout = next(filter(self._fits, self._larger_layouts()), None)
            if layout:
                found.append(layout)
        return found

    def _on_this_hardware(self) -> list[Changes]:
        """Returns each single change that is enough, or else the fewest that are together."""
        levers = list(self._levers())
        every_lever = {name: value for lever in levers for name, value in lever.items()}
        if not self._fits(every_lever | {"max_model_len": 1}):
            return []
        singles = list(filter(self._fits, levers))
        if shorter := self._with_shorter_context({}):
            singles.insert(0, shorter)
        if singles:
            return singles
        together: Changes = {}
        for lever in levers:
            together = together | lever
            enough = together if self._fits(together) else self._with_shorter_context(together)
            if enough:
                return [enough]
        return []

    def _levers(self) -> Iterator[Changes]:
        """Yields changes that need no other hardware, the least harmful first."""
        settings = self._settings
        is_latent = self._manifest.has_latent_cache
        if settings.kv_cache_memory_bytes:
            yield {"kv_cache_memory_bytes": None}
        if self._forecaster.memory_share(settings) < 0.98:
            yield {"gpu_memory_utilization": 0.98}
        if is_latent and settings.decode_context_parallel_size < settings.tensor_parallel_size:
            yield {"decode_context_parallel_size": settings.tensor_parallel_size}
        if settings.token_budget > 256:
            yield {"max_num_batched_tokens": 256}
        if settings.dtype == "float32":
            yield {"dtype": "bfloat16"}
        if "fp8" not in settings.kv_cache_dtype and not self._model.config.is_encoder:
            yield {"kv_cache_dtype": "fp8_ds_mla" if is_latent else "fp8"}
        if self._manifest.has_vision_tower:
            yield {"language_model_only": True}
        if settings.quantization not in ("int8", "int4"):
            yield {"quantization": "int8"}
        if settings.quantization != "int4":
            yield {"quantization": "int4"}

    def _larger_layouts(self) -> Iterator[Changes]:
        """Yields layouts with more devices, the fewest first."""
        settings = self._settings
        ranks = [self._model.rank(settings, rank) for rank in range(settings.ranks)]
        weight_bytes = sum(rank.manifest.weight_bytes for rank in ranks)
        has_experts = any(each.active_share < 1 for each in self._manifest.everywhere(MatrixSpec))
        for power in range(1, MOST_RANKS.bit_length()):
            factor = 2**power
            num_devices = factor * settings.ranks
            total_bytes = num_devices * self._forecaster.available_bytes(settings)
            if num_devices > MOST_RANKS or total_bytes < weight_bytes:
                continue  # This saves declaring its ranks, which takes time.
            wider = {"tensor_parallel_size": factor * settings.tensor_parallel_size}
            yield wider
            if has_experts and not settings.enable_expert_parallel:
                yield wider | {"enable_expert_parallel": True}
            yield {"pipeline_parallel_size": factor * settings.pipeline_parallel_size}

    def _with_shorter_context(self, changes: Changes) -> Changes | None:
        """Returns the changes together with the longest context that fits after them, if any."""
        page_tokens = self._changed(changes).page_tokens

        def is_too_long(num_pages: int) -> bool:
            return not self._fits(changes | {"max_model_len": num_pages * page_tokens})

        config = self._model.config
        # A decoder's default context shrinks to fit, but an encoder's sizes its workspace.
        default_length = config.default_max_model_len if config.is_encoder else 0
        candidates = range(1, (self._settings.max_model_len or default_length) // page_tokens + 1)
        num_pages = bisect.bisect(candidates, False, key=is_too_long)
        if not self._forecaster.device_memory:
            num_pages = int(0.95 * num_pages)  # A CPU's free memory wanders from moment to moment.
        return changes | {"max_model_len": num_pages * page_tokens} if num_pages else None

    def _fits(self, changes: Changes) -> bool:
        try:
            settings = self._changed(changes)
            stage_size = settings.tensor_parallel_size
            for rank in range(settings.ranks):
                # No rank holds more than the first or the last of its stage.
                if rank % stage_size in (0, stage_size - 1):
                    self._forecaster.choose_sizes(settings, self._model.rank(settings, rank))
        except StartupError:
            return False
        return True

    def _changed(self, changes: Changes) -> Settings:
        return Settings(**msgspec.structs.asdict(self._settings) | changes)
