"""`stoker plan` and `--load-format dummy` on the published configs of every served family."""

import json

import pytest

from stoker.contract.settings import Settings
from stoker.manifest.records import MatrixSpec
from stoker.models.registry import find_architecture, read_config
from stoker.models.resolve import resolve_without_weights
from stoker.weights.quant_config import stated_quantisation
from stoker.weights.store import WeightStore
from stoker.worker.model.checkpoint import dummy_checkpoint
from stoker.worker.model.rank_model import declare_model
from support.commands import plan_facts
from support.files import OUTSIDE, outside_file

FOLDER = "reference/configs/families"
NAMES = sorted(path.name for path in (OUTSIDE / FOLDER).glob("*.json")) or ["gpt-oss-20b.json"]
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def served_config(name):
    path = outside_file(f"{FOLDER}/{name}")
    config = json.loads(path.read_text())
    if find_architecture(config) is None:
        pytest.skip(f"{config['architectures'][0]} is not served")
    return path, config


@pytest.mark.full
@pytest.mark.parametrize("name", NAMES)
def test_plan_takes_the_config_as_it_is(name):
    path, config = served_config(name)
    facts = plan_facts(path, "--device-memory 2048GiB")
    assert facts["weight_bytes_per_rank"] > 5e7
    assert (" and " in facts["formats"]) == bool(stated_quantisation(config))


@pytest.mark.parametrize(
    "name, gigabytes",
    [
        # 19.1 billion weights of experts at 4.25 bits, and 1.8 billion others at 16.
        ("gpt-oss-20b.json", 13.8),
        # 20.8 billion weights of MLPs at 4.5 bits, and 10.5 billion others at 16.
        ("Gemma-4-31B-IT-NVFP4.json", 32.7),
        # 18.4 billion at 4.5 bits in the MLPs and the head, 7.2 at 8, and 1.8 at 16.
        ("Qwen3.6-27B-NVFP4.json", 21.1),
    ],
)
def test_plan_counts_the_modules_that_the_config_quantises(name, gigabytes):
    facts = plan_facts(served_config(name)[0], "--device-memory 141GiB")
    assert facts["weight_bytes_per_rank"] == pytest.approx(gigabytes * 1e9, rel=0.02)


@pytest.mark.full
@pytest.mark.parametrize("name", NAMES)
def test_dummy_tensors_fit_the_model(name):
    path, stated = served_config(name)
    text = stated.get("text_config", stated)
    fewer = {key: min(32, text[key]) for key in EXPERT_COUNTS if text.get(key)}
    _, files = resolve_without_weights(Settings(model=str(path), hf_overrides=fewer))
    config = read_config(files)
    store = WeightStore(dummy_checkpoint(config, files).source, "bfloat16")
    manifest = declare_model(config, store).manifest
    store.check(manifest)
    is_quantised = any(each.storage.quantised_kinds for each in manifest.local(MatrixSpec))
    assert is_quantised == bool(stated_quantisation(stated))
