"""Rank 0's loop: it takes the front's messages, schedules a step, runs it and reports."""

import time
from array import array
from itertools import chain
from pathlib import Path
from typing import NoReturn, Self

from msgspec.structs import replace

from stoker.contract.channel import StepNote, StepShape
from stoker.contract.errors import StartupError
from stoker.contract.messages import (
    Abort,
    AdapterPart,
    AddAdapter,
    Barrier,
    Call,
    CallResult,
    DescribeWeights,
    MaxSim,
    RankInfo,
    Report,
    Request,
    ResetEncoderCache,
    ResetPrefixCache,
    Scheduled,
    SetMemory,
    StepOutput,
    Submit,
    UseWeights,
)
from stoker.contract.model_files import ModelFiles
from stoker.contract.params import SamplingParams
from stoker.contract.progress import Progress
from stoker.contract.settings import Settings
from stoker.models.resolve import resolve
from stoker.parallel.control import ControlChannel
from stoker.schedule.cache.manager import CacheManager
from stoker.schedule.plan import Chunk, StepPlan
from stoker.schedule.scheduler import Scheduler
from stoker.schedule.sequence import Sequence
from stoker.schedule.whole_inputs import WholeInputScheduler
from stoker.worker.faults import fail_only
from stoker.worker.front_link import FrontLink
from stoker.worker.intake import Intake
from stoker.worker.sampling.max_sim import max_sim
from stoker.worker.startup.startup import OnNews, Rank, start_rank
from stoker.worker.steady import SteadyDecoding
from stoker.worker.step.commands import CopyOut
from stoker.worker.step.driver import StepDriver
from stoker.worker.step.images import ImageEncoder, tile_limits


def serve(worker: "Worker", front: FrontLink, note: StepNote) -> NoReturn:
    """Runs steps for ever, and sends the front their reports.

    `note` is memory that the front shares. After a crash it shows which requests were running.
    """
    intake = Intake()
    num_reported_running = 0
    while True:
        is_idle = worker.is_idle
        received = front.inbox.receive(wait=is_idle and not intake.is_busy)
        messages = intake.pass_on(received, idle=is_idle)
        if is_idle and not messages:
            front.pulse()  # A grammar is compiling.
            continue
        for message in messages:
            if isinstance(message, Call):
                front.send(worker.handle_call(message))
            else:
                worker.handle(message)

        plan = worker.schedule()
        note.write(worker.shape_in_flight(plan))
        num_running = len(worker.scheduler.running)
        if plan.chunks and (plan.admitted or num_running != num_reported_running):
            front.send(Scheduled(num_running, worker.scheduler.cache.usage))
        report = worker.run(plan)
        num_reported_running = report.running
        note.write(worker.shape_in_flight())
        front.send(report)
        if worker.steady and not intake.is_busy:
            for report in worker.steady.run(front.fileno(), note.write):
                num_reported_running = report.running
                front.send(report)


