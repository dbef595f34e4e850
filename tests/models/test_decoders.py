"""The options of attention-only families against transformers, on prompt and decoded tokens."""

import json
import random

import pytest
import torch

from stoker import LLM
from support.checkpoints.editing import edit_json
from support.checkpoints.oracle import by_cpu, logprob_errors
from support.checkpoints.tiny import GRANITE_MOE, QWEN_MOE, VOCABULARY, write_model
from support.marks import full

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}


def rope(scaling, **more):
    base = {"rope_theta": 5000.0, "original_max_position_embeddings": 256}
    return {"rope_parameters": base | scaling | more}


# Tiny random checkpoints: each has a `model_type`, and what its config changes in `tiny.SIZES`.
CASES = {
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama, tied, sharded": (
        "llama",
        {"tie_word_embeddings": True, "save": {"max_shard_size": "40KB"}},
    ),
    "llama stored in bf16": ("llama", {"dtype": torch.bfloat16}),
    "llama stored in fp16": ("llama", {"dtype": torch.float16}),
    "llama of odd widths": ("llama", {"hidden_size": 24, "intermediate_size": 12, "head_dim": 6}),
    "llama3 rope": ("llama", rope(LLAMA3)),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 24, "num_key_value_heads": 1}),
    "phi3 with an odd rotary width": ("phi3", {"partial_rotary_factor": 0.45}),
    "qwen2": ("qwen2", {"num_key_value_heads": 4}),
    "qwen2 yarn": ("qwen2", rope(YARN)),
    "qwen3": ("qwen3", {"head_dim": 24, "attention_bias": True}),
    "qwen3 tuned yarn": (
        "qwen3",
        {"head_dim": 32} | rope(YARN, beta_fast=8, truncate=False, mscale=1.0, mscale_all_dim=0.5),
    ),
    "qwen3 moe": ("qwen3_moe", QWEN_MOE | {"norm_topk_prob": True}),
    "qwen3 moe with dense layers": (
        "qwen3_moe",
        QWEN_MOE | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "qwen3 moe, stacked": ("qwen3_moe", QWEN_MOE | {"save": {"save_original_format": False}}),
    "granite moe": ("granitemoe", GRANITE_MOE | {"tie_word_embeddings": True}),
    "granite moe, stacked": ("granitemoe", GRANITE_MOE | {"save": {"save_original_format": False}}),
}


def random_prompt():
    return random.Random(0).choices(range(VOCABULARY), k=290)


@pytest.mark.parametrize("name", CASES)
def test_family_matches_transformers_in_fp32(tmp_path, name):
    model_type, settings = CASES[name]
    oracle = write_model(tmp_path, model_type, **settings)
    with LLM(tmp_path, dtype="float32", max_num_batched_tokens=100) as llm:
        assert torch.cat(logprob_errors(llm, oracle, random_prompt(), 30)).max() < 1e-4


@pytest.mark.parametrize("name", [full("qwen3"), "granite moe"])
def test_torch_backend_matches_transformers(tmp_path, name):
    oracle = write_model(tmp_path, CASES[name][0], **CASES[name][1])
    with LLM(tmp_path, dtype="float32", backend="torch", max_num_batched_tokens=100) as llm:
        assert torch.cat(logprob_errors(llm, oracle, random_prompt(), 30)).max() < 1e-4


@pytest.mark.parametrize(
    "dtype, bound", [(torch.bfloat16, by_cpu(exact=0.005, rounded=0.011)), (torch.float16, 0.0006)]
)
def test_auto_dtype_keeps_a_16_bit_checkpoint(tmp_path, dtype, bound):
    oracle = write_model(tmp_path, dtype=dtype)
    with LLM(tmp_path) as llm:
        error = torch.cat(logprob_errors(llm, oracle, random_prompt(), 30)).mean()
    print(f"{dtype}: mean error {error:.5f}")
    assert error < bound


def test_the_older_spelling_of_rope_settings_means_the_same(tmp_path):
    oracle = write_model(tmp_path, "qwen2", **rope(YARN))
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    edit_json(
        tmp_path / "config.json",
        rope_parameters=None,
        rope_theta=5000,
        rope_scaling=scaling,
        max_position_embeddings=256,  # as Qwen's instructions leave it
        sliding_window=64,  # stated, but switched off
    )
    assert json.loads((tmp_path / "config.json").read_text())["use_sliding_window"] is False
    with LLM(tmp_path, dtype="float32") as llm:
        assert torch.cat(logprob_errors(llm, oracle, random_prompt(), 30)).max() < 1e-4
