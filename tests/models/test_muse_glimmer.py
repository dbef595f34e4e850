"""Muse Glimmer's images against transformers. test_families.py checks its text."""

import ast
import itertools
import json
import math
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
import torch
import transformers

from stoker import LLM
from stoker.contract.model_files import ModelFiles
from stoker.models.families.muse_glimmer import NearestShapeTiling
from support.checkpoints.oracle import logprob_errors
from support.checkpoints.tiny import write_hybrid
from support.images import image_prompt, noise_image
from support.marks import full

PATCH = 14
MAX_TOKENS = 30
MEAN, STD = [0.2, 0.5, 0.7], [0.3, 0.5, 0.9]


@pytest.fixture(scope="module")
def muse(tmp_path_factory):
    folder = tmp_path_factory.mktemp("muse")
    oracle = write_hybrid(folder, "tiny-muse-glimmer")
    settings = {"max_image_tokens": MAX_TOKENS, "image_mean": MEAN, "image_std": STD}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder, oracle


@pytest.fixture(scope="module")
def smart_resize():
    """Takes one function from transformers' processor, whose module needs torchvision."""
    path = Path(transformers.__file__).parent / "models/muse_glimmer"
    module = ast.parse((path / "image_processing_muse_glimmer.py").read_text())
    module.body = [each for each in module.body if getattr(each, "name", "") == "smart_resize"]
    names = {"math": math, "itertools": itertools}
    exec(compile(module, "smart_resize", "exec"), names)
    return names["smart_resize"]


def tower_inputs(images, smart_resize):
    """Patches are in reading order, and each is (frame, channel, y, x)."""
    patches, grids = [], []
    for image in images:
        height, width = smart_resize(image.height, image.width, 2 * PATCH, MAX_TOKENS)
        resized = image.resize((width, height), PIL.Image.Resampling.LANCZOS)
        values = torch.tensor((np.asarray(resized) / 255 - MEAN) / STD, dtype=torch.float32)
        grid = values.view(height // PATCH, PATCH, width // PATCH, PATCH, 3).permute(0, 2, 4, 1, 3)
        patches.append(grid.reshape(-1, 3 * PATCH**2).repeat(1, 2))
        grids.append([1, height // PATCH, width // PATCH])
    return {"pixel_values": torch.cat(patches), "image_grid_thw": torch.tensor(grids)}


@pytest.mark.parametrize("backend", ["native", full("torch")])
def test_images_match_transformers(muse, smart_resize, backend):
    """One is smaller than the table of positions. The other is shrunk, and has ragged windows."""
    folder, oracle = muse
    images = [noise_image(0, 20, 50), noise_image(1, 400, 290)]
    asked = image_prompt("Here is <|image|> and <|image|>. Compare them.", *images)
    inputs = tower_inputs(images, smart_resize)
    with LLM(folder, dtype="float32", backend=backend, max_num_batched_tokens=25) as llm:
        assert torch.cat(logprob_errors(llm, oracle, asked, 9, **inputs)).max() < 1e-4


def test_an_image_gets_transformers_grid_but_never_exceeds_the_budget(muse, smart_resize):
    tiling = NearestShapeTiling(ModelFiles.of(muse[0]), SimpleNamespace(piece=str))
    choose = random.Random(0).randint
    sizes = [(side, side) for side in range(1, 200)] + [(5000, 3), (3, 5000)]
    sizes += [(choose(1, 600), choose(1, 600)) for _ in range(2000)]
    for width, height in sizes:
        down, across = (side // 28 for side in smart_resize(height, width, 28, MAX_TOKENS))
        want = min(across, MAX_TOKENS), min(down, MAX_TOKENS)
        assert tiling.grid((width, height)) == want
