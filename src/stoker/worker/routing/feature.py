"""Has every layer of experts keep its choices, and brings those of all stages to rank 0."""

import re
from functools import partial

from stoker.contract.errors import StartupError
from stoker.contract.messages import RoutingLayout
from stoker.contract.settings import Settings
from stoker.manifest.manifest import Manifest
from stoker.manifest.records import ChosenExpertsSpec, WorkspaceSpec
from stoker.models.model import Model
from stoker.ops.backend import Backend
from stoker.ops.interface import Array
from stoker.ops.layouts import padded
from stoker.schedule.scheduler import Scheduler
from stoker.worker.model.rank_model import RankModel
from stoker.worker.routing.recorder import PassRouting, ReceiveRouting, RoutingRecorder
from stoker.worker.step.executor import Executor
from stoker.worker.step.feature import Feature
from stoker.worker.step.hooks import StepHook
from stoker.worker.step.model_runner import ModelRunner, StepLimits


class RoutingFeature(Feature):
    """Every tensor-parallel rank runs the whole router, so only a pipeline's stages communicate."""

    def __init__(self, settings: Settings, model: RankModel) -> None:
        specs = model.manifest.everywhere(ChosenExpertsSpec)
        if not specs or not isinstance(model.network, Model):
            raise StartupError(
                "--enable-return-routed-experts needs a mixture of experts, on Stoker's own layers"
            )
        self._model = model
        self._network = model.network
        self._max_rows = settings.token_budget
        self._page_tokens = settings.page_tokens
        self._layout = RoutingLayout(
            num_layers=model.network.hparams.num_layers,
            top_k=max(spec.top_k for spec in specs),
            item_bytes=1 if max(spec.num_experts for spec in specs) <= 256 else 2,
        )
        self.output_bytes_per_token = self._layout.row_bytes
        # The layers write one copy of the choices, and the other is the step's whole table.
        nbytes = 2 * 4 * padded(self._max_rows) * self._layout.num_layers * self._layout.top_k
        self.manifest = Manifest((WorkspaceSpec(name="routed experts", nbytes=nbytes),))

    def before_capture(self, ops: Backend) -> None:
        self._network.run_last_mlp_on_every_row()
        self._choices: dict[int, Array] = {}  # [rows, top_k], by the layer's index
        for spec in self._model.manifest.local(ChosenExpertsSpec):
            (index,) = re.findall(r"\.layers\.(\d+)", spec.name)
            buffer = ops.buffer((self._max_rows, spec.top_k), "int32")
            self._choices[int(index)] = self._model.handles[spec].value = buffer
        shape = self._max_rows, self._layout.num_layers, self._layout.top_k
        self._table = ops.buffer(shape, "int32")

    def attach(self, executor: Executor, limits: StepLimits) -> None:
        executor.register(PassRouting, partial(self._pass_on, executor.runner))
        executor.register(ReceiveRouting, partial(self._receive, executor.runner), first_stage=True)

    def step_hook(self, executor: Executor, scheduler: Scheduler) -> StepHook:
        return RoutingRecorder(executor, self._layout, self._page_tokens)

    def _pass_on(self, runner: ModelRunner, command: PassRouting) -> None:
        """Adds this stage's layers to the step's table, which follows the hidden states."""
        table = self._table[: command.num_rows]
        if runner.ring and self._model.sharding.stage > 0:
            runner.ring.receive(table)
        else:
            table[:] = 0  # As in vLLM, a layer that has no experts shows zeros.
        for index, chosen in self._choices.items():
            table[:, index, : chosen.shape[1]] = chosen[: command.num_rows]
        if runner.ring:
            runner.ring.send(table)

    def _receive(self, runner: ModelRunner, command: ReceiveRouting) -> Array:
        table = self._table[: command.num_rows]
        if runner.ring:
            runner.ring.receive(table)
        return table
