"""A model's blueprints for any layout, drawn only to be measured."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from stoker.contract.settings import Settings
from stoker.models.assemble import language_model, vision_tower
from stoker.models.config import read_config
from stoker.ops.layouts import MatrixShape
from stoker.weights.assumed import Assumed
from stoker.weights.blueprint import Blueprint, Coarsest, Slot
from stoker.weights.matrices import Piece
from stoker.weights.outline import Outline
from stoker.worker.precision import blueprint

_EXPERT = re.compile(r"\.experts\.\d+")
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

    assumed: Assumed | None = None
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
        is_routed = shape.experts > 1 or any(_EXPERT.search(piece.name) for piece in pieces)
        self._matrices.append(Held(slot, size, plain, is_routed))
        return slot

    def held(self) -> list[Held]:
        """So far, and without those of other ranks."""
        own = {slot for slot, _, _ in self._weights}
        return [each for each in self._matrices if each.slot in own]

    def has_alike_experts(self) -> bool:
        layouts = {(_EXPERT.sub("", name), each.layout) for name, each in self._sources.items()}
        return len(layouts) == len(dict(layouts))


class Rank(NamedTuple):
    plan: Sketch
    step_matrices: list[Held]  # those that a decoding step multiplies by


class Survey:
    def __init__(self, settings: Settings, model: Outline) -> None:
        """Refuses what `stoker serve` would refuse, memory apart."""
        self.config = read_config(model.folder, settings.max_model_len)
        self.assumed = Assumed(model.config) if model.stored is None else None
        self._stored, self._experts_are_alike = model.stored or {}, model.stored is None
        self._drawn: dict[str, Rank] = {}
        if model.stored is not None:
            whole = self.rank(settings, 0).plan
            whole.check()
            self._experts_are_alike = whole.has_alike_experts()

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
        words = language_model(plan, self.config).vocabulary
        only_looked_up = None if words.table is words.head else words.table.matrix
        step_matrices = [each for each in plan.held() if each.slot is not only_looked_up]
        vision_tower(plan, self.config, wanted=not settings.language_model_only)
        plan.split.check()
        return Rank(plan, step_matrices)
