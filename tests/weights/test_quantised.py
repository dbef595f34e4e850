"""Whole quantised checkpoints against transformers on their unpacked twins."""

import itertools
import json
import random
import re
import shutil
import time

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

from stoker import LLM
from stoker.contract.errors import StartupError
from stoker.contract.settings import Settings
from stoker.parallel.sharding import Sharding
from stoker.weights.checkpoint import StoredTensor
from stoker.weights.quant_config import read_schemes
from stoker.weights.store import WeightStore
from stoker.worker.loop import Worker
from stoker.worker.model.rank_model import declare_model, declare_mtp
from support.checkpoints import real_layout
from support.checkpoints.editing import edit_json, edit_tensors
from support.checkpoints.oracle import by_cpu, logprob_errors, mean_error_on_prose, prose_tokens
from support.checkpoints.quantised import (
    FORMATS,
    QUANTISABLE_SIZES,
    UP_PROJ,
    quantise_folder,
    write_quantisable,
    write_sparse_shards,
)
from support.checkpoints.tiny import load_oracle, write_model
from support.files import CONFIGS, SMOL, downloaded, outside_file
from support.http.server import serve
from support.marks import full
from support.worker.declaring import read_checkpoint
from support.worker.in_process import reply_scores

PROMPT = random.Random(0).choices(range(250), k=90)


def most_modules(name):
    """Leaves some plain, among them single experts and halves of fused matrices."""
    plain = r"embed_tokens|visual|experts\.1\.|experts\.2\.up_proj|layers\.1\.self_attn\.k_proj"
    return not re.search(plain, name)


KINDS = ["int4 with zeros", "int8", "block fp8", "gptq reordered", "exl3"]


@pytest.mark.parametrize(
    "family, name",
    [
        *itertools.product(["qwen3_moe"], FORMATS),
        *itertools.product(["qwen2", "qwen3_next", "glm"], KINDS),
    ],
)
def test_a_format_matches_its_twin_and_keeps_its_bits(tmp_path, family, name):
    folder = write_quantisable(tmp_path / "packed", family)
    twin = quantise_folder(folder, FORMATS[name], most_modules)
    got, want = (reply_scores(each, [[PROMPT]], dtype="float32") for each in (folder, twin))
    assert [s.logprob for s in got] == pytest.approx([s.logprob for s in want], abs=2e-4)

    alone = reply_scores(folder, [[PROMPT]], enable_prefix_caching=False)
    crowd = [PROMPT, *(PROMPT[n:] for n in range(60, 90, 3))]
    assert len(alone) == 6
    assert reply_scores(folder, [crowd], max_num_batched_tokens=13) == alone
    assert reply_scores(folder, [[PROMPT], crowd]) == alone


@pytest.mark.parametrize("name", ["fp8 by channel", "fp8 by tensor", "block fp8", "int8"])
@pytest.mark.parametrize("original", [True, False])
def test_stacked_experts_match_their_twin(tmp_path, name, original):
    folder, sizes = tmp_path / "packed", {"num_local_experts": 3, "num_experts_per_tok": 2}
    write_model(
        folder, "granitemoe", **QUANTISABLE_SIZES, **sizes, save={"save_original_format": original}
    )
    twin, packed, unpacked = shutil.copytree(folder, tmp_path / "twin"), {}, {}
    for key, weight in load_file(folder / "model.safetensors").items():
        if weight.dim() == 3:
            stored, decoded = zip(*map(FORMATS[name].pack, weight), strict=True)
            unpacked[key] = torch.stack(decoded)
            for suffix in stored[0]:
                packed[key + suffix[len("weight") :]] = torch.stack([e[suffix] for e in stored])
    assert len(unpacked) == 4
    edit_tensors(folder, packed)
    edit_tensors(twin, unpacked)
    edit_json(folder / "config.json", quantization_config=FORMATS[name].config)
    got, want = (reply_scores(each, [[PROMPT]], dtype="float32") for each in (folder, twin))
    assert [s.logprob for s in got] == pytest.approx([s.logprob for s in want], abs=2e-4)


