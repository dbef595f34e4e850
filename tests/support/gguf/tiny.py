"""A tiny quantised GGUF and its decoded twin, made without llama.cpp and without a tokenizer."""

import json

import numpy as np
from safetensors.numpy import save_file

from support.checkpoints.tiny import END, VOCABULARY, write_tokenizer
from support.gguf.writing import Blocks, random_blocks, write_gguf

HIDDEN, HEADS, KV_HEADS, HEAD_DIM, EXPERTS = 256, 4, 2, 64, 3
METADATA = {
    "block_count": 1,
    "context_length": 512,
    "embedding_length": HIDDEN,
    "feed_forward_length": HIDDEN,
    "attention.head_count": HEADS,
    "attention.head_count_kv": KV_HEADS,
    "attention.layer_norm_rms_epsilon": 2.0**-16,
    "rope.freq_base": 700.0,
}
CONFIG = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "max_position_embeddings": 512,
    "rms_norm_eps": 2.0**-16,
    "rope_theta": 700.0,
    "eos_token_id": END,
}
# Each module has its name in transformers, its outputs and its type. Like llama.cpp's own mixtures,
# these give one fused matrix several types.
_MATRICES = {
    "token_embd": ("model.embed_tokens", VOCABULARY, "Q6_K"),
    "output": ("lm_head", VOCABULARY, "Q8_0"),
    "blk.0.attn_q": ("model.layers.0.self_attn.q_proj", HEADS * HEAD_DIM, "Q4_K"),
    "blk.0.attn_k": ("model.layers.0.self_attn.k_proj", KV_HEADS * HEAD_DIM, "IQ4_XS"),
    "blk.0.attn_v": ("model.layers.0.self_attn.v_proj", KV_HEADS * HEAD_DIM, "Q5_1"),
    "blk.0.attn_output": ("model.layers.0.self_attn.o_proj", HIDDEN, "Q5_K"),
    "blk.0.ffn_gate": ("model.layers.0.mlp.gate_proj", HIDDEN, "Q2_K"),
    "blk.0.ffn_up": ("model.layers.0.mlp.up_proj", HIDDEN, "Q4_0"),
    "blk.0.ffn_down": ("model.layers.0.mlp.down_proj", HIDDEN, "Q3_K"),
}
_NORMS = {
    "output_norm": "model.norm",
    "blk.0.attn_norm": "model.layers.0.input_layernorm",
    "blk.0.ffn_norm": "model.layers.0.post_attention_layernorm",
}


def llama_tensors():
    """Returns the GGUF's tensors, and the twin's."""
    random = np.random.default_rng(0)
    stored, twin = {}, {}
    for name, twin_name in _NORMS.items():
        values = random.normal(1, 0.2, HIDDEN).astype(np.float32)
        stored[f"{name}.weight"] = twin[f"{twin_name}.weight"] = values
    for seed, (name, (twin_name, outputs, type_name)) in enumerate(_MATRICES.items()):
        blocks = random_blocks(type_name, (outputs, HIDDEN), seed, largest=0.15)
        twin[f"{twin_name}.weight"] = blocks.decoded()
        if name.endswith(("attn_q", "attn_k")):  # Llama's files pair neighbouring rows.
            halves = blocks.data.reshape(-1, 2, HEAD_DIM // 2, blocks.data.shape[1])
            blocks = Blocks(type_name, halves.swapaxes(1, 2).reshape(outputs, -1))
        stored[f"{name}.weight"] = blocks
    return stored, twin


def write_twin(folder, tensors, **config):
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    write_tokenizer(folder)
    return folder


def write_llama(folder):
    """Returns the path of the GGUF, and the folder of its twin."""
    stored, twin = llama_tensors()
    path = write_gguf(folder / "tiny-Q4_K_M.gguf", "llama", METADATA, stored)
    return path, write_twin(folder / "twin", twin, model_type="llama")


def write_granite_moe(folder):
    """Its experts are stacks. One is NVFP4, with a global scale for each expert."""
    stored, twin = llama_tensors()
    stored = {name: each for name, each in stored.items() if "ffn" not in name or "norm" in name}
    twin = {name: each for name, each in twin.items() if ".mlp." not in name}
    router = np.random.default_rng(1).normal(0, 0.1, (EXPERTS, HIDDEN)).astype(np.float32)
    gate_up = random_blocks("MXFP4", (EXPERTS, 2 * HIDDEN, HIDDEN), largest=0.2)
    down = random_blocks("NVFP4", (EXPERTS, HIDDEN, HIDDEN), largest=0.7)
    scales = np.array([0.1, 0.3, 0.2], np.float32)
    stored |= {
        "blk.0.ffn_gate_inp.weight": router,
        "blk.0.ffn_gate_up_exps.weight": gate_up,
        "blk.0.ffn_down_exps.weight": down,
        "blk.0.ffn_down_exps.scale": scales,
        "blk.0.ffn_down_exps.input_scale": scales,
    }
    block = "model.layers.0.block_sparse_moe"
    twin |= {
        f"{block}.router.layer.weight": router,
        f"{block}.input_linear.weight": gate_up.decoded(),
        f"{block}.output_linear.weight": down.decoded() * scales[:, None, None],
    }
    metadata = {"expert_count": EXPERTS, "expert_used_count": 2, "attention.scale": 0.25}
    config = {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "attention_multiplier": 0.25}
    path = write_gguf(folder / "moe.gguf", "granitemoe", METADATA | metadata, stored)
    return path, write_twin(folder / "moe-twin", twin, model_type="granitemoe", **config)
