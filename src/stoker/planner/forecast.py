"""Forecasts what a deployment would hold and read, by `stoker serve`'s own sizing."""

import functools
from typing import NamedTuple

import msgspec

from stoker.contract.errors import StartupError
from stoker.contract.settings import Settings
from stoker.manifest.records import MatrixSpec, ModuleSpec
from stoker.ops.packing import SQUEEZED_BFLOAT16_SHARE
from stoker.planner.memory_model import MemoryModel
from stoker.worker.startup import sizing
from stoker.worker.startup.cache_layout import CacheLayout
from stoker.worker.startup.declaration import Declaration
from stoker.worker.startup.machine import free_memory
from stoker.worker.startup.mapping import Mapped, fit


class RankForecast(msgspec.Struct, kw_only=True):
    """All of these are in bytes."""

    weights: int  # as sizing counts them, and the log says
    resident_weights: int  # as they are likely to be, once loaded
    state: int
    cache: int
    workspace: int
    total: int  # of the four before it
    available: int
    read_per_token: int  # of weights and state, by one decoding step of one request
    cache_per_token: float  # in the layers that keep every token
    cache_per_request: int  # for one request of the full length, windows included
    # These are 0 unless the experts are paged in from the weight cache.
    paged_experts: int = 0
    experts_on_disk: int = 0  # of those, what the memory has no room for
    disk_read_per_token: int = 0  # if every expert is as likely to be chosen as any other


class Forecast(NamedTuple):
    formats: str
    ranks: list[RankForecast]
    sizes: sizing.Sizes  # if the model does not fit, the least that was asked for
    full_length_requests: int  # how many of `sizes.max_model_len` tokens can run at once
    refusal: str  # what `stoker serve` would say; empty if the model fits
    must_map: bool  # whether it fits only by mapping the weight cache


