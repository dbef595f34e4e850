"""Runs a draft network's steps on the ranks of the first stage, which hold embedding and head."""

from collections.abc import Callable

from msgspec import field

from stoker.contract.messages import Message
from stoker.models.mtp import MtpNetwork
from stoker.ops.backend import Backend
from stoker.ops.interface import Array
from stoker.worker.model.rank_model import RankModel
from stoker.worker.step.commands import RunStep
from stoker.worker.step.executor import Executor
from stoker.worker.step.model_runner import ModelRunner, StepLimits


class RunDraftStep(Message):
    step: RunStep
    # An MTP layer takes each row's previous hidden state from these rows of an earlier step.
    hidden_rows: list[int]
    takes_own_rows: bool = False  # that step is the layer's own last one, and not the target's
    # Before the step, each first slot's state is copied to the second.
    state_copies: list[tuple[int, int]] = field(default_factory=list)


class ComputeDraftLogits(Message):
    rows: list[int]


class DraftRunner:
    def __init__(self, ops: Backend, model: RankModel, limits: StepLimits) -> None:
        self.runner = ModelRunner(ops, model, limits)
        self._ops = ops
        self._mtp = model.network if isinstance(model.network, MtpNetwork) else None
        if mtp := self._mtp:
            self._hidden_rows = ops.buffer((limits.max_rows,), "int32")
            # The target's buffers have fewer rows than the layer's own.
            self._take_target_rows = self._capture(
                mtp.take_target_rows, len(mtp.target.hidden.value)
            )
            self._take_own_rows = self._capture(mtp.take_own_rows, limits.max_rows)

    def attach(self, executor: Executor) -> None:
        executor.register(RunDraftStep, self._run, first_stage=True)
        executor.register(ComputeDraftLogits, self._compute_logits, first_stage=True)

    def _capture(
        self, take: Callable[[Backend, Array], None], max_rows: int
    ) -> Callable[[int], object]:
        return self._ops.capture(lambda rows: take(self._ops, self._hidden_rows[:rows]), max_rows)

    def _run(self, command: RunDraftStep) -> None:
        for source, destination in command.state_copies:
            self.runner.states.copy(source, destination)
        if self._mtp:
            self._ops.write(self._hidden_rows, command.hidden_rows)
            take = self._take_own_rows if command.takes_own_rows else self._take_target_rows
            take(len(command.hidden_rows))
        self.runner.run(command.step)

    def _compute_logits(self, command: ComputeDraftLogits) -> Array:
        return self.runner.compute_logits(command.rows)
