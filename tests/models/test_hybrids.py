"""Qwen3-Next, Qwen3.5 and GLM-5.3-Flash against transformers, and their checkpoints' oddities."""

import importlib
import json
import random

import pytest
import torch
from safetensors.torch import load_file

from stoker import LLM
from stoker.contract.errors import StartupError
from stoker.models.registry import read_config
from support.checkpoints import real_layout
from support.checkpoints.editing import edit_json, edit_tensors
from support.checkpoints.oracle import by_cpu, logprob_errors, mean_error_on_prose
from support.checkpoints.tiny import load_oracle, qwen3_5, write_hybrid
from support.files import CONFIGS, SMOL, downloaded, outside_file
from support.marks import full

QWEN, GLM = "tiny-qwen3-next", "tiny-glm5-next"
LINEAR = "linear_attention"
PROMPT = random.Random(0).choices(range(250), k=290)


CASES = {
    "qwen3-next": (QWEN, {}),
    "qwen3-next, odd": (
        QWEN,
        {"attention_bias": True, "mlp_only_layers": [1], "linear_conv_kernel_dim": 2}
        | {"norm_topk_prob": False, "linear_value_head_dim": 40, "tie_word_embeddings": True},
    ),
    "qwen3.5": (qwen3_5("qwen3_5", nested=True), {}),
    "qwen3.5, text alone": (qwen3_5("qwen3_5", nested=False), {}),
    "qwen3.5 moe": (qwen3_5("qwen3_5_moe", nested=True), {}),
    "qwen3.5 moe, text alone": (qwen3_5("qwen3_5_moe", nested=False), {}),
    "glm": (GLM, {}),
    "glm, odd": (
        GLM,
        {"index_kpool": 2, "index_topk": 70, "hc_mult": 3, "hc_sinkhorn_iters": 2}
        | {"indexer_types": ["full", "full", "full", "shared"], "attention_bias": True}
        | {"layer_types": [LINEAR, LINEAR, "indexed_attention", "indexed_attention"]}
        | {"n_shared_experts": 2, "norm_topk_prob": False, "kv_lora_rank": 40}
        | {"linear_attn_config": {"num_heads": 3, "head_dim": 20, "gate_lower_bound": None}},
    ),
}


@pytest.fixture(autouse=True)
def stepwise_oracle(monkeypatch):
    """Has transformers score a whole text with the recurrence that it decodes with.

    Its chunked form subtracts running sums of log-decays in the hundreds. On these small models
    that alone puts it up to 1e-3 from its own decoding.
    """
    for name in ("qwen3_next", "qwen3_5", "qwen3_5_moe"):
        module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
        stepwise = module.torch_recurrent_gated_delta_rule
        monkeypatch.setattr(module, "torch_chunk_gated_delta_rule", stepwise)


def worst_error(folder, oracle, prompt=PROMPT, new_tokens=30, **settings):
    with LLM(folder, dtype="float32", max_num_batched_tokens=100, **settings) as llm:
        return torch.cat(logprob_errors(llm, oracle, prompt, new_tokens)).max()


@pytest.mark.parametrize("name", CASES)
def test_hybrid_matches_transformers_in_fp32(tmp_path, name):
    settings, changes = CASES[name]
    assert worst_error(tmp_path, write_hybrid(tmp_path, settings, **changes)) < 1e-4


@pytest.mark.parametrize("name", [QWEN, GLM])
@pytest.mark.parametrize("length, new_tokens", [(110, 6), full(290, 30)])
def test_torch_backend_matches_transformers(tmp_path, name, length, new_tokens):
    oracle = write_hybrid(tmp_path, name)
    assert worst_error(tmp_path, oracle, PROMPT[:length], new_tokens, backend="torch") < 1e-4


@pytest.mark.parametrize(
    "name, bound",
    [
        ("small-qwen3-next", by_cpu(exact=0.01, rounded=0.075)),
        full("small-glm5-next", by_cpu(exact=0.11, rounded=0.19)),
    ],
)
def test_small_hybrid_in_bf16_is_close_to_transformers(tmp_path, name, bound):
    downloaded(SMOL)
    torch.manual_seed(0)
    real_layout.build(CONFIGS / f"{name}.json", tmp_path)
    with LLM(tmp_path) as llm:
        assert mean_error_on_prose(llm, load_oracle(tmp_path), tmp_path, name) < bound


def copied_layer(folder, layer, new_name):
    stored = load_file(folder / "model.safetensors")
    return {n.replace(layer, new_name): t for n, t in stored.items() if n.startswith(layer)}


def test_qwens_mtp_layer_is_skipped(tmp_path):
    oracle = write_hybrid(tmp_path, QWEN)
    drafting = copied_layer(tmp_path, "model.layers.3.", "mtp.layers.0.")
    edit_tensors(tmp_path, drafting | {"mtp.fc.weight": torch.ones(32, 64)})
    assert worst_error(tmp_path, oracle) < 1e-4


