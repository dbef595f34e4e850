"""From a configuration to the model that it describes."""

from pathlib import Path

from stoker.contract.model_files import ModelFiles
from stoker.models.base import Model
from stoker.models.config.common import ModelConfig
from stoker.models.config.decoder import DecoderConfig
from stoker.models.config.glm import GlmConfig
from stoker.models.config.vision import GlmVisionConfig, SiglipConfig
from stoker.models.decoder import Decoder
from stoker.models.glm import Glm
from stoker.models.vision import GlmTower, SiglipTower, Tower
from stoker.weights.blueprint import Blueprint
from stoker.weights.checkpoint import read_headers
from stoker.weights.dummy import random_weights
from stoker.weights.formats import Expected, Stored


def language_model(plan: Blueprint, config: ModelConfig) -> Model:
    assert isinstance(config, GlmConfig | DecoderConfig)
    model = Glm(plan, config) if isinstance(config, GlmConfig) else Decoder(plan, config)
    if not plan.page_bytes:  # with only recurrent layers, pages still have to hold snapshots
        plan.cache(1024, lambda ops, pages: pages)
    return model


def vision_tower(plan: Blueprint, config: ModelConfig, *, wanted: bool) -> Tower | None:
    """Only the first rank has one."""
    tower: Tower | None = None
    with plan.held_if(first := plan.split.rank == 0):
        if wanted and isinstance(config.vision, GlmVisionConfig):
            tower = GlmTower(plan, config.vision)
        elif wanted and isinstance(config.vision, SiglipConfig):
            tower = SiglipTower(plan, config.vision, config.hidden_size)
        elif config.vision:
            plan.skip(r"model\.(visual|vision_model|connector)\..*")
    return tower if first else None


def stored_tensors(config: ModelConfig, files: ModelFiles) -> Stored:
    """The checkpoint's tensors, or random ones if the model was resolved without its weights."""
    if not files.shards:
        return dummy_tensors(config, files)
    return read_headers(files.folder, files.shards)


def dummy_tensors(config: ModelConfig, model: ModelFiles | Path) -> Stored:
    def declare() -> dict[str, Expected]:
        plan = Blueprint({}, "bfloat16")
        language_model(plan, config)
        vision_tower(plan, config, wanted=True)
        return plan.expected

    return random_weights(ModelFiles.of(model), declare)
