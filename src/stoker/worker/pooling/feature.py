"""Joins pooling to a rank's start."""

from stoker.contract.pooling import PoolingModel
from stoker.schedule.scheduler import Scheduler
from stoker.worker.pooling.pooler import Pooler
from stoker.worker.pooling.runner import PoolingRunner
from stoker.worker.step.executor import Executor
from stoker.worker.step.feature import Feature
from stoker.worker.step.hooks import StepHook
from stoker.worker.step.model_runner import StepLimits


class PoolingFeature(Feature):
    def __init__(self, pooling: PoolingModel) -> None:
        self._pooling = pooling

    def attach(self, executor: Executor, limits: StepLimits) -> None:
        if executor.runner.model.sharding.rank == 0:
            self._runner = PoolingRunner(executor, limits)

    def step_hook(self, executor: Executor, scheduler: Scheduler) -> StepHook:
        return Pooler(self._pooling, self._runner)
