"""How an optional feature, such as speculation, joins a rank's start beside any other."""

from collections.abc import Sequence

from stoker.manifest.manifest import Manifest
from stoker.ops.backend import Backend
from stoker.schedule.scheduler import Scheduler
from stoker.worker.model.rank_model import OnLoaded, PageCounts, RankModel
from stoker.worker.step.executor import Executor
from stoker.worker.step.hooks import StepHook
from stoker.worker.step.model_runner import StepLimits


class Feature:
    """The methods are called in this order, and by default do nothing.

    All but `step_hook` are called on every rank. On a GPU they are called more than once, since a
    dry run and a trial come before the real start.
    """

    models: Sequence[RankModel] = ()  # further networks, which use the same page and slot numbers
    manifest = Manifest()  # what it needs beside those, so that sizing leaves room
    output_bytes_per_token = 0  # what it adds to a reply, which the front has to hold
    state_copies = 1  # how many recurrent states the model needs for each running sequence

    def load(
        self, ops: Backend, *, num_pages: PageCounts, num_slots: int, on_loaded: OnLoaded
    ) -> None:
        """Loads its `models`."""

    def before_capture(self, ops: Backend) -> None:
        """Fills any handles of the model that change what its steps capture."""

    def attach(self, executor: Executor, limits: StepLimits) -> None:
        """Captures its own steps, and registers its commands."""

    def weights_changed(self) -> None:
        """Is called on every rank whenever an update's weights have been loaded."""

    def step_hook(self, executor: Executor, scheduler: Scheduler) -> StepHook:
        return StepHook()
