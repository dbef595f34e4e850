"""The scales that a checkpoint stores for an FP8 cache."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from stoker.contract.errors import StartupError
from support.checkpoints.editing import edit_json, edit_tensors
from support.checkpoints.families import FAMILIES, write_family
from support.checkpoints.tiny import write_model
from support.marks import full
from support.worker.in_process import prompt_logprobs, start_worker
from support.worker.on_triton import start_on_triton
from support.worker.ranks import parallel_settings, ranks_in_threads

FP8 = {"dtype": "float32", "kv_cache_dtype": "fp8"}
KEYS = 2.0**12  # far past FP8's largest value
VALUES = 2.0**-14  # and far below its smallest


def write_out_of_range(folder, names, per_head=False):
    """Writes a model that equals its returned twin, but for keys and values out of FP8's range.

    Powers of two change no rounding, so with the stored scales both caches are the same.
    """
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    write_model(folder, **sizes, num_hidden_layers=2, attention_bias=True)
    twin = shutil.copytree(folder, folder.with_name("twin"))
    heads = torch.tensor([1.0, 4.0 if per_head else 1.0])
    keys, values = KEYS * heads, VALUES / heads
    factors = {
        "q_proj": 1 / keys.repeat_interleave(32),
        "k_proj": keys.repeat_interleave(16),
        "v_proj": values.repeat_interleave(16),
    }
    changes = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if (module := name.split(".")[-2]) in factors:
            changes[name] = tensor * factors[module].view(-1, *[1] * (tensor.dim() - 1))
        elif name.endswith("o_proj.weight"):
            changes[name] = tensor / values.repeat_interleave(32)
            for own, scales in zip(names, (keys, values), strict=True):
                stored = scales.view(2, 1, 1) if per_head else scales[0]
                changes[name.replace("o_proj.weight", own)] = stored
    edit_tensors(folder, changes)
    return twin


@pytest.mark.parametrize(
    "names, per_head, layout",
    [
        (("k_proj.k_scale", "v_proj.v_scale"), False, ""),
        (("k_scale", "v_scale"), True, "tp=2"),
        full(("k_scale", "v_scale"), True, "tp=4 dcp=2"),
        full(("k_scale", "v_scale"), True, "backend=torch"),
    ],
)
def test_scales_bring_keys_and_values_into_range(tmp_path, names, per_head, layout):
    twin = write_out_of_range(folder := tmp_path / "scaled", names, per_head)
    with ranks_in_threads(folder, **FP8, **parallel_settings(layout)) as ranks:
        got = prompt_logprobs(ranks[0])
    with ranks_in_threads(twin, **FP8, **parallel_settings(layout)) as ranks:
        assert got == pytest.approx(prompt_logprobs(ranks[0]), abs=1e-5)


@pytest.mark.full
def test_scales_are_used_on_triton(tmp_path):
    twin = write_out_of_range(folder := tmp_path / "scaled", ("k_scale", "v_scale"), per_head=True)
    got, want = (prompt_logprobs(start_on_triton(each, **FP8)[0], 9) for each in (folder, twin))
    assert got == pytest.approx(want, abs=1e-5)


@pytest.mark.full
@pytest.mark.parametrize("word", ["qwen3", "gemma4", "nemotron", "mimo", "olmo2"])
def test_scales_that_only_shift_exponents_change_little_in_any_attention(tmp_path, word):
    """These have norms of keys, shared caches, narrower values and other names for the layer."""
    family = min((each for each in FAMILIES if word in each.name), key=lambda each: len(each.name))
    write_family(tmp_path, family)
    want = prompt_logprobs(start_worker(tmp_path, **FP8))
    names = [name for name in load_file(tmp_path / "model.safetensors") if "visi" not in name]
    layers = [found[1] for name in names if (found := re.fullmatch(r"(.*)\.q_proj\.weight", name))]

    def with_scales(keys, values):
        scales = {"k_proj.k_scale": keys, "v_proj.v_scale": values}
        stored = {f"{a}.{b}": torch.tensor(scales[b]) for a in layers for b in scales}
        edit_tensors(tmp_path, stored)
        return prompt_logprobs(start_worker(tmp_path, **FP8))

    def distance(got):
        return (torch.tensor(got) - torch.tensor(want)).abs().median()

    assert 10 * distance(with_scales(0.5, 0.25)) < distance(with_scales(1e-4, 1e-4)) > 0.1


def test_scales_that_do_not_serve_an_fp8_cache_are_left_out(tmp_path):
    write_model(tmp_path, num_hidden_layers=1)
    want = prompt_logprobs(start_worker(tmp_path, **FP8))
    layer = "model.layers.0.self_attn"
    edit_tensors(tmp_path, {f"{layer}.k_scale": torch.zeros(1), f"{layer}.v_scale": -torch.ones(1)})
    assert prompt_logprobs(start_worker(tmp_path, **FP8)) == pytest.approx(want, abs=1e-5)

    bias = f"{layer}.k_proj.k_bias"
    edit_tensors(tmp_path, {f"{layer}.k_scale": torch.tensor(1e-6), bias: torch.ones(1)})
    assert prompt_logprobs(start_worker(tmp_path, **FP8)) == want

    edit_tensors(tmp_path, {bias: None, f"{layer}.k_scale": torch.full((7,), 1e-6)})
    with pytest.raises(StartupError, match=f"{layer}.k_scale has 7 scales"):
        start_worker(tmp_path, **FP8)
    stated = {"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "NVFP4"}
    edit_json(tmp_path / "config.json", quantization_config=stated)
    assert prompt_logprobs(start_worker(tmp_path, **FP8)) == want
