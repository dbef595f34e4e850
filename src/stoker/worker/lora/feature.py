"""Attaches LoRA to a rank, and has rank 0 give each step's adapters their slots."""

from collections import OrderedDict

from stoker.contract.errors import StartupError
from stoker.contract.messages import (
    AdapterPart,
    AddAdapter,
    Call,
    CallResult,
    CheckAdapter,
    StepOutput,
)
from stoker.contract.settings import Settings
from stoker.manifest.adapters import ADAPTER_SLOTS, NO_ADAPTER
from stoker.schedule.plan import StepPlan
from stoker.schedule.scheduler import Scheduler
from stoker.worker.lora.store import AdapterStore, FillSlot
from stoker.worker.model.rank_model import RankModel
from stoker.worker.step.commands import RunStep
from stoker.worker.step.executor import Executor
from stoker.worker.step.feature import Feature
from stoker.worker.step.hooks import StepHook
from stoker.worker.step.model_runner import StepLimits


class LoraFeature(Feature):
    """The slots' memory is in the model's own manifest, since its layers declare it."""

    def __init__(self, settings: Settings, model: RankModel) -> None:
        if not model.manifest.adapter_targets:
            raise StartupError(
                "--lora-target-modules names no module of this model. It takes the last part of a "
                "module's name, such as q_proj"
            )
        self._settings = settings
        self._model = model
        # The slot of each adapter that has one, by digest, with the least recently used first.
        self._slots: OrderedDict[bytes, int] = OrderedDict()

    def attach(self, executor: Executor, limits: StepLimits) -> None:
        self._store = store = AdapterStore(executor.runner.ops, self._model, self._settings)
        executor.register(AdapterPart, store.receive_part)
        executor.register(AddAdapter, store.add)
        executor.register(FillSlot, store.fill)

    def weights_changed(self) -> None:
        """A slot that holds DoRA depends on the norms of the base's weights."""
        self._slots.clear()
        self._store.weights_changed()

    def step_hook(self, executor: Executor, scheduler: Scheduler) -> StepHook:
        return _SlotKeeper(executor, scheduler, self._store, self._slots, self._settings.max_loras)


class _SlotKeeper(StepHook):
    def __init__(
        self,
        executor: Executor,
        scheduler: Scheduler,
        store: AdapterStore,
        slots: OrderedDict[bytes, int],
        num_slots: int,
    ) -> None:
        self._executor = executor
        self._steps_in_flight = scheduler.adapters.steps_in_flight
        self._store = store
        self._slots = slots
        self._num_slots = num_slots

    def answer(self, call: Call) -> CallResult | None:
        if not isinstance(call, CheckAdapter):
            return None
        try:
            return CallResult(call.call_id, result=("", self._store.check(call)))
        except StartupError as error:
            return CallResult(call.call_id, result=(str(error), []))

    def before_launch(self, plan: StepPlan, step: RunStep) -> None:
        adapters = _adapters_of(plan)
        if not adapters:
            return
        self._steps_in_flight.update(adapters)
        for digest in adapters:
            if digest in self._slots:
                self._slots.move_to_end(digest)
            else:
                self._fill_a_slot(digest, plan)
        row_slots = step.row_inputs[ADAPTER_SLOTS] = []
        for sequence, start, end in plan.chunks:
            row_slots += [self._slots.get(sequence.request.adapter, NO_ADAPTER)] * (end - start)

    def after_finish(self, plan: StepPlan, step: RunStep, outputs: list[StepOutput]) -> None:
        for digest in _adapters_of(plan):
            self._steps_in_flight[digest] -= 1
            if not self._steps_in_flight[digest]:
                del self._steps_in_flight[digest]

    def _fill_a_slot(self, digest: bytes, plan: StepPlan) -> None:
        """If that cannot be done, the adapter's requests fail with this step, and give nothing."""
        try:
            self._store.check_can_fill(digest)
        except StartupError as error:
            for sequence, _, _ in plan.chunks:
                if sequence.request.adapter == digest:
                    sequence.fault = str(error)
            return
        self._slots[digest] = slot = self._free_slot()
        self._executor.execute(FillSlot(slot, digest))

    def _free_slot(self) -> int:
        """Slots count from 1. The scheduler leaves one that no step in flight uses."""
        if len(self._slots) < self._num_slots:
            return len(self._slots) + 1
        idle = next(digest for digest in self._slots if digest not in self._steps_in_flight)
        return self._slots.pop(idle)


def _adapters_of(plan: StepPlan) -> list[bytes]:
    digests = dict.fromkeys(chunk.sequence.request.adapter for chunk in plan.chunks)
    return [digest for digest in digests if digest]
