"""The worker without its socket: it starts, warms up, and then runs step after step."""

import time
from collections import deque
from collections.abc import Callable
from itertools import chain
from pathlib import Path

from msgspec.structs import replace

from stoker.contract.channel import StepShape
from stoker.contract.messages import (
    Abort,
    Call,
    Capacity,
    Loading,
    RankInfo,
    Reply,
    Report,
    Request,
    StepOutput,
    Submit,
)
from stoker.contract.model_files import ModelFiles
from stoker.contract.params import SamplingParams
from stoker.contract.progress import Progress
from stoker.contract.settings import Settings
from stoker.models.resolve import resolve
from stoker.parallel.control import ControlChannel
from stoker.schedule.scheduler import Chunk, StepPlan
from stoker.schedule.sequence import Sequence
from stoker.worker.startup.startup import Startup
from stoker.worker.step.model_runner import Save
from stoker.worker.step.profile import Profile


class Worker:
    """Each rank has a worker. Rank 0's schedules and samples, and the others follow its orders."""

    def __init__(
        self,
        settings: Settings,
        files: ModelFiles | Path,
        tell: Callable[[Capacity | Loading], object],
        control: ControlChannel | None = None,
        progress: Progress | None = None,
    ) -> None:
        """A worker that has no front may be given a folder, which it then resolves itself."""
        if isinstance(files, Path):
            files = resolve(replace(settings, model=str(files)), needs_tokenizer=False)
        control = control or ControlChannel(RankInfo(), 1)
        startup = Startup(settings, files, control, progress or Progress())
        self.ops = startup.ops
        self.profile = Profile(self.ops) if settings.enable_step_profile else None
        startup.connect()
        tell(startup.planned())
        startup.load(tell)
        self.stage = startup.capture()
        if control.rank_info.rank == 0:
            counts = startup.sizes.pages, startup.sizes.slots, startup.snapshot_pages
            tower = startup.declaration.tower
            self.runner, self.scheduler = startup.assembly.lead(self.stage, tower, *counts)
            self._settings = startup.settings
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

    def shape(self, plan: StepPlan | None = None) -> StepShape:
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

    def answer(self, call: Call) -> Reply:
        """Runs a `ResetPrefixCache`, which is the only call so far."""
        return Reply(call.call_id, result=self.scheduler.pool.reset_prefix_cache())

    def run(self, plan: StepPlan) -> Report:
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

    def _finish(self) -> list[StepOutput]:
        outputs, self._drawing = self.runner.finish(), False
        self._in_flight.popleft()
        for output in outputs:
            if output.finish_reason:
                self.scheduler.remove(output.id, failed=output.finish_reason == "error")
        return outputs

    def _warm_up(self) -> None:
        """One token through every kernel, in a page that the pool still counts as empty."""
        sequence = Sequence(Request(0, [0], 1, SamplingParams(logprobs=1), 0, []))
        sequence.pages.append(0)
        self.runner.run([Chunk(sequence, 0, 1)])