def test_glm_as_exllamav3_arranges_it(tmp_path):
    """The pooling tensors are in a file that no index names, and the tower's qkv is split."""
    folder = write_quantisable(tmp_path / "glm", "glm")
    want, stored = reply_scores(folder, [[PROMPT]]), load_file(folder / "model.safetensors")
    pooling = {name: tensor for name, tensor in stored.items() if "index_kpool" in name}
    split = {
        name.replace(".qkv.", f".{each}_proj."): third
        for name, tensor in stored.items()
        if ".attn.qkv." in name
        for each, third in zip("qkv", tensor.chunk(3), strict=True)
    }
    assert pooling and split
    save_file(pooling, folder / "kpool_aux.safetensors")
    edit_tensors(folder, dict.fromkeys(pooling) | split)
    assert reply_scores(folder, [[PROMPT]]) == want


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_quantised_table_and_head_match_transformers(tmp_path, backend):
    folder = write_quantisable(tmp_path / "packed", "llama")
    twin = quantise_folder(folder, FORMATS["int4 with zeros"], lambda name: True)
    with LLM(folder, dtype="float32", backend=backend, quantization="compressed-tensors") as llm:
        assert torch.cat(logprob_errors(llm, load_oracle(twin), PROMPT, 9)).max() < 1e-4


@pytest.mark.full
def test_a_real_model_packed_by_compressed_tensors_serves_and_matches_its_twin(tmp_path):
    folder = shutil.copytree(downloaded(SMOL), tmp_path / "packed")
    twin = quantise_folder(folder, FORMATS["int4 with zeros"], lambda name: "layers" in name)
    oracle = load_oracle(twin)
    for dtype, bound in (("float32", 1e-4), ("auto", 0.06)):
        with LLM(folder, dtype=dtype) as llm:
            assert mean_error_on_prose(llm, oracle, folder, f"packed SmolLM2, {dtype}") < bound
    with serve(folder) as server:
        asked = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.post("/v1/chat/completions", messages=asked, temperature=0, max_tokens=16)
    assert "Paris" in reply["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    "name, pack, bound, caches",
    [
        full("small-qwen3-next", real_layout.int4, 0.09, ["auto", "fp8"]),
        full("small-glm5-next", real_layout.int4, by_cpu(exact=0.12, rounded=0.19), ["auto"]),
        ("small-glm5-next", real_layout.exl3, 0.19, ["auto", "fp8_ds_mla"]),
    ],
)
def test_small_quantised_hybrids_are_close_to_transformers(tmp_path, name, pack, bound, caches):
    downloaded(SMOL)
    torch.manual_seed(0)
    real_layout.build(CONFIGS / f"{name}.json", tmp_path)
    real_layout.pack_experts(tmp_path, pack)
    oracle = load_oracle(tmp_path / "unpacked")
    runs = [({"kv_cache_dtype": cache}, bound) for cache in caches] + [({"dtype": "float32"}, 1e-4)]
    for settings, most in runs:
        with LLM(tmp_path, **settings) as llm:
            label = f"{name}, {pack.__name__}, {settings}"
            assert mean_error_on_prose(llm, oracle, tmp_path, label) < most


@pytest.mark.parametrize("kind, size, bound", [full("int8", 0.56, 0.06), ("int4", 0.33, 0.5)])
def test_rounding_a_real_model_while_it_loads(kind, size, bound):
    folder = downloaded(SMOL)
    with LLM(folder, quantization=kind) as llm:
        in_prompt, _ = logprob_errors(
            llm, load_oracle(folder), prose_tokens(folder), 1, alternatives=0
        )
        weight_bytes = llm._engine.capacity.weight_bytes
    assert weight_bytes < size * (folder / "model.safetensors").stat().st_size
    print(f"SmolLM2 rounded to {kind}: mean error {in_prompt.mean():.5f} on prose")
    assert in_prompt.mean() < bound


