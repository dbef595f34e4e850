"""GGUF's types and the 4-bit floats, with each feature that cuts, decodes or reloads weights."""

import json
import re

import numpy as np
import pytest
import torch

from stoker import LLM
from stoker.manifest.records import MatrixSpec
from support.checkpoints.microscaled import MICROSCALED, write_gpt_oss
from support.checkpoints.peft_adapters import (
    request_for,
    served_logprobs,
    twin_logprobs,
    write_adapter,
)
from support.checkpoints.quantised import quantise_folder
from support.checkpoints.tiny import load_oracle, write_model
from support.commands import stoker
from support.gguf.tiny import write_granite_moe, write_llama
from support.gguf.twins import logprobs, logprobs_of
from support.marks import full
from support.updates import bits, save_like, stored_tensors
from support.worker.on_triton import generate, requests, start_on_triton
from support.worker.ranks import parallel_settings, ranks_in_threads

SMALL = {"dtype": "float32", "max_model_len": 128}


@pytest.fixture(scope="module")
def gguf_twins(tmp_path_factory):
    """Its rows are one super-group wide, so any number of ranks cuts through them."""
    return write_llama(tmp_path_factory.mktemp("packed"))


@pytest.fixture(scope="module")
def gguf_moe_twins(tmp_path_factory):
    return write_granite_moe(tmp_path_factory.mktemp("packed"))


@pytest.fixture(scope="module")
def gpt_oss_twins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed") / "gpt-oss"
    return folder, write_gpt_oss(folder)


def write_fp4_moe(folder, name, channels):
    """Only the experts are quantised. Returns the twin's folder."""
    sizes = {"hidden_size": 64, "moe_intermediate_size": channels, "head_dim": 16}
    write_model(folder, "qwen3_moe", **sizes, num_experts=3, num_experts_per_tok=2)
    return quantise_folder(folder, MICROSCALED[name], lambda name: ".experts." in name)


@pytest.fixture(scope="module")
def nvfp4_twins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed") / "nvfp4"
    return folder, write_fp4_moe(folder, "modelopt nvfp4", channels=80)


@pytest.fixture(params=["gguf", "gguf_moe", "gpt_oss", "nvfp4"])
def twins(request):
    """A quantised model, and the folder of the same weights as floats."""
    return request.getfixturevalue(f"{request.param}_twins")


@pytest.mark.parametrize("layout", ["tp=2", full("tp=4")])
def test_ranks_cut_through_super_groups(gguf_twins, layout):
    path, twin = gguf_twins
    with ranks_in_threads(path, **SMALL, **parallel_settings(layout)) as ranks:
        np.testing.assert_allclose(logprobs_of(ranks[0]), logprobs(twin), atol=2e-4)


@pytest.mark.parametrize(
    "name, channels, shares",
    [("mxfp4", 96, [32, 64]), full("modelopt nvfp4", 80, [16, 16, 16, 32])],
)
def test_ranks_take_unequal_shares_of_4_bit_experts(tmp_path, name, channels, shares):
    twin = write_fp4_moe(folder := tmp_path / "packed", name, channels)
    with ranks_in_threads(folder, **SMALL, tensor_parallel_size=len(shares)) as ranks:
        np.testing.assert_allclose(logprobs_of(ranks[0]), logprobs(twin), atol=2e-4)
        matrices = [rank.declaration.manifest.local(MatrixSpec) for rank in ranks]
    downs = [[each for each in own if "experts.down" in each.name] for own in matrices]
    assert [own[0].shape.inputs for own in downs] == shares


@pytest.mark.full
def test_more_ranks_than_groups_are_refused(tmp_path):
    write_fp4_moe(folder := tmp_path / "packed", "mxfp4", channels=96)
    with pytest.raises(ValueError, match=r"3 groups of 32 channels per expert; .*: 1, 2$"):
        LLM(folder, tensor_parallel_size=4)


@pytest.mark.full
@pytest.mark.gpu
def test_the_triton_backend_gives_the_twins_replies(twins):
    packed, twin = twins
    got = generate(start_on_triton(packed)[0], requests(19, 3, tokens=3))
    want = generate(start_on_triton(twin, backend="torch")[0], requests(19, 3, tokens=3))
    torch.testing.assert_close(got, want, atol=2e-4, rtol=0)


@pytest.mark.full
@pytest.mark.parametrize("num_ranks", [1, 2])
def test_lora_and_dora_match_their_merged_twins(twins, tmp_path, num_ranks):
    packed, twin = twins
    modules = ["q_proj", "v_proj", "o_proj", "embed_tokens", "lm_head"]
    stacks = [name for name, each in load_oracle(twin).named_parameters() if each.dim() == 3]
    configs = {"lora": {"target_parameters": stacks or None}, "dora": {"use_dora": True}}
    settings = SMALL | {"enable_lora": True, "tensor_parallel_size": num_ranks}
    with LLM(packed, tokenizer=str(twin), **settings) as llm:
        for kind, config in configs.items():
            merged = write_adapter(tmp_path / kind, twin, target_modules=modules, **config)
            expected = twin_logprobs(merged)
            served = served_logprobs(llm, request_for(tmp_path / kind))
            assert served == pytest.approx(expected, abs=2e-4)
            assert served_logprobs(llm, None) != pytest.approx(expected, abs=1e-2)


@pytest.mark.full
def test_sleep_keeps_the_bits_and_floats_are_refused_by_name(twins):
    packed, twin = twins
    cause = "read from a GGUF" if packed.suffix == ".gguf" else "is quantised"
    with LLM(packed, tokenizer=str(twin), max_model_len=128, enable_sleep_mode=True) as llm:
        before = bits(llm)
        with pytest.raises(ValueError, match=cause):
            llm.update_weights(twin)
        for level in (1, 2):
            llm.sleep(level)
            llm.wake_up()
            assert bits(llm) == before


@pytest.mark.full
@pytest.mark.parametrize("scale_type", [torch.uint8, torch.float8_e8m0fnu])
def test_an_update_in_mxfp4(gpt_oss_twins, tmp_path, scale_type):
    folder, _ = gpt_oss_twins
    stored = stored_tensors(folder)
    scales = {name: each for name, each in stored.items() if name.endswith("_scales")}
    doubled = {name: (each + 1).view(scale_type) for name, each in scales.items()}
    changed = save_like(folder, tmp_path / "changed", doubled)
    with LLM(changed, **SMALL) as fresh:
        expected = bits(fresh)
    with LLM(folder, **SMALL) as llm:
        assert bits(llm) != expected
        llm.update_weights(changed)
        assert bits(llm) == expected


@pytest.mark.full
def test_doctor_checks_the_layouts_that_the_model_has(twins):
    packed, _ = twins
    flags = ["--max-model-len=64", "--max-num-seqs=2", "--json"]
    report = json.loads(stoker("doctor", packed, *flags).stdout)
    assert report["ok"]
    assert any(re.search("fp4|iq4", line["case"]) for line in report["ops"])