class Forecaster:
    def __init__(self, model: MemoryModel, device_memory: int | None) -> None:
        """Without `device_memory`, the ranks share what is free on this machine."""
        self.model = model
        self.device_memory = device_memory
        self._free_memory = functools.cache(free_memory)

    def forecast(self, settings: Settings) -> Forecast:
        ranks = [self.model.rank(settings, rank) for rank in range(settings.ranks)]
        refusal = ""
        mappings: list[Mapped | None] = [None] * len(ranks)
        try:
            fitted = [self._fit(settings, rank) for rank in ranks]
            sizes = sizing.Sizes.common([own_sizes for own_sizes, _ in fitted])
            mappings = [mapped for _, mapped in fitted]
        except StartupError as error:
            refusal = str(error)
            length = settings.max_model_len or settings.page_tokens
            layout = CacheLayout(settings, ranks[0].manifest)
            asked = layout.divide(settings.kv_cache_memory_bytes or 0, length)
            pages = tuple(map(max, asked, layout.for_one_request(length)))
            sizes = sizing.Sizes(pages, max_model_len=length, num_slots=1)
        figures = [
            self._figures(settings, rank, sizes, mapped)
            for rank, mapped in zip(ranks, mappings, strict=True)
        ]
        num_requests = 0 if refusal else _full_length_requests(settings, ranks[0], sizes)
        return Forecast(
            ranks[0].weight_formats, figures, sizes, num_requests, refusal, any(mappings)
        )

    def choose_sizes(self, settings: Settings, rank: Declaration) -> sizing.Sizes:
        """Raises `StartupError` unless the rank fits without the help of the weight cache."""
        return sizing.choose_sizes(settings, rank, self._memory(settings, rank))

    def _fit(self, settings: Settings, rank: Declaration) -> tuple[sizing.Sizes, Mapped | None]:
        memory = self._memory(settings, rank)
        return fit(settings, rank, memory, self.model.files, settings.data_parallel_size)

    def _memory(self, settings: Settings, rank: Declaration) -> sizing.FreeMemory:
        gpu_needs = None
        if self.device_memory:  # A server would measure this.
            gpu_needs = rank.manifest.weight_bytes + rank.manifest.state_bytes
            gpu_needs += self._workspace_bytes(settings, rank)
        return sizing.FreeMemory(self.available_bytes(settings), gpu_needs)

    def memory_share(self, settings: Settings) -> float:
        """Returns the share of each device's memory that may be used."""
        return settings.gpu_memory_utilization or (sizing.GPU_SHARE if self.device_memory else 1)

    def available_bytes(self, settings: Settings) -> int:
        share = self.memory_share(settings)
        if self.device_memory:
            return int(self.device_memory * share)
        return self._free_memory(ceiling=share) // (settings.ranks * settings.data_parallel_size)

    def _workspace_bytes(self, settings: Settings, rank: Declaration) -> int:
        overhead = sizing.gpu_overhead(settings) if self.device_memory else 0
        return sizing.workspace_bytes(settings, rank) + overhead

    def _figures(
        self, settings: Settings, rank: Declaration, sizes: sizing.Sizes, mapped: Mapped | None
    ) -> RankForecast:
        squeezes_bfloat16 = not self.device_memory and settings.backend in ("auto", "native")
        squeezes_bfloat16 = squeezes_bfloat16 and not rank.model.config.is_encoder

        def saved_bytes(matrix: MatrixSpec) -> float:
            if not squeezes_bfloat16:
                return 0
            return (1 - SQUEEZED_BFLOAT16_SHARE) * matrix.storage.bfloat16_bytes

        manifest = rank.manifest
        has_cache = not rank.model.config.is_encoder
        layout = CacheLayout(settings, manifest)
        weights_read = sum(
            (matrix.nbytes - saved_bytes(matrix)) * matrix.active_share
            for matrix in rank.model.manifest.local(MatrixSpec)
            if matrix.role in ("dense", "expert")
        )
        weights_read += sum(module.nbytes for module in manifest.local(ModuleSpec))
        all_saved = int(sum(map(saved_bytes, manifest.local(MatrixSpec))))
        request_bytes = layout.nbytes(layout.for_one_request(sizes.max_model_len))
        held = {
            "resident_weights": manifest.weight_bytes - all_saved,
            "state": manifest.state_bytes * sizes.num_slots,
            "cache": layout.nbytes(sizes.pages) if has_cache else 0,
            "workspace": self._workspace_bytes(settings, rank),
        }
        paging = {}
        if mapped:  # A rank is charged its share of what all replicas map.
            held["resident_weights"] //= mapped.replicas
        if mapped and mapped.paged_bytes:
            experts = [each for each in manifest.local(MatrixSpec) if each.role == "expert"]
            packed = [(each.nbytes - saved_bytes(each), each.active_share) for each in experts]
            paged = sum(nbytes for nbytes, _ in packed)
            excess = max(0, sum(held.values()) - self.available_bytes(settings))
            held["resident_weights"] -= excess
            share_on_disk = min(1, excess * mapped.replicas / paged)
            read = sum(nbytes * active_share for nbytes, active_share in packed)
            paging = {
                "paged_experts": int(paged),
                "experts_on_disk": int(share_on_disk * paged),
                "disk_read_per_token": int(share_on_disk * read),
            }
        return RankForecast(
            weights=manifest.weight_bytes,
            **held,
            **paging,
            total=sum(held.values()),
            available=self.available_bytes(settings),
            read_per_token=int(weights_read) + 2 * manifest.state_bytes,  # It is written as well.
            cache_per_token=manifest.page_bytes / settings.page_tokens if has_cache else 0,
            cache_per_request=request_bytes if has_cache else 0,
        )


def _full_length_requests(settings: Settings, rank: Declaration, sizes: sizing.Sizes) -> int:
    if rank.model.config.is_encoder:  # Only those in one step run at once.
        return min(sizes.num_slots, max(1, settings.token_budget // sizes.max_model_len))
    _, *window_needs = CacheLayout(settings, rank.manifest).for_one_request(sizes.max_model_len)
    by_windows = [pages // need for pages, need in zip(sizes.pages[1:], window_needs, strict=True)]
    by_tokens = sizes.pages[0] * settings.page_tokens // sizes.max_model_len
    return min(by_tokens, sizes.num_slots, *by_windows)
