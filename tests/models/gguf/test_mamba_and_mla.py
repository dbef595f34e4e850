"""GGUFs of the families with Mamba-2, short convolutions or MLA, without llama.cpp's converter."""

import numpy as np
import pytest

from stoker.contract.errors import StartupError
from stoker.models.gguf.registry import find_family
from stoker.weights.gguf.container import open_gguf
from support.checkpoints import tiny
from support.gguf import by_hand, hybrids
from support.gguf.packed import assert_same_drafts
from support.gguf.twins import assert_twins
from support.gguf.writing import write_gguf

MLA = by_hand.common_metadata(hybrids.config_of("tiny-deepseek-v3")) | {
    "attention.layer_norm_rms_epsilon": 0.003,
    "attention.q_lora_rank": 22,
    "attention.kv_lora_rank": 20,
    "attention.key_length": 16,
    "attention.value_length": 14,
    "rope.dimension_count": 6,
    "leading_dense_block_count": 1,
    "expert_count": 12,
    "expert_used_count": 3,
    "expert_shared_count": 2,
    "expert_feed_forward_length": 20,
    "expert_weights_scale": 1.7,
    "expert_weights_norm": True,
}
DEEPSEEK = MLA | {
    "rope.freq_base": 300.0,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 16.0,
    "rope.scaling.original_context_length": 64,
    "rope.scaling.yarn_beta_fast": 8.0,
    "rope.scaling.yarn_log_multiplier": 0.07,
    "expert_gating_func": 2,
    "expert_group_count": 3,
    "expert_group_used_count": 2,
}
GLM_DSA = MLA | {
    "block_count": 5,
    "nextn_predict_layers": 1,
    "rope.freq_base": 500.0,
    "attention.head_count_kv": 1,
    "attention.key_length": 26,
    "attention.value_length": 20,
    "attention.key_length_mla": 16,
    "attention.value_length_mla": 14,
    "attention.indexer.head_count": 29,
    "attention.indexer.key_length": 10,
    "attention.indexer.top_k": 23,
}


def as_mamba_is_converted(tensors, *, groups, head_dim):
    for name, values in tensors.items():
        if name.endswith(("ssm_a", "ssm_d")):
            tensors[name] = values[:, None]
        elif name.endswith("ssm_norm.weight"):
            tensors[name] = values.reshape(groups, -1)
        elif name.endswith(("attn_q.weight", "attn_k.weight")):
            tensors[name] = by_hand.paired(values, head_dim)


def split_up_projections(tensors):
    """Returns the keys' halves transposed, and the values' halves, each as a stack of heads."""
    halves = {}
    for name in by_hand.in_layers(tensors, "attn_kv_b.weight"):
        keys, values = np.split(tensors[name].reshape(4, -1, 20), [10], axis=1)
        halves[name.replace("kv_b", "k_b")] = keys.swapaxes(1, 2)
        halves[name.replace("kv_b", "v_b")] = values
    return halves


def test_nemotron_h_with_latent_experts_and_an_mtp_layer(tmp_path):
    folder = tmp_path / "model"
    hybrids.write_nemotron_h_moe(folder)
    renames = {
        r"mtp\.layers\.0\.(eh_proj|enorm|hnorm)": r"blk.5.nextn.\1",
        r"mtp\.layers\.1\.norm": "blk.5.post_attention_norm",
        r"mtp\.layers\.1\.final_layernorm": "blk.5.nextn.shared_head_norm",
        r"mtp\.layers\.\d": "backbone.layers.5",
        r"backbone(.*)\.mixer\.experts": r"model\1.mlp.experts",
    }
    tensors = by_hand.with_gguf_names(by_hand.read_tensors(folder), "nemotron_h_moe", renames)
    as_mamba_is_converted(tensors, groups=2, head_dim=12)
    config = hybrids.config_of("tiny-nemotron-h") | {"num_hidden_layers": 6}
    metadata = by_hand.common_metadata(config) | {
        "nextn_predict_layers": 1,
        "feed_forward_length": [0, 28, 0, 0, 28, 28],
        "attention.head_count_kv": [0, 0, 2, 0, 0, 2],
        "attention.key_length": 12,
        "attention.layer_norm_epsilon": 0.001,
        **{"ssm.conv_kernel": 3, "ssm.state_size": 19, "ssm.group_count": 2},
        **{"ssm.inner_size": 64, "ssm.time_step_rank": 4},
        **{"expert_count": 12, "expert_used_count": 3, "moe_latent_size": 20},
        **{"expert_group_count": 3, "expert_group_used_count": 2},
        **{"expert_feed_forward_length": 28, "expert_shared_feed_forward_length": 36},
        **{"expert_weights_norm": True, "expert_weights_scale": 2.5},
    }
    path = write_gguf(tmp_path / "model.gguf", "nemotron_h_moe", metadata, tensors)
    assert_twins(path, folder)
    assert_same_drafts(path, folder)

    metadata["expert_used_count"] = [0, 3, 0, 0, 2, 3]
    puzzle = write_gguf(tmp_path / "puzzle.gguf", "nemotron_h_moe", metadata, tensors)
    with pytest.raises(StartupError, match="experts that differ by layer"):
        find_family(open_gguf(puzzle)).config()


