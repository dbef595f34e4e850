"""Declares what speculation needs beside the target model, and attaches it to a rank."""

from msgspec.structs import replace

from stoker.contract.errors import StartupError
from stoker.contract.settings import Settings
from stoker.manifest.manifest import Manifest
from stoker.manifest.records import StateSpec, WorkspaceSpec
from stoker.models.registry import check_draft_config
from stoker.ops.backend import Backend
from stoker.parallel.sharding import Sharding
from stoker.schedule.drafts import MAX_DRAFT_ROW
from stoker.schedule.scheduler import Scheduler
from stoker.worker.model.checkpoint import OpenDraft
from stoker.worker.model.precision import choose_precision
from stoker.worker.model.rank_model import (
    OnLoaded,
    PageCounts,
    RankModel,
    declare_model,
    declare_mtp,
)
from stoker.worker.speculation.draft_runner import DraftRunner
from stoker.worker.speculation.network import NetworkDrafter
from stoker.worker.speculation.rollback import JournalShape, SlotPairs, StateRollback, journal_width
from stoker.worker.speculation.speculator import Speculator
from stoker.worker.step.executor import Executor
from stoker.worker.step.feature import Feature
from stoker.worker.step.hooks import StepHook
from stoker.worker.step.model_runner import LOGIT_ROWS, StepLimits


class SpeculationFeature(Feature):
    state_copies = 2  # Each slot has a spare.

    def __init__(self, settings: Settings, target: RankModel, open_draft: OpenDraft | None) -> None:
        """Only the method `draft_model` calls `open_draft`."""
        assert settings.speculation
        self._config = config = settings.speculation
        self._target = target
        # A draft network may read one row more than the target for each sequence with a draft.
        self._network_rows = settings.token_budget + MAX_DRAFT_ROW // 2
        self._max_num_seqs = settings.max_num_seqs
        try:  # Every rank checks the network, and only the first stage holds it.
            network = _declare_network(settings, target, open_draft)
        except StartupError as error:
            raise StartupError(f"--speculative-config {config.method}: {error}") from None
        self._network = network if target.sharding.stage == 0 else None
        self.models = [self._network] if self._network else []

        rows_per_sequence = 1 + config.num_speculative_tokens
        self._journal_shape = JournalShape(
            rows_per_step=min(
                MAX_DRAFT_ROW, settings.token_budget, rows_per_sequence * settings.max_num_seqs
            ),
            rows_per_sequence=rows_per_sequence,
            width=journal_width(target),
        )
        self.manifest = self._own_manifest()

    def load(
        self, ops: Backend, *, num_pages: PageCounts, num_slots: int, on_loaded: OnLoaded
    ) -> None:
        self._slots = SlotPairs(num_slots)
        if self._network:
            self._network.load(
                ops,
                num_rows=self._network_rows,
                num_pages=num_pages,
                num_slots=self.state_copies * num_slots,
                on_loaded=on_loaded,
            )

    def before_capture(self, ops: Backend) -> None:
        self._rollback = StateRollback(ops, self._target, self._journal_shape, self._slots)

    def attach(self, executor: Executor, limits: StepLimits) -> None:
        self._rollback.attach(executor)
        del self._rollback  # Its buffers should go when the executor does, as after a trial.
        if self._network:
            max_sequences = min(self._network_rows, self._max_num_seqs)
            limits = limits._replace(max_rows=self._network_rows, max_sequences=max_sequences)
            DraftRunner(executor.runner.ops, self._network, limits).attach(executor)

    def step_hook(self, executor: Executor, scheduler: Scheduler) -> StepHook:
        drafter = NetworkDrafter(executor, self._network, self._slots) if self._network else None
        return Speculator(self._config, executor, scheduler, self._slots, drafter)

    def _own_manifest(self) -> Manifest:
        models = [self._target, *self.models]
        rows_per_step, rows_per_sequence, width = self._journal_shape
        spare_floats = sum(model.manifest.state_floats for model in models)
        logits_floats = len(models) * LOGIT_ROWS * self._target.head.vocab_size
        records = (
            StateSpec(name="spare states", num_floats=spare_floats),
            StateSpec(name="kept journals", num_floats=rows_per_sequence * width),
            WorkspaceSpec(name="journals", nbytes=4 * rows_per_step * width),
            WorkspaceSpec(name="drafts' logits", nbytes=4 * logits_floats),
        )
        return Manifest(records)


def _declare_network(
    settings: Settings, target: RankModel, open_draft: OpenDraft | None
) -> RankModel | None:
    config = settings.speculation
    assert config
    if config.method == "ngram":
        return None
    # The network is divided as one stage of the target is, and uses the same collectives.
    sharding = Sharding(replace(settings, pipeline_parallel_size=1), target.sharding.tensor.rank)
    sharding.tensor = target.sharding.tensor
    sharding.context = target.sharding.context
    fp8_cache = "fp8" in settings.kv_cache_dtype
    if config.method == "mtp":
        network = declare_mtp(target, sharding, fp8_cache=fp8_cache)
    else:
        assert open_draft
        draft = open_draft()
        check_draft_config(draft.config, target.config)
        own_settings = replace(settings, dtype=target.store.dtype, quantization=config.quantization)
        precision = choose_precision(own_settings, draft.config, draft.source.tensors)
        store = draft.make_store(draft.source, precision.dtype, precision.round_to)
        network = declare_model(
            draft.config, store, sharding, fp8_cache=fp8_cache, with_tower=False
        )
    network.check()
    return network
