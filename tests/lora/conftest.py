"""Adapters that several of these modules share."""

from pathlib import Path
from typing import NamedTuple

import pytest

from support.checkpoints.peft_adapters import twin_logprobs, write_adapter


class Made(NamedTuple):
    folder: Path
    logprobs: list[float]  # those that its merged twin gives the usual tokens


@pytest.fixture(scope="session")
def made(tiny, tmp_path_factory):
    """Three adapters of `tiny` by name, in one parent folder."""
    parent = tmp_path_factory.mktemp("adapters")
    configs = {
        "plain": {},
        "dora": {"use_dora": True, "r": 3},
        "tables": {"target_modules": ["embed_tokens", "lm_head", "down_proj"], "r": 20},
    }
    return {
        name: Made(parent / name, twin_logprobs(write_adapter(parent / name, tiny, **config)))
        for name, config in configs.items()
    }