@pytest.mark.full
def test_the_real_exl3_checkpoint_is_accounted_for_from_its_headers(tmp_path, monkeypatch):
    real = "reference/configs/glm-5.3-flash-exl3-4bpw"
    shutil.copyfile(outside_file(f"{real}.config.json"), tmp_path / "config.json")
    write_sparse_shards(tmp_path, json.loads(outside_file(f"{real}.tensors.json").read_text()))
    for reader in ("rows", "array", "equals"):
        monkeypatch.delattr(StoredTensor, reader)

    began = time.perf_counter()
    config, source, _ = read_checkpoint(tmp_path)
    stored = source.tensors
    model = declare_model(config, WeightStore(source, "bfloat16"), fp8_cache=True)
    assert model.tower
    model.check()
    print(f"checked {len(stored)} tensors in {time.perf_counter() - began:.1f} s")
    assert len(stored) == 150_226
    kept = sum(tensor.size for name, tensor in stored.items() if ".layers.45." not in name)
    assert kept < model.manifest.weight_bytes < 1.01 * kept
    assert model.manifest.page_bytes == 16 * 11 * (528 + 64)

    mtp = declare_mtp(model, Sharding())
    mtp.check()
    expected = mtp.store.expectations(mtp.manifest).tensors
    unread = {name for name in stored if ".layers.45." in name} - expected.keys()
    assert {name.rpartition(".")[2] for name in unread} == {"mcg"}

    del stored["model.language_model.layers.44.mlp.experts.287.up_proj.svh"]
    with pytest.raises(StartupError, match=r"missing: \S*44\.mlp\.experts\.287\.up_proj\.svh$"):
        model.check()


