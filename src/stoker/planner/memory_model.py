"""A model's blueprints for any layout, drawn only to be measured."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

import msgspec

from stoker.contract.errors import StartupError
from stoker.contract.settings import Settings
from stoker.models.assemble import dummy_tensors, language_model, vision_tower
from stoker.models.config import read_config
from stoker.models.config.decoder import DecoderConfig
from stoker.models.config.glm import GlmConfig
from stoker.models.resolve import check_draft_files, draft_settings
from stoker.ops.layouts import MatrixShape
from stoker.weights.blueprint import Blueprint, Coarsest, Slot
from stoker.weights.formats import Stored
from stoker.weights.inferred import InferredQuantisation
from stoker.weights.matrices import Piece
from stoker.worker.speculation.assembly import Draft, assemble
from stoker.worker.startup.checkpoint_info import Outline, outline
from stoker.worker.startup.precision import blueprint

# Settings that no blueprint depends on.
_ONLY_SIZING = (
    "max_model_len",
    "kv_cache_memory_bytes",
    "gpu_memory_utilization",
    "max_num_batched_tokens",
)


class Held(NamedTuple):
    """One of a rank's matrices."""

    slot: Slot
    size: int
    bfloat16_bytes: int  # of that size
    is_routed: bool


class Sketch(Blueprint):
    """A blueprint that notes its matrices. It may let one expert stand for a layer's hundreds."""

    assumed: InferredQuantisation | None = None
    experts_are_alike = False

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._matrices: list[Held] = []

    def matrix(
        self, shape: MatrixShape, experts: Iterable[Sequence[Piece]], coarsest: Coarsest = "int4"
    ) -> Slot:
        sample = list(itertools.islice(experts, 1 if self.experts_are_alike else None))
        pieces = [piece for each in sample for piece in each]
        if self.assumed:
            for piece in pieces:
                self.stored |= self.assumed.packed(piece.name, piece.shape)
        size = plain = 0
        for reader in (self._reader(piece, shape, coarsest) for piece in pieces):
            part = reader.size(shape.inputs) * shape.experts // len(sample)
            size += part
            plain += part * (reader.source.layout is None and reader.for_floats.kind == "bfloat16")
        slot = self._weight(size, lambda ops: None)
        is_routed = shape.experts > 1 or any(".experts." in piece.name for piece in pieces)
        self._matrices.append(Held(slot, size, plain, is_routed))
        return slot

    def held(self) -> list[Held]:
        """So far, and without those of other ranks."""
        own = {slot for slot, _, _ in self._weights}
        return [each for each in self._matrices if each.slot in own]


class Rank(NamedTuple):
    plan: Blueprint
    matrices: list[Held]  # with those of a draft network
    step_matrices: list[Held]  # those that a decoding step multiplies by


class Survey:
    def __init__(self, settings: Settings, model: Outline) -> None:
        """Refuses what `stoker serve` would refuse, memory apart."""
        self._files = model.files
        self.config = config = read_config(model.files, settings.max_model_len)
        assert isinstance(config, GlmConfig | DecoderConfig)
        experts = config.n_routed_experts if isinstance(config, GlmConfig) else config.num_experts
        self.routed_share = config.num_experts_per_tok / experts if experts else 1  # of a token
        self.assumed = InferredQuantisation(model.files.config) if model.stored is None else None
        self._stored = model.stored or {}
        self._experts_are_alike = _are_alike(self._stored, experts)
        self._drawn: dict[str, Rank] = {}
        self._draft: Draft | None = None
        if not self.assumed:
            plan = self.rank(settings, 0).plan
            if self._experts_are_alike:  # what holds for the first then holds for all
                plan.skip(r".*\.experts\.[1-9].*")
            plan.check()

    def rank(self, settings: Settings, rank: int) -> Rank:
        stated = msgspec.structs.asdict(settings)
        key = repr([rank, *(value for name, value in stated.items() if name not in _ONLY_SIZING)])
        if key not in self._drawn:
            self._drawn[key] = self._draw(settings, rank)
        return self._drawn[key]

    def _draw(self, settings: Settings, rank: int) -> Rank:
        if self.assumed and self.assumed.is_float16 and settings.dtype == "auto":
            settings = msgspec.structs.replace(settings, dtype="float16")
        plan = blueprint(settings, self.config, {} if self.assumed else self._stored, rank, Sketch)
        assert isinstance(plan, Sketch)
        plan.assumed, plan.experts_are_alike = self.assumed, self._experts_are_alike
        words = (model := language_model(plan, self.config)).vocabulary
        only_looked_up = None if words.table is words.head else words.table.matrix
        step_matrices = [each for each in plan.held() if each.slot is not only_looked_up]
        vision_tower(plan, self.config, wanted=not settings.language_model_only)
        plan.split.check()
        if self.assumed and settings.speculation and settings.speculation.method == "mtp":
            raise StartupError("config.json alone does not show an MTP layer; name the checkpoint")
        assembly = assemble(settings, plan, model, lambda: self._read_draft(settings))
        matrices = [held for each in assembly.plans for held in cast(Sketch, each).held()]
        return Rank(assembly.needs, matrices, step_matrices)

    def _read_draft(self, settings: Settings) -> Draft:
        if self._draft is None:
            draft = outline(draft_settings(settings))
            if draft.why_not:
                raise StartupError(draft.why_not)
            check_draft_files(draft.files, self._files)
            config = read_config(draft.files, max_model_len=1)
            self._draft = config, draft.stored or dummy_tensors(config, draft.files)
        return self._draft


def _are_alike(stored: Stored, experts: int) -> bool:
    """Whether each layer has all of its experts, with tensors of the same types and shapes."""
    kinds: Counter[object] = Counter()
    for name, tensor in stored.items():
        layer, _, within = name.partition(".experts.")
        if part := within.partition(".")[2]:
            kinds[layer, part, tensor.dtype, tensor.shape] += 1
    return {*kinds.values()} <= {experts}
