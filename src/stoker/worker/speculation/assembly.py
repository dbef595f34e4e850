"""Declares what speculation needs beside the model, and later builds it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from stoker.contract.errors import StartupError
from stoker.contract.model_files import ModelFiles
from stoker.contract.settings import Settings
from stoker.contract.speculation import Speculation
from stoker.models.assemble import language_model, stored_tensors, vision_tower
from stoker.models.base import Model
from stoker.models.config import check_draft, read_config
from stoker.models.config.common import ModelConfig
from stoker.models.mtp import mtp_layer
from stoker.models.vision import Tower
from stoker.ops.backend import Backend
from stoker.parallel.control import ControlChannel
from stoker.schedule.drafts import MOST_ROWS, DraftingScheduler
from stoker.schedule.scheduler import Scheduler
from stoker.weights.blueprint import Blueprint
from stoker.weights.formats import Stored
from stoker.worker.speculation.network import DraftStage
from stoker.worker.speculation.runner import VerifyingRunner
from stoker.worker.speculation.stage import VerifyingStage, journal_shape
from stoker.worker.startup.assembly import Assembly
from stoker.worker.startup.precision import blueprint
from stoker.worker.startup.sizing import LOGIT_ROWS
from stoker.worker.step.driver import Runner
from stoker.worker.step.model_runner import Stage

if TYPE_CHECKING:
    from stoker.parallel.distributed import Ring


Draft = tuple[ModelConfig, Stored]
DraftReader = Callable[[], Draft]


class Drafting(Assembly):
    def __init__(
        self,
        settings: Settings,
        plan: Blueprint,
        model: Model,
        speculation: Speculation,
        read_draft: DraftReader | None,
    ) -> None:
        super().__init__(settings, plan, model)
        self._speculation, self._read_draft = speculation, read_draft
        # A network is split as one stage of the model is, and reads a row ahead of each draft.
        self._network_settings = replace(
            settings,
            dtype=plan.dtype,
            pipeline_parallel_size=1,
            max_num_batched_tokens=settings.token_budget + MOST_ROWS // 2,
        )
        network = self._declare_network()  # every rank checks it
        self._network = network if plan.split.stage == 0 else None
        plans = self.plans = [plan, self._network[0]] if self._network else [plan]
        self.snapshot_pages = max(each.snapshot_pages for each in plans)

        needs = self.needs = Blueprint.total(plans)
        rows, run, width = journal_shape(settings, plan)
        needs.state_floats = 2 * needs.state_floats + run * width
        floats = rows * width + LOGIT_ROWS * model.config.vocab_size * len(plans)
        needs.scratch("speculation", -(-floats // settings.token_budget))

    def load(self, ops: Backend, pages: int, slots: int, progress: Callable[[int], object]) -> None:
        super().load(ops, pages, 2 * slots, progress)
        if self._network:
            rows, before = self._network_settings.token_budget, self.plan.weight_bytes
            self._network[0].build(ops, rows, pages, 2 * slots, lambda n: progress(before + n))

    def stage(
        self, ops: Backend, max_model_len: int, control: ControlChannel, ring: "Ring | None"
    ) -> Stage:
        limits = max_model_len, control
        stage = VerifyingStage(ops, self.model, self.plan, self._settings, *limits, ring)
        if self._network:
            plan, network = self._network
            stage.drafter = DraftStage(ops, network, plan, self._network_settings, *limits, None)
        return stage

    def lead(self, stage: Stage, tower: Tower | None, *sizes: int) -> tuple[Runner, Scheduler]:
        assert isinstance(stage, VerifyingStage)
        scheduler = DraftingScheduler(self._settings, *sizes)
        return VerifyingRunner(stage, tower, scheduler, self._speculation), scheduler

    def _declare_network(self) -> tuple[Blueprint, Model] | None:
        settings, speculation = self._network_settings, self._speculation
        if speculation.method == "ngram":
            return None
        config, stored = self.model.config, self.plan.stored
        try:
            if speculation.method == "draft_model":
                assert self._read_draft is not None
                config, stored = self._read_draft()
                check_draft(config, self.model.config)
                cache = "fp8" if self.plan.fp8_cache else "auto"
                settings = replace(
                    settings, quantization=speculation.quantization, kv_cache_dtype=cache
                )
            split = self.plan.split
            plan = blueprint(settings, config, stored, split.tensor.rank, type(self.plan))
            plan.split.tensor, plan.split.context = split.tensor, split.context
            if speculation.method == "mtp":
                network: Model = mtp_layer(plan, self.model)
            else:
                network = language_model(plan, config)
                vision_tower(plan, config, wanted=False)
            plan.check()
        except StartupError as error:
            raise StartupError(f"--speculative-config {speculation.method}: {error}") from None
        return plan, network


def read_draft(files: ModelFiles) -> Draft:
    """The draft model that was resolved with this one."""
    assert files.draft is not None
    config = read_config(files.draft, max_model_len=1)
    return config, stored_tensors(config, files.draft)


def assemble(
    settings: Settings, plan: Blueprint, model: Model, read_draft: DraftReader | None = None
) -> Assembly:
    """`read_draft` is needed only by the method `draft_model`."""
    if speculation := settings.speculation:
        return Drafting(settings, plan, model, speculation, read_draft)
    return Assembly(settings, plan, model)
