"""llama.cpp's files of the windowed and plain MoE families give their checkpoints' answers.

Where a GGUF has no key for a setting, the checkpoint gets the value that llama.cpp assumes.
"""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from stoker.manifest.records import MatrixSpec
from stoker.worker.speculation.draft_runner import ComputeDraftLogits
from support.checkpoints import gemma, tiny, towers
from support.checkpoints.editing import edit_json, edit_tensors
from support.files import CONFIGS
from support.gguf.llama_cpp import convert, quantise
from support.gguf.twins import PROMPT, assert_twins, logprobs, logprobs_of
from support.worker.drafts import watch_command
from support.worker.in_process import PARAMS, PROMPTS, Replies, start_worker
from support.worker.ranks import parallel_settings, ranks_in_threads

pytestmark = pytest.mark.full

SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA3 = {"num_hidden_layers": 7, "sliding_window_pattern": 6, "query_pre_attn_scalar": 12}
GEMMA3_27B = GEMMA3 | {"num_hidden_layers": 62, "head_dim": 8, "initializer_range": 0.02}
MIMO = {"n_group": 1, "topk_group": 1, "norm_topk_prob": True, "routed_scaling_factor": 1.0}
LAGUNA = {"num_hidden_layers": 5, "layer_types": [FULL, *[SLIDING] * 3, FULL]}
LAGUNA |= {"num_attention_heads_per_layer": [4, 12, 8, 8, 4], "moe_router_logit_softcapping": 0.0}
LAGUNA_M = LAGUNA | {"gating": "per-element", "layer_types": [FULL] * 5, "sliding_window": 0}
LAGUNA_M |= {"mlp_layer_types": ["dense"] * 2 + ["sparse"] * 3}


def publish_mimo(folder):
    """The converter reads the published spellings. It takes one rotated share for all layers."""
    config = json.loads((folder / "config.json").read_text())
    ropes = config.pop("rope_parameters")
    config |= {f"swa_{name}": config[name] for name in ("head_dim", "v_head_dim")}
    config |= {
        "swa_num_attention_heads": config["num_attention_heads"],
        "swa_num_key_value_heads": 2 * config["num_key_value_heads"],
        "hybrid_layer_pattern": [int(kind == SLIDING) for kind in config.pop("layer_types")],
        "layernorm_epsilon": config.pop("rms_norm_eps"),
        "rope_theta": ropes[FULL]["rope_theta"],
        "swa_rope_theta": ropes[SLIDING]["rope_theta"],
        "rope_parameters": {"partial_rotary_factor": 0.5},
        "topk_method": "noaux_tc",
    }
    (folder / "config.json").write_text(json.dumps(config))


def publish_minimax(folder):
    edit_json(folder / "config.json", rotary_dim=6)


# Each has a config, its changes, and what gives the saved checkpoint its published form.
CASES = {
    "gemma3": ("tiny-gemma3", GEMMA3, None),
    "gemma3 27b": ("tiny-gemma3", GEMMA3_27B, None),
    "gemma4 moe": ("tiny-gemma4-moe", {}, None),
    "gemma4 e": ("tiny-gemma4-e", {}, gemma.publish_gemma4_e),
    "gemma4 unified": ("tiny-gemma4-unified", {}, None),
    "gpt-oss": ("tiny-gpt-oss", {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}, None),
    "glm4moe": ("tiny-glm4-moe", {}, None),
    "glm4moe air": ("tiny-glm4-moe", {"use_qk_norm": False, "n_shared_experts": 1}, None),
    "minimax": ("tiny-minimax-m2", {}, publish_minimax),
    "mimo": ("tiny-mimo-v2-flash", MIMO, publish_mimo),
    "laguna": ("tiny-laguna", LAGUNA, None),
    "laguna m": ("tiny-laguna", LAGUNA_M, None),
    "muse": ("tiny-muse-glimmer", {"post_norm_eps": 1e-8}, None),
    "qwen2.5-vl": ("tiny-qwen2.5-vl", {}, None),
    "qwen3-vl": ("tiny-qwen3-vl", {}, None),
    "qwen3-vl-moe": ("tiny-qwen3-vl-moe", {"mlp_only_layers": []}, towers.transpose_experts),
}
FUSED = ("gemma3", "gemma4 moe", "gemma4 e", "gpt-oss", "glm4moe", "mimo", "laguna", "muse")
WIDTHS = ("hidden_size", "intermediate_size", "moe_intermediate_size")
WIDTHS += ("shared_expert_intermediate_size", "hidden_size_per_layer_input")
HEAD_WIDTHS = {"head_dim": 64, "global_head_dim": 128, "v_head_dim": 32}


