"""Declares one rank's part of a model, which checks the checkpoint and reads no weight."""

from typing import NamedTuple

from stoker.contract.settings import Settings
from stoker.models.assemble import language_model, vision_tower
from stoker.models.config.common import ModelConfig
from stoker.models.vision import Tower
from stoker.weights.formats import Stored
from stoker.worker.speculation.assembly import DraftReader, assemble
from stoker.worker.startup.assembly import Assembly
from stoker.worker.startup.precision import blueprint


class Declaration(NamedTuple):
    assembly: Assembly
    tower: Tower | None
    context: int  # the longest that is asked for; sizing may choose less


def declare(
    settings: Settings,
    config: ModelConfig,
    stored: Stored,
    rank: int,
    read_draft: DraftReader | None = None,
) -> Declaration:
    plan = blueprint(settings, config, stored, rank)
    model = language_model(plan, config)
    tower = vision_tower(plan, config, wanted=not settings.language_model_only)
    plan.check()
    context = settings.max_model_len or config.context_limit
    return Declaration(assemble(settings, plan, model, read_draft), tower, context)
