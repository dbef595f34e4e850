"""NVFP4, MXFP4 and MXFP8 from OpenAI, ModelOpt and compressed-tensors."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from stoker import LLM
from stoker.contract.errors import StartupError
from stoker.contract.settings import Settings
from stoker.manifest.records import MatrixSpec
from stoker.models.registry import read_config
from stoker.models.resolve import resolve
from stoker.weights.quant_config import read_schemes
from stoker.worker.model.precision import choose_precision
from support.checkpoints.editing import edit_json, edit_tensors
from support.checkpoints.microscaled import MICROSCALED, modelopt, write_gpt_oss
from support.checkpoints.oracle import mean_error_on_prose
from support.checkpoints.quantised import UP_PROJ, quantise_folder, write_quantisable
from support.checkpoints.tiny import load_oracle, write_model
from support.files import SMOL, downloaded
from support.marks import full
from support.worker.declaring import decode_module
from support.worker.in_process import (
    assert_same_logprobs,
    prompt_logprobs,
    reply_scores,
    start_worker,
)
from support.worker.on_triton import start_on_triton
from support.worker.ranks import parallel_settings, ranks_in_threads

WEIGHT = torch.randn(150, 160, generator=torch.Generator().manual_seed(0)) * torch.rand(150, 1)
WIDE_MOE = {"hidden_size": 64, "moe_intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 2}
WIDE_MOE |= {"num_experts": 4, "num_experts_per_tok": 2}


def projections(name):
    return "_proj" in name


@pytest.mark.parametrize("name", MICROSCALED)
def test_a_format_decodes_as_its_oracle_does(tmp_path, monkeypatch, name):
    monkeypatch.setattr("stoker.weights.microscaled._SCALES_PER_RUN", 300)
    stored, want = MICROSCALED[name].pack(WEIGHT)
    layout, got = decode_module(tmp_path, MICROSCALED[name].config, stored, WEIGHT.shape)
    assert layout.kind == ("fp4" if "fp4" in name else "int8" if "int8" in name else "float8")
    np.testing.assert_allclose(got, want, rtol=3e-7 if "nvfp4" in name else 0)
    assert (want - WEIGHT).norm() < 0.2 * WEIGHT.norm()


@pytest.mark.full
@pytest.mark.parametrize("algorithm", ["NVFP4", "W4A8_MXFP4_FP8", "MXFP8"])
def test_a_format_decodes_as_modelopt_does(tmp_path, algorithm):
    library = pytest.importorskip("modelopt.torch.quantization.qtensor")
    if algorithm == "NVFP4":
        levels, scales, overall = library.NVFP4QTensor.quantize(WEIGHT, 16)
        stored = {"weight_scale": scales, "weight_scale_2": overall}
        want = levels.dequantize(scale=scales, double_scale=overall, block_sizes={-1: 16})
    elif algorithm == "MXFP8":
        levels, scales = library.MXFP8QTensor.quantize(WEIGHT)
        stored, want = {"weight_scale": scales}, levels.dequantize(scale=scales)
    else:
        levels, scales = library.MXFP4QTensor.quantize(WEIGHT, 32)
        stored = {"weight_scale": scales.reshape(len(WEIGHT), -1)}
        want = levels.dequantize(scale=scales, block_sizes={-1: 32})
    stored["weight"] = levels._quantized_data
    _, got = decode_module(tmp_path, modelopt(algorithm, None).config, stored, WEIGHT.shape)
    np.testing.assert_allclose(got, want, rtol=3e-7)


@pytest.mark.full
@pytest.mark.parametrize(
    "name, own_name", [("modelopt channel fp8", "fp8_pc_pt"), ("modelopt channel int8", "int8_wo")]
)
def test_levels_by_channel_are_those_that_modelopt_exports(name, own_name):
    library = pytest.importorskip("modelopt.torch.export.quant_utils")
    stored, _ = MICROSCALED[name].pack(WEIGHT)
    levels = library.to_quantized_weight(WEIGHT, stored["weight_scale"], own_name)
    assert levels.dtype == stored["weight"].dtype
    assert torch.equal(levels.float(), stored["weight"].float())


def test_the_smallest_power_of_two_is_not_zero(tmp_path):
    stored = {"weight_packed": torch.full((1, 16), 0x66).byte()}
    stored["weight_scale"] = torch.zeros(1, 1).byte()
    _, got = decode_module(tmp_path, MICROSCALED["mxfp4"].config, stored, (1, 32))
    assert (got == 4 * 2.0**-127).all()


@pytest.mark.parametrize(
    "name, suffix, value, message",
    [
        ("mxfp4", "weight_scale", 255, "holds a scale that is NaN"),
        ("nvfp4", "weight_scale", float("nan"), "holds a scale that is NaN"),
        ("nvfp4", "weight_global_scale", 0, "does not give a finite scale"),
        ("modelopt nvfp4", "weight_scale_2", float("inf"), "does not give a finite scale"),
    ],
)
def test_a_broken_scale_is_named(tmp_path, name, suffix, value, message):
    stored, _ = MICROSCALED[name].pack(WEIGHT)
    stored[suffix] = torch.full(stored[suffix].shape, value).to(stored[suffix].dtype)
    with pytest.raises(StartupError, match=f"layer.{suffix} {message}"):
        decode_module(tmp_path, MICROSCALED[name].config, stored, WEIGHT.shape)


@pytest.mark.parametrize(
    "family, name",
    [
        *(full("qwen3_moe", name) for name in MICROSCALED),
        *(full(family, "modelopt nvfp4") for family in ("llama", "qwen3_next", "glm")),
    ],
)
def test_a_model_matches_its_twin_and_keeps_its_bits(tmp_path, family, name):
    folder = write_quantisable(tmp_path / "packed", family)
    tensors = load_file(folder / "model.safetensors")

    def fits(name):
        is_plain = re.search(r"visual|experts\.1\.|experts\.2\.up_proj", name)
        return not is_plain and tensors[name].shape[1] % 32 == 0

    twin = quantise_folder(folder, MICROSCALED[name], fits)
    assert_same_logprobs(start_worker(folder, dtype="float32"), twin)
    prompt = list(range(3, 70))
    alone = reply_scores(folder, [[prompt]])
    assert (
        reply_scores(folder, [[prompt, prompt[9:], prompt[30:]]], max_num_batched_tokens=13)
        == alone
    )


@pytest.mark.parametrize(
    "name, layout",
    [
        full("modelopt nvfp4", "tp=2"),
        *(full(name, "tp=2 ep") for name in ("nvfp4", "mxfp4", "modelopt fp8")),
        *(full(name, "tp=2") for name in ("mxfp4", "mxfp8", "modelopt fp8")),
        full("nvfp4", "tp=4"),  # A rank then has a single group of an expert's inputs.
    ],
)
def test_ranks_share_dense_layers_and_experts(tmp_path, name, layout):
    write_model(folder := tmp_path / "packed", "qwen3_moe", **WIDE_MOE, num_attention_heads=4)
    twin = quantise_folder(folder, MICROSCALED[name], projections)
    with ranks_in_threads(folder, dtype="float32", **parallel_settings(layout)) as ranks:
        assert_same_logprobs(ranks[0], twin)


@pytest.mark.parametrize(
    "maker, layout",
    [
        ("openai", "tp=2"),
        *(full("openai", layout) for layout in ("", "tp=2 ep", "backend=torch")),
        *(full("modelopt", layout) for layout in ("", "tp=2", "tp=2 ep")),
    ],
)
def test_the_experts_of_gpt_oss_stay_packed_and_match_their_twin(tmp_path, maker, layout):
    twin = write_gpt_oss(folder := tmp_path / "packed", maker)
    settings = parallel_settings(layout)
    with ranks_in_threads(folder, dtype="float32", **settings) as ranks:
        assert_same_logprobs(ranks[0], twin)
        matrices = ranks[0].declaration.manifest.local(MatrixSpec)
    held = sum(each.nbytes for each in matrices if each.role == "expert")
    weights = 2 * 6 * 3 * 96 * 64 / len(ranks)
    assert 4 < 8 * held / weights < 6.1


@pytest.mark.parametrize("name", ["nvfp4", full("mxfp4"), full("mxfp8")])
def test_stacks_that_are_modules_have_compressed_tensors_names(tmp_path, name):
    folder = tmp_path / "packed"
    write_model(folder, "granitemoe", hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    twin = shutil.copytree(folder, tmp_path / "twin")
    for own, stack in load_file(folder / "model.safetensors").items():
        if stack.dim() == 3:
            experts, decoded = zip(*map(MICROSCALED[name].pack, stack), strict=True)
            stem = own.removesuffix("weight")
            stored = {
                stem + key: torch.stack([each[key] for each in experts]) for key in experts[0]
            }
            edit_tensors(folder, {own: None} | stored)
            edit_tensors(twin, {own: torch.stack(decoded)})
    edit_json(folder / "config.json", quantization_config=MICROSCALED[name].config)
    assert_same_logprobs(start_worker(folder, dtype="float32"), twin)


def test_modelopts_own_file_may_give_each_module_its_format(tmp_path):
    folder = write_quantisable(tmp_path / "packed", "llama")
    twin, layers = shutil.copytree(folder, tmp_path / "twin"), {}
    for name, weight in load_file(folder / "model.safetensors").items():
        kinds = {"mlp.": "nvfp4", "lm_head": "nvfp4", "q_proj": "fp8", "v_proj": "mxfp8"}
        if kind := next((kind for part, kind in kinds.items() if part in name), None):
            form, module = MICROSCALED[f"modelopt {kind}"], name.removesuffix(".weight")
            stored, decoded = form.pack(weight)
            edit_tensors(folder, {f"{module}.{key}": each for key, each in stored.items()})
            edit_tensors(twin, {name: decoded.contiguous()})
            layers[module] = {"quant_algo": form.config["quant_algo"]}
    stated = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": None, "group_size": None}
    text = json.dumps({"producer": {}, "quantization": stated | {"quantized_layers": layers}})
    (folder / "hf_quant_config.json").write_text(text, encoding="utf-8-sig")
    with ranks_in_threads(folder, dtype="float32", quantization="modelopt_mixed") as ranks:
        assert_same_logprobs(ranks[0], twin)

    def formats(stated):
        edit_json(folder / "config.json", quantization_config=stated)
        files = resolve(Settings(model=str(folder)), needs_tokenizer=False)
        return {scheme.format for scheme in read_config(files).schemes}

    assert formats(modelopt("MIXED_PRECISION", None).config) == {"nvfp4", "float8", "mxfp8"}
    assert formats({"quant_algo": "FP8", "quant_library": "modelopt"}) == {"float8"}
    edit_json(folder / "config.json", quantization_config=None)
    edit_tensors(folder, {f"{UP_PROJ}.weight_scale_2": None})
    with (
        pytest.raises(StartupError, match=f"missing: {UP_PROJ}.weight_scale_2$"),
        ranks_in_threads(folder),
    ):
        pass


@pytest.mark.parametrize("text", ['{"quantization": {"quant_algo": "NVFP4_AWQ"}}', '{"a": 1}', "{"])
def test_a_leftover_modelopt_file_beside_floats_is_ignored(tmp_path, caplog, text):
    write_model(tmp_path, "llama")
    (tmp_path / "hf_quant_config.json").write_text(text)
    files = resolve(Settings(model=str(tmp_path)), needs_tokenizer=False)
    assert not read_config(files).schemes
    assert "Ignoring hf_quant_config.json" in caplog.text


@pytest.mark.parametrize(
    "stated, message",
    [
        ({"quant_algo": "NVFP4_AWQ"}, "quant_algo 'NVFP4_AWQ' is not supported; these are: NVFP4"),
        ({"quant_algo": "MIXED_PRECISION"}, "needs quantized_layers"),
        ({"quant_algo": "NVFP4", "group_size": -16}, "nvfp4 in groups of -16"),
        ({"quant_algo": "NVFP4", "group_size": 24}, "nvfp4 in groups of 24"),
        ({"quant_algo": ["NVFP4"]}, "quant_algo"),
    ],
)
def test_a_modelopt_config_that_cannot_be_served(stated, message):
    with pytest.raises(StartupError, match=message):
        read_schemes({"quant_method": "modelopt"} | stated)


@pytest.mark.parametrize(
    "stated, accepted",
    [
        (MICROSCALED["modelopt nvfp4"].config, "modelopt modelopt_fp4 modelopt_mixed"),
        (MICROSCALED["modelopt mxfp8"].config, "modelopt_mxfp8 mxfp8"),
        (MICROSCALED["nvfp4"].config, "compressed-tensors"),
        ({"quant_method": "mxfp4"}, "mxfp4 gpt_oss_mxfp4"),
        ({"quant_method": "auto-round"}, "inc auto-round auto_round auto_gptq moe_wna16"),
        ({"quant_method": "fp8"}, "fp8"),
    ],
)
def test_vllms_names_for_a_checkpoints_method_round_nothing(tiny, stated, accepted):
    config = read_config(tiny)
    config.schemes = read_schemes(stated)
    for name in accepted.split():
        assert choose_precision(Settings(model="", quantization=name), config, {}).round_to is None
    with pytest.raises(StartupError, match=r"awq does not match the checkpoint.* use int8 or int4"):
        choose_precision(Settings(model="", quantization="auto_awq"), config, {})


@pytest.mark.full
@pytest.mark.parametrize("maker", ["openai", "modelopt"])
def test_gpt_oss_on_triton(tmp_path, maker):
    twin = write_gpt_oss(folder := tmp_path / "packed", maker)
    want = prompt_logprobs(start_worker(twin, dtype="float32"), 5)
    assert prompt_logprobs(start_on_triton(folder)[0], 5) == pytest.approx(want, abs=2e-4)


@pytest.mark.full
def test_a_real_model_in_nvfp4_matches_its_twin_with_rounded_activations(tmp_path):
    folder = shutil.copytree(downloaded(SMOL), tmp_path / "packed")
    twin = quantise_folder(folder, MICROSCALED["modelopt nvfp4"], projections)
    with LLM(folder, quantization="modelopt_fp4") as llm:
        error = mean_error_on_prose(llm, load_oracle(twin), folder, "NVFP4 SmolLM2", new_tokens=8)
    assert error < 0.06
