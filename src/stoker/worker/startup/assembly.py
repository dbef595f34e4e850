"""From a declared model to the parts that run it. Speculation has its own kind of each."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from stoker.contract.settings import Settings
from stoker.models.base import Model
from stoker.models.vision import Tower
from stoker.ops.backend import Backend
from stoker.parallel.control import ControlChannel
from stoker.schedule.scheduler import Scheduler
from stoker.weights.blueprint import Blueprint
from stoker.worker.step.driver import Runner
from stoker.worker.step.model_runner import Stage

if TYPE_CHECKING:
    from stoker.parallel.distributed import Ring


class Assembly:
    def __init__(self, settings: Settings, plan: Blueprint, model: Model) -> None:
        self.needs = plan  # what memory is sized from
        self.plans = [plan]  # that it is the total of
        self.snapshot_pages = plan.snapshot_pages
        self._settings, self.plan, self.model = settings, plan, model

    def load(self, ops: Backend, pages: int, slots: int, progress: Callable[[int], object]) -> None:
        self.plan.build(ops, self._settings.token_budget, pages, slots, progress)

    def stage(
        self, ops: Backend, max_model_len: int, control: ControlChannel, ring: "Ring | None"
    ) -> Stage:
        return Stage(ops, self.model, self.plan, self._settings, max_model_len, control, ring)

    def lead(self, stage: Stage, tower: Tower | None, *sizes: int) -> tuple[Runner, Scheduler]:
        """What only rank 0 has. `sizes` are the scheduler's."""
        return Runner(stage, tower), Scheduler(self._settings, *sizes)
