"""One rank's start: it declares the model, sizes memory, connects to the others and loads."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from stoker.contract.messages import Capacity, Loading
from stoker.contract.model_files import ModelFiles
from stoker.contract.progress import Progress
from stoker.contract.settings import Settings
from stoker.models.assemble import stored_tensors
from stoker.models.config import read_config
from stoker.parallel.control import ControlChannel
from stoker.parallel.proof import collectives, hang_advice, prove
from stoker.parallel.wiring import connect
from stoker.worker.speculation.assembly import read_draft
from stoker.worker.startup.backends import host_room, open_backend, resolve_backend, why_no_gpu
from stoker.worker.startup.declaration import declare
from stoker.worker.startup.sizing import Sizes, choose_sizes
from stoker.worker.step.model_runner import Stage

if TYPE_CHECKING:
    from stoker.checks.startup import KernelCheck


class Startup:
    """All ranks call `connect`, `load` and `capture` together, and in that order."""

    def __init__(
        self, settings: Settings, files: ModelFiles, control: ControlChannel, progress: Progress
    ) -> None:
        """Makes every check that needs no weight, and agrees on the sizes with the other ranks."""
        self._files, self._control, self._progress = files, control, progress
        self._is_backend_auto = settings.backend == "auto"
        progress.begin("reading the checkpoint's headers")
        files.check_unchanged()
        self.settings = settings = resolve_backend(settings)
        self._config = config = read_config(files, settings.max_model_len)
        stored, rank = stored_tensors(config, files), control.rank_info.rank
        self.declaration = declare(settings, config, stored, rank, partial(read_draft, files))
        self.assembly = self.declaration.assembly

        self._room = host_room(settings, control.rank_info)
        self.ops = open_backend(settings, self.assembly.plan.dtype, control, progress)
        self._kernel_check: KernelCheck | None = None
        if settings.backend == "triton":
            from stoker.worker.startup.gpu import prepare_kernels

            room, self._kernel_check = prepare_kernels(
                settings, self.ops, self.declaration, progress
            )
            self._room = room or self._room

        own_sizes = choose_sizes(settings, config, self.assembly.needs, *self._room)
        self.sizes = Sizes(*map(min, zip(*control.gather(own_sizes), strict=True)))
        self._set_pages(self.sizes.pages)
        self.snapshot_pages: int = max(control.gather(self.assembly.snapshot_pages))

    def connect(self) -> None:
        split = self.assembly.plan.split
        self._ring = connect(split, self._control, self.ops, self._progress)
        for collective in collectives(split, self._ring):
            prove(collective, self._control, self.ops, self._progress)

    def planned(self) -> Capacity:
        plan, needs = self.assembly.plan, self.assembly.needs
        cache_dtype = self.settings.kv_cache_dtype
        return Capacity(
            dtype=plan.description,
            cache_dtype=plan.dtype if cache_dtype == "auto" else cache_dtype,
            backend=self.ops.description,
            vocab_size=self._config.vocab_size,
            max_model_len=self.sizes.max_model_len,
            model_limit=self._config.context_limit,
            weight_bytes=needs.weight_bytes,
            cache_bytes=self.sizes.pages * needs.page_bytes,
            pages=self.sizes.pages,
            slots=self.sizes.slots,
            state_bytes=4 * needs.state_floats,
            checks_kernels=self._kernel_check is not None,
            why_no_gpu=why_no_gpu() if self._is_backend_auto else None,
        )

    def load(self, tell: Callable[[Loading], object]) -> None:
        total, kernel_check = self.assembly.needs.weight_bytes, self._kernel_check

        def loaded(done: int) -> None:
            tell(Loading(done, total))
            if self.settings.backend == "triton":
                from stoker.worker.startup.gpu import load_compiled_kernels

                load_compiled_kernels(self.ops)
            if kernel_check:
                kernel_check.keep_up(total - done)

        self._progress.begin("loading the weights")
        if kernel_check:
            kernel_check.start(total)
        pages = 1 if self._measures_the_card else self.sizes.pages
        self.assembly.load(self.ops, pages, self.sizes.slots, loaded)
        self._files.check_unchanged()  # a file may have been replaced while the others were read

    def capture(self) -> Stage:
        """Records the model's steps. On a GPU, a trial of them first settles the cache's size."""
        self._progress.begin("running the first steps", hang_advice(self._control, self.ops))
        max_model_len = self.sizes.max_model_len
        if self._measures_the_card:
            from stoker.worker.startup.gpu import measure_pages

            sized = self.declaration._replace(context=max_model_len)
            self._set_pages(
                min(self._control.gather(measure_pages(self.settings, self.ops, sized)))
            )
            for plan in self.assembly.plans:
                plan.make_cache(self.ops, self.sizes.pages)
        return self.assembly.stage(self.ops, max_model_len, self._control, self._ring)

    @property
    def _measures_the_card(self) -> bool:
        return bool(self._room.rehearsed) and self.settings.kv_cache_memory_bytes is None

    def _set_pages(self, pages: int) -> None:
        """A restart takes no more than the first start did."""
        self.sizes = self.sizes._replace(
            pages=min(pages, self._control.rank_info.most_pages or pages)
        )
