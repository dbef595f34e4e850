"""The stager must turn transformers' tensors into exactly those of the served checkpoint."""

import msgspec
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from stoker.contract.errors import RequestError
from stoker.contract.settings import Settings
from stoker.contract.weight_updates import Catalog
from stoker.engine.updates.tensors import write_tensors
from stoker.models.resolve import resolve
from stoker.ops.native import NativeOps
from stoker.weights.updates.stager import Stager
from stoker.worker.catalog import encoded_catalog
from stoker.worker.model.checkpoint import open_checkpoint
from stoker.worker.startup.declaration import declare, read_served_config
from support.checkpoints.families import FAMILIES, write_family
from support.checkpoints.tiny import QWEN_MOE, write_model
from support.marks import full
from support.updates import stored_tensors

QUICK_FAMILIES = ("qwen3_moe", "granitemoe")


def catalog_of(folder, **flags):
    settings = Settings(model=str(folder), backend="native", **flags)
    files = resolve(settings, needs_tokenizer=False)
    checkpoint = open_checkpoint(read_served_config(settings, files), files)
    encoded = encoded_catalog(declare(settings, checkpoint, 0), files, NativeOps("float32", 1))
    return msgspec.msgpack.decode(encoded, type=Catalog)


def stage(catalog, tensors, staging):
    staging.mkdir(exist_ok=True)
    stager = Stager(catalog, staging, pulse=lambda: None)
    stager.add(write_tensors(tensors, staging))
    return stager.end()


def assert_gives_the_checkpoint(folder, tensors, staging):
    def contents(place):
        data = np.fromfile(folder / place.file, np.uint8, place.size, offset=place.offset)
        return place.shape, place.dtype, data.tobytes()

    catalog = catalog_of(folder)
    staged = stage(catalog, tensors, staging)
    assert staged.keys() == catalog.used.keys()
    assert not [name for name in staged if contents(staged[name]) != contents(catalog.stored[name])]


@pytest.mark.parametrize(
    "family",
    [each if each.name in QUICK_FAMILIES else full(each) for each in FAMILIES],
    ids=lambda family: family.name,
)
def test_every_family_takes_the_tensors_that_transformers_holds(tmp_path, family):
    (folder := tmp_path / "model").mkdir()
    model = write_family(folder, family)
    assert_gives_the_checkpoint(folder, model.state_dict(), tmp_path / "staging")


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    """One model's folder and tensors, in each layout of its experts. Its first stack is square."""
    root = tmp_path_factory.mktemp("layouts")
    sizes = QWEN_MOE | {"hidden_size": 48, "moe_intermediate_size": 24}
    for name in ("modules", "stacks", "transposed"):
        write_model(
            root / name, "qwen3_moe", save={"save_original_format": name == "modules"}, **sizes
        )
    transposed = {
        name: each.transpose(1, 2).contiguous() if each.dim() == 3 else each
        for name, each in stored_tensors(root / "stacks").items()
    }
    save_file(transposed, root / "transposed/model.safetensors")
    return {folder.name: (folder, stored_tensors(folder)) for folder in root.iterdir()}


@pytest.mark.parametrize("given", ["modules", "stacks", "transposed"])
@pytest.mark.parametrize("served", ["modules", "stacks", "transposed"])
def test_experts_may_come_in_any_layout(layouts, tmp_path, served, given):
    assert_gives_the_checkpoint(layouts[served][0], layouts[given][1], tmp_path)


@pytest.mark.parametrize(
    ("served", "given", "name", "message"),
    [
        ("stacks", "modules", "experts.0.down_proj.weight", "down projection of expert 1 is miss"),
        ("transposed", "stacks", "experts.gate_up_proj", "is square, so send"),
    ],
)
def test_experts_that_leave_a_doubt_are_refused(layouts, tmp_path, served, given, name, message):
    name = f"model.layers.0.mlp.{name}"
    with pytest.raises(RequestError, match=message):
        stage(catalog_of(layouts[served][0]), {name: layouts[given][1][name]}, tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("value", [torch.nan, -torch.nan, -torch.inf, -7e4])
def test_a_value_that_float16_cannot_hold_is_refused(tiny, tmp_path, dtype, value):
    name = "model.embed_tokens.weight"
    table = stored_tensors(tiny)[name].to(dtype)
    table[-1, -1] = torch.tensor(value).to(dtype)
    with pytest.raises(RequestError, match=r"not finite|too large for float16"):
        stage(catalog_of(tiny, dtype="float16"), {name: table}, tmp_path)


@pytest.mark.parametrize(
    ("name", "dtype", "message"),
    [
        ("model.norm.weight", torch.int32, "has the type I32, and the model needs BF16"),
        ("model.norm.weight", torch.complex64, "which is not one of float64"),
        ("base_model.model.lm_head.lora_A.weight", torch.float32, "belongs to a PEFT model"),
    ],
)
def test_a_tensor_of_another_kind_is_refused(tiny, tmp_path, name, dtype, message):
    with pytest.raises(RequestError, match=message):
        stage(catalog_of(tiny), {name: torch.ones(4, dtype=dtype)}, tmp_path)