class Worker:
    """This is what only rank 0 has: the scheduler, and the driver that runs its plans."""

    def __init__(self, rank: Rank) -> None:
        self.settings = settings = rank.declaration.settings
        self.declaration = rank.declaration
        self.executor = rank.executor
        self.ops = rank.executor.runner.ops
        self.profile = rank.profile
        self.weights = rank.weights
        self.memory = rank.memory
        cache = CacheManager(rank.cache_sizes, settings)
        model = rank.declaration.model
        scheduler_class = WholeInputScheduler if model.config.is_encoder else Scheduler
        self.scheduler = scheduler_class(settings, cache, tile_limits(model.config))
        self.images = ImageEncoder(self.ops, model, settings.token_budget) if model.tower else None
        hooks = [
            each.step_hook(self.executor, self.scheduler) for each in rank.declaration.features
        ]
        self.driver = StepDriver(self.executor, hooks, self.images, settings.logprobs_mode)
        self.steady = None
        if self.driver.are_steps_plain:
            self.steady = SteadyDecoding(self.scheduler, self.executor, self.profile)
        self._warm_up()

    @classmethod
    def alone(
        cls, settings: Settings, model: ModelFiles | Path, on_news: OnNews = lambda news: None
    ) -> Self:
        """Starts a single rank in this process and with no front, as benchmarks and tests do."""
        if isinstance(model, Path):
            model = resolve(replace(settings, model=str(model)), needs_tokenizer=False)
        return cls(start_rank(settings, model, on_news, ControlChannel(RankInfo(), 1), Progress()))

    @property
    def is_idle(self) -> bool:
        return self.scheduler.is_idle and not self.driver.in_flight

    def handle(self, message: Submit | Abort | AdapterPart | AddAdapter) -> None:
        if isinstance(message, Submit):
            for request in message.requests():
                self.scheduler.add(Sequence(request, self.settings.page_tokens))
        elif isinstance(message, Abort):
            for request_id in message.ids:
                self.scheduler.finish(request_id)
        else:
            self.executor.execute(message)  # Every rank holds every adapter.

    def handle_call(self, call: Call) -> CallResult:
        if isinstance(call, ResetPrefixCache):
            return CallResult(call.call_id, result=self.scheduler.cache.reset())
        if isinstance(call, ResetEncoderCache):
            self.forget_images()
            return CallResult(call.call_id)
        if isinstance(call, Barrier):
            return CallResult(call.call_id)
        if isinstance(call, SetMemory):
            self.drain()
            self.forget_images()
            fault = self.memory.set(call.weights, has_cache=call.has_cache)
            return CallResult(call.call_id, error=fault)
        for hook in self.driver.hooks:
            if result := hook.answer(call):
                return result
        if isinstance(call, MaxSim):
            return CallResult(call.call_id, result=[max_sim(*pair) for pair in call.pairs])
        if isinstance(call, DescribeWeights):
            from stoker.worker.catalog import encoded_catalog

            catalog = encoded_catalog(self.declaration, self.weights.files, self.ops)
            return CallResult(call.call_id, result=catalog)
        if isinstance(call, UseWeights):
            return CallResult(call.call_id, error=self._use_weights(call))
        return CallResult(call.call_id, error=f"the worker has no answer to {type(call).__name__}")

    def forget_images(self) -> None:
        if self.images:
            for digest in self.scheduler.tiles.forget():
                self.images.drop(digest)

    def drain(self) -> None:
        """Finishes the steps in flight. All their requests must have been aborted."""
        while self.driver.in_flight:
            self.run(StepPlan())

    def schedule(self) -> StepPlan:
        plan = self.scheduler.schedule()
        for hook in self.driver.hooks:
            hook.extend_plan(plan)
        return plan

    def run(self, plan: StepPlan) -> Report:
        """Launches the plan's step, and finishes the oldest step that is due.

        On a CPU, that is the same step. A GPU's step is finished by the next call, so that the GPU
        works while the host schedules. A pipeline launches a step for each stage before it samples.
        """
        driver = self.driver
        began = time.perf_counter()
        outputs = []
        if self.profile:
            self.profile.begin_step()
        if plan.chunks:
            driver.launch(plan)
        if driver.is_sampling:  # This happens only when steps overlap.
            outputs += self._finish_oldest_step()
            if copies := self.scheduler.cache_sampled_tokens(plan):
                self.executor.execute(CopyOut(copies))
        is_full = len(driver.in_flight) >= self.scheduler.max_steps_in_flight
        if driver.in_flight and (is_full or not plan.chunks):
            driver.sample()
            if not self._overlaps_steps:
                outputs += self._finish_oldest_step()
        if self.images:
            outputs += self._run_tower(self.images, plan)
        if self.profile:
            self.profile.end_step(plan.num_tokens, idle=self.is_idle)
        return Report(
            outputs=outputs,
            admitted=plan.admitted,
            tokens=plan.num_tokens,
            seconds=time.perf_counter() - began,
            preemptions=plan.num_preemptions,
            running=len(self.scheduler.running),
            cache_usage=self.scheduler.cache.usage,
        )

    def shape_in_flight(self, next_plan: StepPlan | None = None) -> StepShape:
        """Returns the request, first position and length of each chunk in flight or about to be.

        A slice of the tower counts as a chunk of its tile's positions, in one request that has it.
        """
        plans = [launched.plan for launched in self.driver.in_flight]
        if next_plan:
            plans.append(next_plan)
        chunks = chain.from_iterable(plan.chunks for plan in plans)
        shape = [(sequence.id, start, end - start) for sequence, start, end in chunks]
        if next_plan and next_plan.tile_slice:
            tile, sequences = next_plan.tile_slice
            shape.append((sequences[0].id, tile.start, tile.tokens))
        return shape

    @property
    def _overlaps_steps(self) -> bool:
        """Whether the next step is scheduled and launched before this one's tokens are read."""
        return (
            self.ops.asynchronous
            and self.settings.async_scheduling
            and self.driver.allows_overlap
            and not self.scheduler.is_isolating
        )

    def _use_weights(self, call: UseWeights) -> str | None:
        """Returns why it refuses, if it does."""
        if call.files.update_number == self.weights.files.update_number:
            return None
        self.drain()
        try:
            self.weights.check(call.files)
        except StartupError as error:
            if call.may_refuse:
                return str(error)
            raise
        if not self.scheduler.cache.reset():
            raise AssertionError("a request is running during a weight update")
        self.forget_images()
        self.memory.drop_offloaded_weights()
        self.weights.replace(call.files)
        return None

    def _finish_oldest_step(self) -> list[StepOutput]:
        outputs = self.driver.finish()
        for output in outputs:
            if output.finish_reason:
                self.scheduler.finish(output.id, failed=output.finish_reason == "error")
        return outputs

    def _run_tower(self, images: ImageEncoder, plan: StepPlan) -> list[StepOutput]:
        """Runs the plan's slice, if any. A failure ends the requests that wait for its tile."""
        for digest in plan.dropped_tiles:
            images.drop(digest)
        if plan.tile_slice is None:
            return []
        tile, sequences = plan.tile_slice
        with fail_only(*sequences, on_device=True):
            if images.run_slice(tile):
                self.scheduler.tiles.finish(tile)
            return []
        failed = dict.fromkeys(each for each in sequences if not each.is_finished)
        for sequence in failed:
            self.scheduler.finish(sequence.id, failed=True)
        return [StepOutput(each.id, finish_reason="error", fault=each.fault) for each in failed]

    def _warm_up(self) -> None:
        """Runs one token through every kernel, in a page that the pools still count as empty."""
        params = SamplingParams(logprobs=1)
        request = Request(id=0, tokens=[0], prompt_length=1, params=params, seed=0, stop_tokens=[])
        sequence = Sequence(request)
        sequence.page_tables = [array("i", [0]) for _ in self.scheduler.cache.pools]
        self.driver.run([Chunk(sequence, 0, 1)])
