"""GGUFs of Qwen3-Next and Qwen3.5, in their old and new forms, without llama.cpp's converter."""

import numpy as np
import pytest

from support.checkpoints import tiny
from support.gguf import by_hand, hybrids
from support.gguf.packed import assert_same_drafts, decoded_tensors, logprobs_on_ranks
from support.gguf.twins import assert_twins, logprobs
from support.gguf.writing import random_blocks, write_gguf
from support.marks import full

KEY_HEADS, PER_KEY, KEY_DIM, VALUE_DIM = 2, 3, 12, 8
METADATA = by_hand.common_metadata(hybrids.config_of("tiny-qwen3-next")) | {
    "block_count": 5,
    "nextn_predict_layers": 1,
    "full_attention_interval": 2,
    "attention.key_length": 16,
    "attention.value_length": 16,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 1e7,
    "rope.dimension_count": 4,
    "ssm.conv_kernel": 4,
    "ssm.group_count": KEY_HEADS,
    "ssm.state_size": KEY_DIM,
    "ssm.time_step_rank": KEY_HEADS * PER_KEY,
    "ssm.inner_size": KEY_HEADS * PER_KEY * VALUE_DIM,
}
EXPERTS = {"expert_count": 8, "expert_used_count": 2, "expert_feed_forward_length": 32}
EXPERTS |= {"expert_shared_feed_forward_length": 32}
QWEN3_5 = {
    "rope.freq_base": 1e4,
    "rope.dimension_count": 8,
    "rope.dimension_sections": [2, 1, 1, 0],
}
RENAMES = {
    r"mtp\.layers\.0": "model.layers.4",
    r"mtp\.fc": "blk.4.nextn.eh_proj",
    r"mtp\.pre_fc_norm_(.)\w+": r"blk.4.nextn.\1norm",
    r"mtp\.norm": "blk.4.nextn.shared_head_norm",
}


def converted(folder, architecture):
    tensors = by_hand.with_gguf_names(by_hand.read_tensors(folder), architecture, RENAMES)
    for name, values in tensors.items():
        if name.endswith("norm.weight") and "ssm_norm" not in name:
            tensors[name] = values + 1
        if "ffn_gate_inp_shexp" in name:
            tensors[name] = values[0]
    return tensors


def fuse(tensors, fused, *modules, axis=0):
    for name in by_hand.in_layers(tensors, f"{modules[-1]}.weight"):
        parts = [tensors.pop(name.replace(modules[-1], module)) for module in modules]
        tensors[name.replace(modules[-1], fused)] = np.concatenate(parts, axis)


def tiled(values, axis=0):
    moved = np.moveaxis(values, axis, 0)
    heads = moved.reshape(KEY_HEADS, PER_KEY, -1).swapaxes(0, 1)
    return np.moveaxis(heads.reshape(moved.shape), 0, axis)