def group(**weights):
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return config | {"config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    "config, cause",
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes.*not supported"),
        ({"bits": 4}, "quant_method"),
        ("awq", "Expected `object`"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "gptq", "bits": 9}, "9-bit gptq"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        (group(num_bits=6, type="float", group_size=32), "6-bit 'float'"),
        (group(num_bits=4, group_size=12), "group size of 12"),
        (group(num_bits=4) | {"format": "marlin-24"}, "marlin-24"),
        (group(num_bits=4) | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (group(num_bits=4) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
    ],
)
def test_an_unsupported_scheme_is_named(config, cause):
    with pytest.raises(StartupError, match=cause):
        read_schemes(config)


@pytest.mark.parametrize(
    "name, changes, cause",
    [
        ("int4", {"weight_scale": None}, f"missing: {UP_PROJ}.weight_scale"),
        ("int4", {"weight_scale": torch.ones(96, 4)}, f"wrong shape: {UP_PROJ}.weight_scale"),
        ("int4", {"weight_scale": torch.ones(96, 2, 2)}, f"wrong shape: {UP_PROJ}.weight_scale"),
        ("int4", {"weight_packed": torch.ones(96, 8)}, f"wrong type: {UP_PROJ}.weight_packed"),
        (
            "int4",
            {"weight_global_scale": torch.ones(1)},
            f"not used.*{UP_PROJ}.weight_global_scale",
        ),
        ("int4", {"weight": torch.ones(96, 64)}, f"not used.*{UP_PROJ}.weight_packed"),
        ("int4 with zeros", {"weight_zero_point": None}, f"missing: {UP_PROJ}.weight_zero_point"),
        ("block fp8", {"weight_scale_inv": None}, f"missing: {UP_PROJ}.weight_scale_inv"),
        ("awq", {"qweight": torch.ones(8, 96).int()}, f"wrong shape: {UP_PROJ}.qweight"),
        ("gptq reordered", {"g_idx": None}, f"missing: {UP_PROJ}.g_idx"),
        ("exl3", {"trellis": torch.ones(8, 8, 72).short()}, f"wrong shape: {UP_PROJ}.trellis"),
        ("exl3", {"mul1": torch.ones(1).int()}, f"not used.*{UP_PROJ}.mul1"),
    ],
)
def test_a_faulty_module_is_named_before_loading(tmp_path, name, changes, cause):
    folder, told = write_quantisable(tmp_path / "packed", "llama"), []
    quantise_folder(folder, FORMATS[name], most_modules)
    edit_tensors(folder, {f"{UP_PROJ}.{suffix}": tensor for suffix, tensor in changes.items()})
    with pytest.raises(StartupError, match=cause):
        Worker.alone(Settings(model=""), folder, told.append)
    assert not told


@pytest.mark.parametrize(
    "symmetric, asymmetric",
    [
        (["Linear"], ["re:.*mlp.*"]),
        (["re:.*self_attn"], ["Linear"]),
        (["re:.*proj"], [f"model.layers.{n}.mlp.up_proj" for n in range(2)]),
    ],
)
def test_a_missing_zero_point_is_not_taken_for_a_symmetric_group(tmp_path, symmetric, asymmetric):
    folder, groups = write_quantisable(tmp_path / "packed", "llama"), {}
    for name, part, targets in (
        ("int4", "self_attn", symmetric),
        ("int4 with zeros", "up_proj", asymmetric),
    ):
        shutil.rmtree(quantise_folder(folder, FORMATS[name], re.compile(part).search))
        groups[name] = FORMATS[name].config["config_groups"]["group_0"] | {"targets": targets}
    config = FORMATS["int4"].config | {"config_groups": groups}
    edit_json(folder / "config.json", quantization_config=config)
    assert len(reply_scores(folder, [[PROMPT]])) == 6
    edit_tensors(folder, {f"{UP_PROJ}.weight_zero_point": None})
    with pytest.raises(StartupError, match=f"missing: {UP_PROJ}.weight_zero_point$"):
        reply_scores(folder, [[PROMPT]])


def test_exl3_biases_may_be_padded(tmp_path):
    write_model(
        folder := tmp_path / "packed", **QUANTISABLE_SIZES, attention_bias=True, mlp_bias=True
    )
    quantise_folder(folder, FORMATS["exl3"], most_modules)
    want, stored = reply_scores(folder, [[PROMPT]]), load_file(folder / "model.safetensors")
    biases = [name for name in stored if name.replace("bias", "trellis") in stored.keys() - {name}]
    assert len(biases) == 13
    edit_tensors(folder, {n: pad(stored[n], (0, -len(stored[n]) % 128), value=9) for n in biases})
    assert reply_scores(folder, [[PROMPT]]) == want


def test_uneven_groups_are_refused(tmp_path):
    folder = write_quantisable(tmp_path / "packed", "llama")
    quantise_folder(folder, FORMATS["gptq reordered"], most_modules)
    edit_tensors(folder, {f"{UP_PROJ}.g_idx": torch.zeros(64).int()})
    with pytest.raises(ValueError, match=f"{UP_PROJ}.g_idx does not make groups of 32"):
        LLM(folder)


def test_a_gptq_bias_that_the_model_lacks_is_skipped_only_if_it_is_zero(tmp_path):
    folder = write_quantisable(tmp_path / "packed", "llama")
    quantise_folder(folder, FORMATS["gptq"], most_modules)
    want = reply_scores(folder, [[PROMPT]])
    edit_tensors(folder, {f"{UP_PROJ}.bias": torch.zeros(96)})
    assert reply_scores(folder, [[PROMPT]]) == want
    edit_tensors(folder, {f"{UP_PROJ}.bias": torch.ones(96)})
    with pytest.raises(StartupError, match=f"{UP_PROJ}.bias is not zero"):
        reply_scores(folder, [[PROMPT]])


def test_tensors_decide_and_not_the_lists(tmp_path):
    folder = write_quantisable(tmp_path / "packed", "llama")
    quantise_folder(folder, FORMATS["int4"], most_modules)
    want, config = reply_scores(folder, [[PROMPT]]), FORMATS["int4"].config
    groups = {"other": {"targets": ["Linear"], "weights": {"num_bits": 8}}} | config[
        "config_groups"
    ]
    config = config | {
        "ignore": [UP_PROJ],
        "config_groups": groups,
        "quant_method": "Compressed-Tensors",
    }
    edit_json(folder / "config.json", quantization_config=config)
    calibration = [f"{UP_PROJ}.input_scale", "model.layers.0.self_attn.k_scale"]
    edit_tensors(folder, dict.fromkeys(calibration, torch.ones(1)))
    assert f"{UP_PROJ}.weight_packed" in load_file(folder / "model.safetensors")
    assert reply_scores(folder, [[PROMPT]]) == want


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"quantization": "awq_marlin"}, "awq does not match the checkpoint"),
        ({"quantization": "int3"}, "--quantization must be one of"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "--kv-cache-dtype must be one of"),
        ({"kv_cache_dtype": "fp8_ds_mla"}, "use --kv-cache-dtype fp8"),
        ({"kv_cache_dtype": "float16"}, "needs --dtype float16"),
    ],
)
def test_a_setting_that_does_not_fit_the_model(tiny, settings, cause):
    with pytest.raises(ValueError, match=cause):
        LLM(tiny, **settings)