def write_checkpoint(folder, case, *, whole_blocks=False):
    """With `whole_blocks`, every matrix's rows can be quantised."""
    name, changes, publish = CASES[case]
    config = json.loads((CONFIGS / f"{name}.json").read_text())
    if whole_blocks:
        stated = config.get("text_config", config)
        changes = changes | {key: 256 for key in WIDTHS if stated.get(key)}
        changes |= {key: width for key, width in HEAD_WIDTHS.items() if key in stated}
        changes["initializer_range"] = 0.04
    if "gemma" in case:  # The converter cuts the embeddings down to the tokenizer's.
        changes = changes | {"vocab_size": tiny.END + 1}
    tiny.write_hybrid(folder, config, **changes)
    if publish:
        publish(folder)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_a_converted_file_matches_its_twin(tmp_path, case):
    folder = write_checkpoint(tmp_path / "model", case)
    assert_twins(convert(folder), folder, language_model_only=True)
    if case in FUSED:
        flags = ["--fuse-qkv", *["--fuse-gate-up-exps"] * (case == "gemma4 moe")]
        fused = convert(folder, *flags, path=tmp_path / "fused.gguf")
        assert_twins(fused, folder, language_model_only=True)


@pytest.mark.parametrize("case", [c for c in CASES if c not in ("gemma3 27b", "laguna m")])
def test_a_quantised_file_stays_packed(tmp_path, case):
    """llama.cpp decodes the same file to floats, for the answers that are expected."""
    path = quantise(
        convert(write_checkpoint(tmp_path / "model", case, whole_blocks=True)), "Q4_K_M"
    )
    worker = start_worker(path, dtype="float32", backend="torch")
    matrices = worker.declaration.manifest.everywhere(MatrixSpec)
    in_floats = [each.name for each in matrices if not each.storage.quantised_kinds]
    # llama-quantize leaves these as they are.
    assert all(
        name.endswith((".gate", ".router", "router.proj", "_projection")) for name in in_floats
    )
    assert len(in_floats) < len(matrices) / 3
    expected = logprobs(quantise(path, "F32", "--allow-requantize"))
    assert logprobs_of(worker) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("case", "type_name"),
    [("gemma4 e", "Q4_K_M"), ("gemma4 moe", "Q4_0"), ("gpt-oss", "MXFP4_MOE")],
)
def test_ranks_divide_a_quantised_file(tmp_path, case, type_name):
    folder = write_checkpoint(tmp_path / "model", case, whole_blocks=True)
    path = quantise(convert(folder), type_name)
    expected = logprobs(quantise(path, "F32", "--allow-requantize"))
    settings = {"dtype": "float32", "max_model_len": 256} | parallel_settings("tp=2")
    with ranks_in_threads(path, **settings) as (worker, *_):
        found = logprobs_of(worker)
    # The native kernels round activations to 8 bits.
    assert np.abs(found - expected)[: len(PROMPT) - 1].mean() < 0.03


def add_mtp_layer(folder, case):
    """It is made from a copy of the model's own layers."""
    stored = load_file(folder / "model.safetensors")

    def part(index, module=""):
        prefix = f"model.layers.{index}."
        own = (name for name in stored if name.startswith(prefix + module))
        return {name.removeprefix(prefix): stored[name] for name in own}

    width = len(stored["model.norm.weight"])
    gains = 1 + 0.3 * torch.randn(3, width)
    layer = {"eh_proj.weight": torch.randn(width, 2 * width) / 8}
    layer |= {"enorm.weight": gains[0], "hnorm.weight": gains[1]}
    if case == "mimo":
        prefix = "model.mtp.layers.0"
        layer |= part(1, "self_attn") | part(1, "input_layernorm") | part(0, "mlp")
        layer |= {"pre_mlp_layernorm.weight": gains[0], "final_layernorm.weight": gains[2]}
    else:
        prefix = "model.layers.3"
        layer |= part(1) | {"shared_head.norm.weight": gains[2]}
        layer["shared_head.head.weight"] = stored["lm_head.weight"]
        layer["embed_tokens.weight"] = stored["model.embed_tokens.weight"]
    edit_tensors(folder, {f"{prefix}.{name}": tensor for name, tensor in layer.items()})


@pytest.mark.parametrize("case", ["glm4moe", "mimo"])
def test_an_mtp_layer_drafts_as_its_twin_does(tmp_path, case):
    def draft_logits(model):
        config = {"method": "mtp", "num_speculative_tokens": 2}
        config["enable_adaptive_verification"] = False
        worker, logits = start_worker(model, config, dtype="float32"), []
        watch_command(worker, ComputeDraftLogits, lambda _, rows: logits.append(rows.copy()))
        assert Replies(worker, PROMPTS[:1], PARAMS[:1]).drafted
        return np.concatenate(logits)

    folder = write_checkpoint(tmp_path / "model", case)
    add_mtp_layer(folder, case)
    path = convert(folder)
    assert_twins(path, folder)
    np.testing.assert_allclose(draft_logits(path), draft_logits(folder), atol=2e-4)
