"""What a deployment would hold and how fast it could decode, from `stoker serve`'s own sizing."""

import bisect
import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from stoker.contract.errors import StartupError
from stoker.contract.settings import Settings
from stoker.models.config.glm import GlmConfig
from stoker.planner.memory_model import Held, Rank, Survey
from stoker.worker.startup import sizing
from stoker.worker.startup.machine import free_memory

SQUEEZED_SHARE = 0.76  # of bfloat16 weights, once the native kernels hold them in 12 bits
MOST_RANKS = 64  # that are suggested

Changes = dict[str, Any]  # to the settings


class RankForecast(msgspec.Struct, kw_only=True):
    """In bytes."""

    weights: int  # as sizing counts them, and the log says
    resident_weights: int  # as they are likely to be, once loaded
    state: int
    cache: int
    workspace: int
    total: int  # of the four before it
    available: int
    read_per_token: int  # weights and state, by one decoding step of one request
    cache_per_token: float


class Forecast(NamedTuple):
    formats: str
    ranks: list[RankForecast]
    sizes: sizing.Sizes  # if it does not fit, of the least that was asked for
    refusal: str  # what `stoker serve` would say; empty if the model fits


class Forecaster:
    def __init__(self, survey: Survey, device_memory: int | None) -> None:
        """Without `device_memory`, the ranks share what is free on this machine."""
        self._survey, self._config = survey, survey.config
        self._device_memory, self._free = device_memory, functools.cache(free_memory)

    def forecast(self, settings: Settings) -> Forecast:
        ranks = [self._survey.rank(settings, rank) for rank in range(settings.ranks)]
        try:
            chosen = [self._choose(settings, rank) for rank in ranks]
            sizes, refusal = sizing.Sizes(*map(min, zip(*chosen, strict=True))), ""
        except StartupError as error:
            length = settings.max_model_len or settings.page_tokens
            asked = (settings.kv_cache_memory_bytes or 0) // ranks[0].plan.page_bytes
            pages = max(asked, -(-length // settings.page_tokens))
            sizes, refusal = sizing.Sizes(pages, length, 1), str(error)
        figures = [self._figures(settings, rank, sizes) for rank in ranks]
        return Forecast(ranks[0].plan.description, figures, sizes, refusal)

    def remedies(self, settings: Settings) -> list[Changes]:
        """Changes, any one of which makes the model fit."""
        larger = self._layouts(settings) if self._device_memory else ()
        layouts = (each for each in larger if self._fits(settings, each))
        return [*self._on_this_hardware(settings), *itertools.islice(layouts, 1)]

    def share(self, settings: Settings) -> float:
        """Of each device's memory, that may be used."""
        return settings.gpu_memory_utilization or (sizing.GPU_SHARE if self._device_memory else 1)

    def _on_this_hardware(self, settings: Settings) -> list[Changes]:
        """Each single change that is enough, or else the fewest together."""
        levers = list(self._levers(settings))
        piles: list[Changes] = list(itertools.accumulate(levers, operator.or_, initial={}))
        if not self._fits(settings, piles[-1] | {"max_model_len": 1}):
            return []
        singles = [self._shorter(settings, {}), *(e for e in levers if self._fits(settings, e))]
        several = (p if self._fits(settings, p) else self._shorter(settings, p) for p in piles[1:])
        return list(filter(None, singles)) or list(itertools.islice(filter(None, several), 1))

    def _levers(self, settings: Settings) -> Iterator[Changes]:
        """On the same hardware, the least harmful first."""
        is_latent = isinstance(self._config, GlmConfig)
        if settings.kv_cache_memory_bytes:
            yield {"kv_cache_memory_bytes": None}
        if self.share(settings) < 0.98:
            yield {"gpu_memory_utilization": 0.98}
        if is_latent and settings.decode_context_parallel_size < settings.tensor_parallel_size:
            yield {"decode_context_parallel_size": settings.tensor_parallel_size}
        if settings.token_budget > 256:
            yield {"max_num_batched_tokens": 256}
        if settings.dtype == "float32":
            yield {"dtype": "bfloat16"}
        if "fp8" not in settings.kv_cache_dtype:
            yield {"kv_cache_dtype": "fp8_ds_mla" if is_latent else "fp8"}
        if self._config.vision and not settings.language_model_only:
            yield {"language_model_only": True}
        if settings.quantization not in ("int8", "int4"):
            yield {"quantization": "int8"}
        if settings.quantization != "int4":
            yield {"quantization": "int4"}

    def _layouts(self, settings: Settings) -> Iterator[Changes]:
        """With more devices, the fewest first."""
        ranks = range(settings.ranks)
        weights = sum(self._survey.rank(settings, rank).plan.weight_bytes for rank in ranks)
        for factor in (2**power for power in range(1, MOST_RANKS.bit_length())):
            devices = factor * settings.ranks
            if devices > MOST_RANKS or devices * self._available(settings) < weights:
                continue  # without drawing a blueprint, which takes time
            wider = {"tensor_parallel_size": factor * settings.tensor_parallel_size}
            yield wider
            if self._survey.routed_share < 1 and not settings.enable_expert_parallel:
                yield wider | {"enable_expert_parallel": True}
            yield {"pipeline_parallel_size": factor * settings.pipeline_parallel_size}

    def _shorter(self, settings: Settings, changes: Changes) -> Changes | None:
        """The changes, with the longest context that fits after them."""
        step = _changed(settings, changes).page_tokens

        def is_too_long(pages: int) -> bool:
            return not self._fits(settings, changes | {"max_model_len": pages * step})

        lengths = range(1, (settings.max_model_len or 0) // step + 1)
        pages = bisect.bisect(lengths, False, key=is_too_long)
        # Free memory wanders on a CPU, so the very longest might fail a moment later.
        pages = pages if self._device_memory else int(0.95 * pages)
        return changes | {"max_model_len": pages * step} if pages else None

    def _fits(self, settings: Settings, changes: Changes) -> bool:
        try:
            changed = _changed(settings, changes)
            width = changed.tensor_parallel_size
            for rank in range(changed.ranks):
                if rank % width in (0, width - 1):  # no rank holds more than a stage's ends do
                    self._choose(changed, self._survey.rank(changed, rank))
        except StartupError:
            return False
        return True

    def _choose(self, settings: Settings, rank: Rank) -> sizing.Sizes:
        plan, fixed = rank.plan, None
        if self._device_memory:  # a server would measure this
            fixed = plan.weight_bytes + self._workspace(settings, rank) + 4 * plan.state_floats
        return sizing.choose_sizes(settings, self._config, plan, self._available(settings), fixed)

    def _available(self, settings: Settings) -> int:
        share = self.share(settings)
        if self._device_memory:
            return int(self._device_memory * share)
        return self._free(ceiling=share) // (settings.ranks * settings.data_parallel_size)

    def _workspace(self, settings: Settings, rank: Rank) -> int:
        overhead = sizing.gpu_overhead(settings) if self._device_memory else 0
        return sizing.workspace_bytes(settings, self._config, rank.plan) + overhead

    def _figures(self, settings: Settings, rank: Rank, sizes: sizing.Sizes) -> RankForecast:
        def resident(matrix: Held) -> float:
            return matrix.size - squeezes * (1 - SQUEEZED_SHARE) * matrix.bfloat16_bytes

        plan, routed = rank.plan, self._survey.routed_share
        squeezes = not self._device_memory and settings.backend in ("auto", "native")
        state = 4 * plan.state_floats
        read = sum(
            resident(each) * (routed if each.is_routed else 1) for each in rank.step_matrices
        )
        saved = int(sum(each.size - resident(each) for each in rank.matrices))
        held = {
            "resident_weights": plan.weight_bytes - saved,
            "state": state * sizes.slots,
            "cache": plan.page_bytes * sizes.pages,
            "workspace": self._workspace(settings, rank),
        }
        return RankForecast(
            weights=plan.weight_bytes,
            **held,
            total=sum(held.values()),
            available=self._available(settings),
            read_per_token=int(read) + 2 * state,  # the state is written as well
            cache_per_token=plan.page_bytes / settings.page_tokens,
        )


def _changed(settings: Settings, changes: Changes) -> Settings:
    return Settings(**msgspec.structs.asdict(settings) | changes)
