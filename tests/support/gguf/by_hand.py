"""Converts the tiny recurrent and MLA checkpoints with only the `gguf` package.

That package knows each tensor's name. The rest is what llama.cpp's converter does to the values,
which the `full` tests check against the converter itself.
"""

import re
from collections import defaultdict

import gguf
import numpy as np
from safetensors.numpy import load_file

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(.*)")
# The package's table has these spellings.
_SPELLINGS = {
    "dt_bias": "dt_proj.bias",
    "e_score_correction_bias": "e_score_correction.bias",
    "expert_bias": "expert_bias.bias",
}


def read_tensors(folder):
    """Returns a checkpoint's tensors, with the experts stacked and the decay rates computed."""
    tensors, experts = {}, defaultdict(dict)
    for name, values in load_file(folder / "model.safetensors").items():
        if match := _EXPERT.fullmatch(name):
            experts[f"{match[1]}.{match[3]}"][int(match[2])] = values
        elif name.endswith("A_log"):
            tensors[name] = -np.exp(values)
        else:
            tensors[name] = values[:, 0] if values.ndim == 3 and values.shape[1] == 1 else values
    stacks = {name: np.stack([each[n] for n in sorted(each)]) for name, each in experts.items()}
    return tensors | stacks


def with_gguf_names(tensors, architecture, renames=None):
    """`renames` has patterns, each with its replacement, for names that the package lacks."""
    (member,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(member, 8)
    result = {}
    for name, values in tensors.items():
        for pattern, replacement in (_SPELLINGS | (renames or {})).items():
            name = re.sub(pattern, replacement, name)
        result[table.get_name(name, try_suffixes=(".weight", ".bias")) or name] = values
    return result


def paired(rows, head_dim):
    """Interleaves the two halves of each head."""
    return rows.reshape(-1, 2, head_dim // 2, rows.shape[-1]).swapaxes(1, 2).reshape(rows.shape)


def in_layers(tensors, name):
    """Returns the whole names of a tensor in every layer that has it."""
    return [each for each in tensors if each.split(".", 2)[-1] == name]


def common_metadata(config):
    return {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
    }
