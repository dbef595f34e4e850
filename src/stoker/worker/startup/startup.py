"""One rank's start, from the model's files to an executor that can run steps."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from stoker.contract.messages import Capacity, Loading
from stoker.contract.model_files import ModelFiles
from stoker.contract.progress import Progress
from stoker.contract.settings import Settings
from stoker.manifest.handles import Handle
from stoker.models.registry import read_config_for_any_length
from stoker.models.resolve import needs_mtp
from stoker.parallel.control import ControlChannel
from stoker.parallel.proof import collectives, hang_advice, prove
from stoker.parallel.wiring import connect
from stoker.schedule.cache.manager import CacheSizes
from stoker.worker.model.checkpoint import Checkpoint, open_checkpoint
from stoker.worker.startup.backends import (
    host_memory,
    open_backend,
    resolve_backend,
    why_no_gpu,
    why_slower_kernels,
)
from stoker.worker.startup.cache_layout import PagesPerGroup
from stoker.worker.startup.declaration import Declaration, declare, read_served_config
from stoker.worker.startup.mapping import fit
from stoker.worker.startup.sizing import Sizes, fewest_pages
from stoker.worker.startup.weight_cache import with_weight_cache
from stoker.worker.step.executor import Executor
from stoker.worker.step.rank_memory import RankMemory
from stoker.worker.step.rank_weights import RankWeights

if TYPE_CHECKING:
    from stoker.checks.startup import KernelCheck
    from stoker.parallel.distributed import Ring
    from stoker.worker.step.profile import Profile

OnNews = Callable[[Capacity | Loading], object]


class Rank(NamedTuple):
    """A rank that has started."""

    declaration: Declaration
    executor: Executor
    cache_sizes: CacheSizes
    profile: "Profile | None"
    weights: RankWeights
    memory: RankMemory


def start_rank(
    settings: Settings,
    files: ModelFiles,
    on_news: OnNews,
    control: ControlChannel,
    progress: Progress,
) -> Rank:
    """All ranks call this together. `on_news` hears the capacity, and then how far loading is."""
    startup = _Startup(settings, files, control, progress)
    ring = startup.connect()
    on_news(startup.capacity())
    startup.load(on_news)
    executor = startup.capture(ring)
    weights = startup.weights(executor)
    memory = RankMemory(startup.declaration.models, weights, executor, control)
    sizes = startup.cache_sizes()
    return Rank(startup.declaration, executor, sizes, startup.profile, weights, memory)


class _Startup:
    def __init__(
        self, settings: Settings, files: ModelFiles, control: ControlChannel, progress: Progress
    ) -> None:
        """Makes every check that needs no weight, and agrees on the sizes with the other ranks."""
        self._files = files
        self._control = control
        self._progress = progress
        self._is_backend_auto = settings.backend == "auto"
        progress.begin("reading the checkpoint's headers")
        files.check_unchanged()
        if files.update:
            settings = replace(settings, dtype=files.update.dtype)
        self._settings = settings = resolve_backend(settings)
        config = read_served_config(settings, files)
        checkpoint = open_checkpoint(config, files, with_mtp=needs_mtp(settings))
        checkpoint = with_weight_cache(checkpoint, files, settings, control.rank_info, progress)
        self.declaration = declare(settings, checkpoint, control.rank_info.rank, self._open_draft)

        self._memory = host_memory(settings, control.rank_info)
        self._ops = open_backend(settings, self.declaration.model, control, progress)
        self._kernel_check: KernelCheck | None = None
        if settings.backend == "triton":
            from stoker.worker.startup.gpu import prepare_kernels

            gpu_memory, self._kernel_check = prepare_kernels(self._ops, self.declaration, progress)
            self._memory = gpu_memory or self._memory

        replicas = max(1, control.rank_info.starting // settings.ranks)
        own_sizes, self._mapped = fit(settings, self.declaration, self._memory, files, replicas)
        for model in self.declaration.models:
            model.store.must_map = self._mapped is not None
            model.store.pages_experts = bool(self._mapped and self._mapped.paged_bytes)
        self._sizes = Sizes.common([Sizes(*each) for each in control.gather(own_sizes)])
        self._set_pages(self._sizes.pages)
        self._pages_per_snapshot: int = max(control.gather(self.declaration.pages_per_snapshot))
        self.declaration.max_model_len = self._sizes.max_model_len

        self.profile: Profile | None = None
        if settings.enable_step_profile:
            from stoker.worker.step import profile

            self.profile = profile.Profile(self._ops)

    def connect(self) -> "Ring | None":
        """Gives the ranks' groups their transport, and proves each collective by value."""
        sharding = self.declaration.model.sharding
        ring = connect(sharding, self._control, self._ops, self._progress)
        for collective in collectives(sharding, ring):
            prove(collective, self._control, self._ops, self._progress)
        return ring

    def capacity(self) -> Capacity:
        model = self.declaration.model
        manifest = self.declaration.manifest
        cache_dtype = self._settings.kv_cache_dtype
        return Capacity(
            dtype=self.declaration.weight_formats,
            float_dtype=model.store.dtype,
            cache_dtype=model.store.dtype if cache_dtype == "auto" else cache_dtype,
            backend=self._ops.description,
            machine_use=self._ops.machine_use,
            vocab_size=model.config.vocab_size,
            max_model_len=self._sizes.max_model_len,
            model_limit=model.config.context_limit,
            default_max_model_len=model.config.default_max_model_len,
            weight_bytes=manifest.weight_bytes,
            cache_bytes=self.declaration.cache_layout.nbytes(self._sizes.pages),
            pages=self._sizes.pages[0],
            slots=self._sizes.num_slots,
            state_bytes=manifest.state_bytes,
            max_image_tokens=self.declaration.settings.token_budget
            if manifest.uncut_tokens
            else None,
            why_no_images=self.declaration.why_no_images,
            output_bytes_per_token=sum(
                feature.output_bytes_per_token for feature in self.declaration.features
            ),
            is_cached=model.store.is_cached(model.manifest),
            paged_bytes=self._mapped.paged_bytes if self._mapped else 0,
            checks_kernels=self._kernel_check is not None,
            why_no_gpu=why_no_gpu() if self._is_backend_auto else None,
            why_slower_kernels=why_slower_kernels(self._settings),
        )

    def load(self, on_news: OnNews) -> None:
        total_bytes = self.declaration.manifest.weight_bytes
        loaded_bytes = 0

        def on_loaded(weight: Handle[Any]) -> None:
            nonlocal loaded_bytes
            loaded_bytes += weight.spec.nbytes
            on_news(Loading(loaded_bytes, total_bytes))
            if self.profile:
                self.profile.add_weight(weight)
            if self._settings.backend == "triton":
                from stoker.worker.startup.gpu import load_compiled_kernels

                load_compiled_kernels(self._ops)
            if self._kernel_check:
                self._kernel_check.keep_up(total_bytes - loaded_bytes)

        self._progress.begin("loading the weights")
        if self._kernel_check:
            self._kernel_check.start(total_bytes)
        if page_cache := self._ops.page_cache:
            for files in filter(None, (self._files, self._files.draft)):
                page_cache.may_drop(files.folder, files.stamps)
        self.declaration.load(
            self._ops,
            pages=None if self._measures_the_gpu else self._sizes.pages,
            num_slots=self._sizes.num_slots,
            on_loaded=on_loaded,
        )
        self._files.check_unchanged()  # A file may have been replaced while the others were read.
        if page_cache:
            page_cache.reserve(self.declaration.cache_layout.nbytes(self._sizes.pages))

    def capture(self, ring: "Ring | None") -> Executor:
        """Captures the model's steps. On a GPU, a trial of them first settles the cache's size."""
        self._progress.begin("running the first steps", hang_advice(self._control, self._ops))
        if self._measures_the_gpu:
            from stoker.worker.startup.gpu import measure_pages

            own_pages = measure_pages(self._ops, self.declaration)
            self._set_pages(fewest_pages(self._control.gather(own_pages)))
            self.declaration.allocate_caches(self._ops, self._sizes.pages)
        if self.profile:
            for model in self.declaration.models:
                self.profile.add_caches(model)
        return self.declaration.capture(self._ops, self._control, ring)

    def weights(self, executor: Executor) -> RankWeights:
        def on_loaded(weight: Handle[Any]) -> None:
            self._progress.pulse()
            if self.profile:
                self.profile.add_weight(weight)

        def on_changed() -> None:
            for feature in self.declaration.features:
                feature.weights_changed()

        return RankWeights(
            self.declaration.models,
            self._files,
            executor,
            self._control,
            on_loaded=on_loaded,
            on_changed=on_changed,
        )

    def cache_sizes(self) -> CacheSizes:
        return CacheSizes(
            pages_per_group=self._sizes.pages,
            num_slots=self._sizes.num_slots,
            pages_per_snapshot=self._pages_per_snapshot,
            windows=tuple(self.declaration.manifest.cache_windows[1:]),
            uncut_tokens=self.declaration.manifest.uncut_tokens,
        )

    @property
    def _measures_the_gpu(self) -> bool:
        if self.declaration.model.config.is_encoder:  # It has no cache to size.
            return False
        return bool(self._memory.gpu_needs) and self._settings.kv_cache_memory_bytes is None

    def _open_draft(self) -> Checkpoint:
        draft = self._files.draft
        assert draft is not None
        checkpoint = open_checkpoint(read_config_for_any_length(draft), draft)
        rank_info = self._control.rank_info
        return with_weight_cache(checkpoint, draft, self._settings, rank_info, self._progress)

    def _set_pages(self, pages: PagesPerGroup) -> None:
        """A restart takes no more than the first start did."""
        if most_pages := self._control.rank_info.most_pages:
            pages = self.declaration.cache_layout.capped(pages, most_pages)
        self._sizes = self._sizes._replace(pages=pages)
