"""The worker without its socket: check, load, warm up, then step."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path

from msgspec.structs import replace

from stoker.contract.channel import Shape
from stoker.contract.messages import Abort, Loading, Output, Planned, Report, Request, Seat, Submit
from stoker.contract.model_files import ModelFiles
from stoker.contract.params import SamplingParams
from stoker.contract.progress import Progress
from stoker.contract.settings import Settings
from stoker.models.assemble import stored_tensors
from stoker.models.config import read_config
from stoker.models.resolve import resolve
from stoker.parallel.crew import Crew
from stoker.parallel.proof import collectives, hang_advice, prove
from stoker.parallel.wiring import connect
from stoker.schedule.scheduler import Chunk, Plan
from stoker.schedule.sequence import Sequence
from stoker.worker.backends import host_room, open_backend, resolve_backend, why_no_gpu
from stoker.worker.declaration import declare
from stoker.worker.drafts.assembly import read_draft
from stoker.worker.profile import Profile
from stoker.worker.sizing import choose_sizes
from stoker.worker.stage import Save


class Worker:
    """Every rank is one. The others then only follow their stage, and leave the rest to rank 0."""

    def __init__(
        self,
        settings: Settings,
        files: ModelFiles | Path,
        tell: Callable[[Planned | Loading], object],
        crew: Crew | None = None,
        progress: Progress | None = None,
    ) -> None:
        """A worker that has no front may be given a folder, which it then resolves itself."""
        crew, progress = crew or Crew(Seat(), 1), progress or Progress()
        seat = crew.seat
        progress.begin("reading the checkpoint's headers")
        if isinstance(files, Path):
            files = resolve(replace(settings, model=str(files)), needs_tokenizer=False)
        files.check_unchanged()
        is_auto = settings.backend == "auto"
        settings = resolve_backend(settings)
        config = read_config(files, settings.max_model_len)
        stored = stored_tensors(config, files)
        declaration = declare(settings, config, stored, seat.rank, partial(read_draft, files))
        assembly, plan = declaration.assembly, declaration.assembly.plan
        room, kernel_check = host_room(settings, seat), None
        ops = open_backend(settings, plan.dtype, crew, progress)
        if settings.backend == "triton":
            from stoker.worker import gpu

            card_room, kernel_check = gpu.prepare_kernels(settings, ops, declaration, progress)
            room = card_room or room
        needs = assembly.needs
        self.ops, sizes = ops, choose_sizes(settings, config, needs, *room)
        pages, max_model_len, slots = map(min, zip(*crew.gather(sizes), strict=True))
        pages = min(pages, seat.most_pages or pages)
        snapshot_pages = max(crew.gather(assembly.snapshot_pages))
        self.profile = Profile(ops) if settings.enable_step_profile else None
        ring = connect(plan.split, crew, ops, progress)
        for collective in collectives(plan.split, ring):
            prove(collective, crew, ops, progress)
        cache_dtype = settings.kv_cache_dtype
        tell(
            Planned(
                dtype=plan.description,
                cache_dtype=plan.dtype if cache_dtype == "auto" else cache_dtype,
                backend=ops.description,
                vocab_size=config.vocab_size,
                max_model_len=max_model_len,
                model_limit=config.context_limit,
                weight_bytes=needs.weight_bytes,
                cache_bytes=pages * needs.page_bytes,
                pages=pages,
                slots=slots,
                state_bytes=4 * needs.state_floats,
                checks_kernels=kernel_check is not None,
                why_no_gpu=why_no_gpu() if is_auto else None,
            )
        )
        measuring = room.rehearsed and settings.kv_cache_memory_bytes is None

        def loaded(done: int) -> None:
            tell(Loading(done, needs.weight_bytes))
            if settings.backend == "triton":
                gpu.load_compiled_kernels(ops)
            if kernel_check:
                kernel_check.keep_up(needs.weight_bytes - done)

        progress.begin("loading the weights")
        if kernel_check:
            kernel_check.start(needs.weight_bytes)
        assembly.load(ops, 1 if measuring else pages, slots, loaded)
        files.check_unchanged()  # a file may have been replaced while the others were read
        progress.begin("running the first steps", hang_advice(crew, ops))
        if measuring:
            sized = declaration._replace(context=max_model_len)
            pages = min(crew.gather(gpu.measure_pages(settings, ops, sized)))
            pages = min(pages, seat.most_pages or pages)
            for each in assembly.plans:
                each.make_cache(ops, pages)
        self.stage = assembly.stage(ops, max_model_len, crew, ring)
        if seat.rank == 0:
            counts = pages, slots, snapshot_pages
            self.runner, self.scheduler = assembly.lead(self.stage, declaration.tower, *counts)
            self._settings = settings
            self._in_flight: deque[list[Chunk]] = deque()  # launched and not finished, oldest first
            self._drawing = False  # the oldest
            self._warm_up()

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and not self._in_flight

    @property
    def cache_usage(self) -> float:
        """The share of the cache's pages that requests hold, from 0 to 1."""
        return 1 - self.scheduler.pool.available / self.scheduler.pool.size

    def shape(self, plan: Plan | None = None) -> Shape:
        """Of all that is in flight, and of what is about to be."""
        chunks = chain(*self._in_flight, plan.chunks if plan else ())
        return [(each.request.id, start, end - start) for each, start, end in chunks]

    def handle(self, message: Submit | Abort) -> None:
        if isinstance(message, Submit):
            for request in message.requests():
                self.scheduler.add(Sequence(request, self._settings.page_tokens))
        else:
            for request_id in message.ids:
                self.scheduler.remove(request_id)

    def run(self, plan: Plan) -> Report:
        """On a GPU or under a pipeline, the outputs are those of an earlier step, if of any."""
        began, outputs = time.perf_counter(), []
        if self.profile:
            self.profile.begin_step()
        if plan.chunks:
            self.runner.launch(plan)
            self._in_flight.append(plan.chunks)
        if self._drawing:
            outputs += self._finish()
            if saves := self.scheduler.catch_up(plan):
                self.stage.order(Save(saves))
        if len(self._in_flight) >= (self.scheduler.steps_in_flight if plan.chunks else 1):
            self.runner.draw(self._in_flight[0])
            self._drawing = True
            if not self._overlaps:
                outputs += self._finish()
        if self.profile:
            self.profile.end_step(plan.tokens, idle=self.idle)
        return Report(
            outputs=outputs,
            admitted=plan.admitted,
            tokens=plan.tokens,
            seconds=time.perf_counter() - began,
            preemptions=plan.preemptions,
            running=len(self.scheduler.running),
            cache_usage=self.cache_usage,
        )

    @property
    def _overlaps(self) -> bool:
        """Whether the next step is planned and launched before this one's tokens are read."""
        able = self.ops.asynchronous and self.runner.overlaps
        return able and self._settings.async_scheduling and not self.scheduler.has_suspects

    def _finish(self) -> list[Output]:
        outputs, self._drawing = self.runner.finish(), False
        self._in_flight.popleft()
        for output in outputs:
            if output.finish_reason:
                self.scheduler.remove(output.id, spoiled=output.finish_reason == "error")
        return outputs

    def _warm_up(self) -> None:
        """One token through every kernel, in a page that the pool still counts as empty."""
        sequence = Sequence(Request(0, [0], 1, SamplingParams(logprobs=1), 0, []))
        sequence.pages.append(0)
        self.runner.run([Chunk(sequence, 0, 1)])