def test_granite_with_mamba_and_experts(tmp_path):
    folder = tmp_path / "model"
    hybrids.write_granite(folder)
    stored = by_hand.read_tensors(folder)
    for name in [name for name in stored if "input_linear" in name]:
        kind = "shexp" if "shared_mlp" in name else "exps"
        for module, half in zip(("gate", "up"), np.split(stored.pop(name), 2, -2), strict=True):
            stored[f"blk.{name.split('.')[2]}.ffn_{module}_{kind}.weight"] = half
    tensors = by_hand.with_gguf_names(stored, "granitehybrid")
    as_mamba_is_converted(tensors, groups=1, head_dim=10)
    metadata = by_hand.common_metadata(hybrids.config_of("tiny-granite-4")) | {
        "attention.head_count_kv": [0, 2, 0],
        "attention.layer_norm_rms_epsilon": 0.001,
        "rope.scaling.finetuned": False,
        **{"attention.scale": 0.2, "embedding_scale": 3.0},
        **{"residual_scale": 0.7, "logit_scale": 2.0},
        **{"ssm.conv_kernel": 4, "ssm.state_size": 11, "ssm.group_count": 1},
        **{"ssm.inner_size": 120, "ssm.time_step_rank": 4},
        **{"expert_count": 5, "expert_used_count": 2, "expert_shared_feed_forward_length": 44},
    }
    assert_twins(write_gguf(tmp_path / "model.gguf", "granitehybrid", metadata, tensors), folder)


def test_lfm2_with_experts(tmp_path):
    folder = tmp_path / "model"
    hybrids.write_lfm2_moe(folder)
    renames = {r"model\.(layers.*\.experts)": r"\1"}
    tensors = by_hand.with_gguf_names(by_hand.read_tensors(folder), "lfm2moe", renames)
    metadata = by_hand.common_metadata(hybrids.config_of("tiny-lfm2-moe")) | {
        "attention.head_count_kv": [0, 2, 0],
        "attention.layer_norm_rms_epsilon": 0.001,
        **{"rope.freq_base": 500.0, "shortconv.l_cache": 3, "leading_dense_block_count": 1},
        **{"expert_count": 7, "expert_used_count": 3, "expert_feed_forward_length": 28},
    }
    assert_twins(write_gguf(tmp_path / "model.gguf", "lfm2moe", metadata, tensors), folder)


def test_deepseek_from_before_its_up_projection_was_split(tmp_path):
    folder = tmp_path / "model"
    hybrids.write_deepseek_v3(folder)
    tensors = by_hand.with_gguf_names(by_hand.read_tensors(folder), "deepseek2")
    assert_twins(write_gguf(tmp_path / "whole.gguf", "deepseek2", DEEPSEEK, tensors), folder)

    # ik_llama.cpp's converter adds the halves as plain matrices.
    halves = split_up_projections(tensors)
    tensors |= {name: half.reshape(-1, half.shape[-1]) for name, half in halves.items()}
    assert_twins(write_gguf(tmp_path / "both.gguf", "deepseek2", DEEPSEEK, tensors), folder)

    tensors = {name: values for name, values in tensors.items() if "exp_probs_b" not in name}
    softmax = DEEPSEEK | {"expert_gating_func": 1}
    older = write_gguf(tmp_path / "v2.gguf", "deepseek2", softmax, tensors)
    with pytest.raises(StartupError, match="DeepSeek V2"):
        find_family(open_gguf(older)).config()


def test_glm_dsa_with_shared_indexers_and_an_mtp_layer(tmp_path):
    folder = tmp_path / "model"
    hybrids.write_glm_dsa(folder)
    tensors = by_hand.with_gguf_names(by_hand.read_tensors(folder), "glm-dsa")
    tensors |= split_up_projections(tensors)
    tensors = {name: values for name, values in tensors.items() if "attn_kv_b" not in name}
    path = write_gguf(tmp_path / "model.gguf", "glm-dsa", GLM_DSA, tensors)
    assert_twins(path, folder)
    assert_same_drafts(path, folder)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"context_length": 202752}, "ffffffff"),
        ({"context_length": 1 << 20}, "fffsssfs"),
        ({"context_length": 1 << 20, "attention.indexer.types": [True, False] * 4}, "fsfsfsfs"),
    ],
)
def test_which_glm_layers_share_an_indexer_where_all_store_one(tmp_path, changes, expected):
    names = [
        f"blk.{n}.{name}"
        for n in range(8)
        for name in ("indexer.attn_k.weight", "exp_probs_b.bias")
    ]
    tensors = dict.fromkeys(["token_embd.weight", *names], np.zeros((tiny.VOCABULARY, 40), "f4"))
    metadata = GLM_DSA | {"block_count": 9} | changes
    path = write_gguf(tmp_path / "model.gguf", "glm-dsa", metadata, tensors)
    indexer_types = find_family(open_gguf(path)).config()["indexer_types"]
    assert "".join(each[0] for each in indexer_types) == expected