def test_glms_mtp_layer_and_unused_tower_are_skipped_but_no_other_layer(tmp_path):
    oracle, layers = write_hybrid(tmp_path, GLM), "model.language_model.layers"
    edit_tensors(tmp_path, copied_layer(tmp_path, f"{layers}.3.", f"{layers}.4."))
    with pytest.raises(ValueError, match=r"not used.*layers\.4\."):
        LLM(tmp_path)
    edit_tensors(tmp_path, {f"{layers}.4.eh_proj.weight": torch.ones(32, 64)})
    assert worst_error(tmp_path, oracle) < 1e-4

    edit_tensors(tmp_path, {"model.visual.downsample.bias": None})
    with pytest.raises(ValueError, match=r"missing: model\.visual\.downsample\.bias"):
        LLM(tmp_path)
    assert worst_error(tmp_path, oracle, language_model_only=True) < 1e-4


def test_fused_projections_mean_the_same(tmp_path):
    oracle, fused = write_hybrid(tmp_path, GLM), {}
    stored = load_file(tmp_path / "model.safetensors")
    for module, whole, parts in [
        ("0.self_attn", "qkv_proj", ["q_proj", "k_proj", "v_proj"]),
        ("0.self_attn", "conv1d", ["q_conv1d", "k_conv1d", "v_conv1d"]),
        ("1.mlp.shared_experts", "gate_up_proj", ["gate_proj", "up_proj"]),
    ]:
        name, *names = (f"model.language_model.layers.{module}.{n}.weight" for n in [whole, *parts])
        fused |= dict.fromkeys(names) | {name: torch.cat([stored[each] for each in names])}
    edit_tensors(tmp_path, fused)
    assert worst_error(tmp_path, oracle) < 1e-4


@pytest.mark.parametrize(
    "name, recurrent, attending",
    [
        ("glm-5.3-flash-bf16", 34, 11),
        ("qwen3-next-80b-a3b-instruct", 36, 12),
        ("qwen3.5-35b-a3b", 30, 10),
    ],
)
def test_the_real_configs_are_read(tmp_path, name, recurrent, attending):
    source = outside_file(f"reference/configs/{name}.config.json")
    (tmp_path / "config.json").write_bytes(source.read_bytes())
    config = read_config(tmp_path)
    kinds = [layer_type == "linear_attention" for layer_type in config.layer_types]
    assert (kinds.count(True), kinds.count(False)) == (recurrent, attending)
    assert "glm" in name or (config.rope.rotary_dim, config.rope.rope_theta) == (64, 1e7)


@pytest.mark.parametrize(
    "name, changes, cause",
    [
        (QWEN, {"layer_types": [LINEAR]}, "1 entries for 4 layers"),
        (QWEN, {"layer_types": ["sliding_attention"] * 4}, "sliding_attention"),
        (QWEN, {"linear_num_key_heads": 3}, "multiple of linear_num_key_heads"),
        (QWEN, {"partial_rotary_factor": 0.01}, "even width"),
        (GLM, {"index_kpool": 3, "index_topk": 9}, "index_kpool"),
        (GLM, {"qk_rope_head_dim": 8}, "qk_rope_head_dim"),
        (GLM, {"n_group": 2}, "n_group"),
        (GLM, {"indexer_types": ["shared"] * 4}, "no indexer"),
        (GLM, {"index_kpool_always_select_tail": False}, "always_select_tail"),
        (GLM, {"hidden_size": 48}, "out_hidden_size"),
    ],
)
def test_a_hybrid_config_that_cannot_be_served(tmp_path, name, changes, cause):
    path, settings = tmp_path / "config.json", json.loads((CONFIGS / f"{name}.json").read_text())
    path.write_text(json.dumps(settings))
    edit_json(
        path, **{"text_config": settings["text_config"] | changes} if name == GLM else changes
    )
    with pytest.raises(StartupError, match=cause):
        read_config(tmp_path)


def test_a_sigmoid_output_gate_and_unnormalised_experts(tmp_path):
    """Only vLLM reads these two, so transformers is changed to compute what they ask for."""
    oracle = write_hybrid(
        tmp_path,
        qwen3_5("qwen3_5_moe", nested=True),
        output_gate_type="sigmoid",
        norm_topk_prob=False,
    )

    def unnormalised(router, inputs, outputs):
        logits, _, chosen = outputs
        return logits, logits.softmax(-1).gather(-1, chosen), chosen

    for name, module in oracle.named_modules():
        if name.endswith("linear_attn.norm"):
            module.activation = "sigmoid"
        elif name.endswith("mlp.gate"):
            module.register_forward_hook(unnormalised)
    assert worst_error(tmp_path, oracle, PROMPT[:40], 8) < 1e-4