@pytest.fixture(scope="module")
def qwen3_next(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3-next")
    hybrids.write_qwen3_next(folder)
    return folder


def test_the_first_files_keep_transformers_projections(qwen3_next, tmp_path):
    tensors = converted(qwen3_next, "qwen3next")
    assert "blk.0.ssm_in.weight" in tensors
    path = write_gguf(tmp_path / "model.gguf", "qwen3next", METADATA | EXPERTS, tensors)
    assert_twins(path, qwen3_next)


def test_later_files_sort_and_fuse_projections_and_keep_the_mtp_layer(qwen3_next, tmp_path):
    tensors = converted(qwen3_next, "qwen3next")
    for name in by_hand.in_layers(tensors, "ssm_in.weight"):
        by_key_head = tensors.pop(name).reshape(KEY_HEADS, -1, 32)
        fields = np.split(by_key_head, np.cumsum([KEY_DIM, KEY_DIM, PER_KEY * VALUE_DIM]), axis=1)
        *qkv, gate = (field.reshape(-1, 32) for field in fields)
        tensors[name.replace("ssm_in", "attn_qkv")] = np.concatenate(qkv)
        tensors[name.replace("ssm_in", "attn_gate")] = gate
    fuse(tensors, "attn_qkv", "attn_q", "attn_k", "attn_v")
    fuse(tensors, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", axis=1)
    path = write_gguf(tmp_path / "model.gguf", "qwen3next", METADATA | EXPERTS, tensors)
    assert_twins(path, qwen3_next)
    assert_same_drafts(path, qwen3_next)


def test_qwen3_5_tiles_its_value_heads(tmp_path):
    folder = tmp_path / "model"
    tiny.write_hybrid(folder, tiny.qwen3_5("qwen3_5", nested=False), **hybrids.QWEN)
    tensors = converted(folder, "qwen35")
    for name, values in tensors.items():
        module = name.split(".", 2)[-1].split(".")[0]
        if module in ("attn_qkv", "ssm_conv1d"):
            keys, own = np.split(values, [2 * KEY_HEADS * KEY_DIM])
            tensors[name] = np.concatenate([keys, tiled(own)])
        elif module in ("attn_gate", "ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt", "ssm_out"):
            tensors[name] = tiled(values, axis=int(module == "ssm_out"))
    metadata = METADATA | QWEN3_5 | {"block_count": 4, "nextn_predict_layers": 0}
    assert_twins(write_gguf(tmp_path / "old.gguf", "qwen35", metadata, tensors), folder)
    fuse(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate")
    fuse(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    assert_twins(write_gguf(tmp_path / "new.gguf", "qwen35", metadata, tensors), folder)


@pytest.mark.parametrize("type_name", ["Q4_K", *map(full, ["Q8_0", "Q6_K", "IQ4_XS", "NVFP4"])])
def test_tiled_heads_stay_packed_on_one_rank_and_on_two(tmp_path, type_name):
    """A head is half of a super-block, as in the real models, and a rank has three heads."""
    width, inner, num_values = 256, KEY_HEADS * PER_KEY * 128, KEY_HEADS * PER_KEY
    channels = 2 * KEY_HEADS * KEY_DIM + inner
    matrices = {
        "token_embd": (263, width),
        "blk.0.attn_qkv_gate": (channels + inner, width),
        "blk.0.ssm_beta_alpha": (2 * num_values, width),
        "blk.0.ssm_out": (width, inner),
    }
    random = np.random.default_rng(0)
    shapes = {"ssm_conv1d.weight": (channels, 4), "ssm_dt.bias": num_values, "ssm_a": num_values}
    shapes |= {"ssm_norm.weight": 128, "attn_norm.weight": width}
    shapes |= {"post_attention_norm.weight": width, "ffn_down.weight": (width, 48)}
    shapes |= dict.fromkeys(("ffn_gate.weight", "ffn_up.weight"), (48, width))
    floats = {f"blk.0.{name}": random.normal(0, 0.2, shape) for name, shape in shapes.items()}
    floats["blk.0.ssm_a"] = -np.abs(floats["blk.0.ssm_a"])
    floats["output_norm.weight"] = np.ones(width)
    floats = {name: values.astype(np.float32) for name, values in floats.items()}
    packed = {
        f"{name}.weight": random_blocks(type_name, shape, seed, largest=0.5)
        for seed, (name, shape) in enumerate(matrices.items())
    }
    decoded = {name: blocks.decoded() for name, blocks in packed.items()}
    metadata = METADATA | QWEN3_5 | {"block_count": 1, "nextn_predict_layers": 0}
    metadata |= {"embedding_length": width, "ssm.inner_size": inner}
    path = write_gguf(tmp_path / "packed.gguf", "qwen35", metadata, floats | packed)
    expected = logprobs(write_gguf(tmp_path / "floats.gguf", "qwen35", metadata, floats | decoded))

    assert not decoded_tensors(path)
    for layout in ("tp=1", "tp=2"):
        np.testing.assert_allclose(logprobs_on_ranks(path, layout), expected, atol=1e-3)
