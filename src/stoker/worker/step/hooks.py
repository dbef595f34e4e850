"""How a feature such as speculation takes part in rank 0's steps, beside any other feature."""

from stoker.contract.messages import Call, CallResult, StepOutput
from stoker.schedule.plan import StepPlan
from stoker.schedule.sequence import Sequence
from stoker.worker.step.commands import RunStep
from stoker.worker.step.results import StepResults

SampleRow = tuple[int, Sequence]  # the row of a sequence's last token in the step


class StepHook:
    """The methods are called in this order for each step, and by default do nothing.

    Under a pipeline, later steps are launched before an earlier one's rows are taken.
    """

    allows_overlap = True  # whether a step may be scheduled before the last one's tokens are read

    def answer(self, call: Call) -> CallResult | None:
        """May answer a call that is meant for this feature, between two steps."""
        return None

    def extend_plan(self, plan: StepPlan) -> None:
        """May add to what the scheduler has planned."""

    def before_launch(self, plan: StepPlan, step: RunStep) -> None:
        """May fill in the step's row inputs, and execute commands that must precede it."""

    def after_launch(self, plan: StepPlan, step: RunStep) -> None:
        """May execute commands that must follow the step on every rank."""

    def take_rows(
        self, plan: StepPlan, rows: list[SampleRow], results: StepResults
    ) -> list[SampleRow]:
        """May give these rows their results itself. Returns those that are left to the sampler."""
        return rows

    def after_finish(self, plan: StepPlan, step: RunStep, outputs: list[StepOutput]) -> None:
        """Sees the outputs, when the sequences have their new tokens and none has been removed."""
