"""Tiny checkpoints of the recurrent, MLA and indexed families, in the forms that GGUF can hold.

A GGUF has no key for some fields that the other tests vary, so here those have their usual values.
"""

import json

import torch
from safetensors.torch import load_file

from support.checkpoints import latent, mtp, qwen4, tiny
from support.checkpoints.editing import edit_json, edit_tensors
from support.files import CONFIGS

# With three value heads for each of two key heads, tiling them is not its own inverse.
QWEN = {"linear_num_value_heads": 6}
YARN = {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}
YARN |= {"beta_fast": 8.0, "beta_slow": 1.0, "mscale": 0.7, "mscale_all_dim": 0.7}
# The converter wants Mamba's inner size to be a multiple of 64.
NEMOTRON = {"mamba_head_dim": 16, "time_step_limit": [0.0, 1e30]}
MLA = {"rope_scaling": YARN, "scoring_func": "sigmoid"}


def config_of(name):
    return json.loads((CONFIGS / f"{name}.json").read_text())


def write_qwen3_next(folder, **changes):
    mtp.write_with_mtp(folder, "tiny-qwen3-next", **QWEN | changes)


def write_qwen3_5(folder, **changes):
    mtp.write_with_mtp(folder, tiny.qwen3_5("qwen3_5", nested=False), **QWEN | changes)


def write_qwen3_5_moe(folder, **changes):
    mtp.write_with_mtp(folder, tiny.qwen3_5("qwen3_5_moe", nested=True), **QWEN | changes)


def write_qwen4_exp(folder, **changes):
    oracle = tiny.write_hybrid(folder, "tiny-qwen4-exp", ple_layer_ids=[3], **changes)
    qwen4.add_mtp(folder, oracle)
    _edit_text_config(folder, layer_types=config_of("tiny-qwen4-exp")["text_config"]["layer_types"])


def write_nemotron_h(folder, **changes):
    settings = config_of("tiny-nemotron-h") | {"hybrid_override_pattern": "M-*-M"}
    settings |= NEMOTRON | {"use_bias": True, "mlp_bias": True}
    tiny.write_hybrid(folder, settings, **changes)
    # The converter takes any config with this field for one with experts.
    saved = json.loads((folder / "config.json").read_text())
    del saved["num_experts_per_tok"], saved["layers_block_type"]
    saved |= {"hybrid_override_pattern": "M-*-M", "num_hidden_layers": 5}
    (folder / "config.json").write_text(json.dumps(saved))


def write_nemotron_h_moe(folder, **changes):
    """Its MTP layer is a copy of its own attention and last experts."""
    settings = NEMOTRON | {"hybrid_override_pattern": "ME*ME"}
    tiny.write_hybrid(folder, "tiny-nemotron-h", num_nextn_predict_layers=1, **settings | changes)
    added = _copy_of_layer(folder, "backbone.layers.2.", "mtp.layers.0.")
    added |= _copy_of_layer(folder, "backbone.layers.4.", "mtp.layers.1.")
    added |= _mtp_tensors(folder, "mtp.layers.0.", "mtp.layers.1.final_layernorm")
    edit_tensors(folder, added)


def write_granite(folder, **changes):
    tiny.write_hybrid(folder, "tiny-granite-4", **changes)
    # The converter knows only the published names of the layers' types.
    layer_types = (config_of("tiny-granite-4") | changes)["layer_types"]
    edit_json(folder / "config.json", layer_types=layer_types)


def write_lfm2(folder, **changes):
    settings = {"num_hidden_layers": 3, "full_attn_idxs": [1], "conv_L_cache": 5, "norm_eps": 1e-3}
    settings |= {"block_multiple_of": 32, "block_ffn_dim_multiplier": 1.3}
    tiny.write_model(folder, "lfm2", **settings | changes)


def write_lfm2_moe(folder, **changes):
    tiny.write_hybrid(folder, "tiny-lfm2-moe", routed_scaling_factor=1.0, **changes)


def write_deepseek_v3(folder, **changes):
    tiny.write_hybrid(folder, "tiny-deepseek-v3", **MLA | changes)


def write_kimi(folder, **changes):
    tiny.write_hybrid(folder, "tiny-kimi-k25", **MLA | changes)
    latent.publish_as_kimi(folder)


def write_deepseek_v32(folder, **changes):
    _write_with_appended_mtp(folder, "tiny-deepseek-v32", 2, **MLA | changes)


def write_glm4_moe_lite(folder, **changes):
    _write_with_appended_mtp(folder, "tiny-glm4-moe-lite", 2, rope_interleave=True, **changes)


def write_glm_dsa(folder, **changes):
    _write_with_appended_mtp(folder, "tiny-glm-moe-dsa", 2, **changes)


def write_glm5_next(folder, **changes):
    changes = {"indexer_types": ["full", "full", "full", "shared"], "mla_use_nope": True} | changes
    mtp.write_with_mtp(folder, "tiny-glm5-next", num_nextn_predict_layers=1, **changes)


def _write_with_appended_mtp(folder, name, copied_layer, **changes):
    oracle = tiny.write_hybrid(folder, name, num_nextn_predict_layers=1, **changes)
    layer = f"model.layers.{oracle.config.num_hidden_layers}."
    added = _copy_of_layer(folder, f"model.layers.{copied_layer}.", layer)
    added |= _mtp_tensors(folder, layer, f"{layer}shared_head.norm")
    # The published files repeat these two for the MTP layer.
    added[f"{layer}embed_tokens.weight"] = oracle.model.embed_tokens.weight.data
    added[f"{layer}shared_head.head.weight"] = oracle.lm_head.weight.data
    edit_tensors(folder, added)


def _copy_of_layer(folder, prefix, new_prefix):
    stored = load_file(folder / "model.safetensors")
    own = {name: tensor for name, tensor in stored.items() if name.startswith(prefix)}
    return {new_prefix + name.removeprefix(prefix): tensor for name, tensor in own.items()}


def _mtp_tensors(folder, layer, output_norm):
    width = json.loads((folder / "config.json").read_text())["hidden_size"]
    norms = f"{layer}enorm", f"{layer}hnorm", output_norm
    tensors = {f"{name}.weight": 1 + 0.3 * torch.randn(width) for name in norms}
    return tensors | {f"{layer}eh_proj.weight": torch.randn(width, 2 * width) / 8}


def _edit_text_config(folder, **changes):
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text | changes)
