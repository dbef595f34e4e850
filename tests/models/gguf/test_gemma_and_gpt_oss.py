"""Quantised GGUFs of Gemma and gpt-oss match their twins. These tests need only `gguf`.

That package names the tensors. test_windowed.py has files from llama.cpp's own converter.
"""

import functools

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from stoker.contract.errors import StartupError
from stoker.contract.settings import Settings
from stoker.manifest.records import MatrixSpec
from stoker.models.resolve import resolve
from support.checkpoints import tiny
from support.gguf.twins import logprobs, logprobs_of
from support.gguf.writing import Blocks, Type, write_gguf
from support.worker.in_process import start_worker

WIDTH, WINDOW, EXPERTS = 32, 21, 4
SIZES = {"hidden_size": WIDTH, "intermediate_size": 64, "head_dim": 16, "sliding_window": WINDOW}
SIZES |= {"rms_norm_eps": 2.0**-12}
METADATA = {
    "context_length": 1024,
    "embedding_length": WIDTH,
    "feed_forward_length": 64,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.key_length": 16,
    "attention.value_length": 16,
    "attention.layer_norm_rms_epsilon": 2.0**-12,
    "attention.sliding_window": WINDOW,
    "rope.freq_base": 3000.0,
}
SLIDES = [True, False, True, False]
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention" if each else "full_attention" for each in SLIDES],
    "global_head_dim": 32,
    "final_logit_softcapping": 5.0,
    "pad_token_id": 0,
    "rope_parameters": {
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 3000.0,
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": 200.0},
    },
}
GEMMA4_METADATA = {
    "block_count": 4,
    "attention.sliding_window_pattern": SLIDES,
    "attention.key_length": 32,
    "attention.value_length": 32,
    "attention.key_length_swa": 16,
    "rope.freq_base_swa": 200.0,
    "final_logit_softcapping": 5.0,
}
PROPORTIONAL_ROPE = {"rope_freqs.weight": np.array([1.0] * 4 + [1e30] * 12, np.float32)}


class Twins:
    """Rounds a checkpoint's matrices in place, and collects their blocks for its GGUF."""

    def __init__(self, folder, model_type, architecture, settings):
        tiny.write_model(folder, model_type, **SIZES | settings)
        self.folder = folder
        self.architecture = architecture
        self.twin = {name: each.copy() for name, each in load_file(self._twin_path).items()}
        self.stored = {}
        number = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}[architecture]
        self._names = gguf.get_tensor_name_map(number, settings["num_hidden_layers"])

    @property
    def _twin_path(self):
        return self.folder / "model.safetensors"

    def gguf_name(self, name):
        name = name if name.endswith((".weight", ".bias")) else f"{name}.weight"
        return self._names.get_name(name, try_suffixes=(".weight", ".bias"))

    def add(self, name, values, type_name="Q8_0"):
        """`values` is a view of a tensor of the twin."""
        if values.ndim == 1 or name.endswith(".bias") or "ffn_gate_inp" in name:
            self.stored[name] = values
            return
        blocks = Blocks(type_name, gguf.quantize(np.ascontiguousarray(values), Type[type_name]))
        values[...] = blocks.decoded()
        self.stored[name] = blocks

    def write(self, metadata):
        save_file(self.twin, self._twin_path, {"format": "pt"})
        path = self.folder.with_suffix(".gguf")
        return write_gguf(path, self.architecture, METADATA | metadata, self.stored)


def write_gemma3(folder):
    """Like the first published files, it states no pattern, and no base for the sliding layers."""
    settings = {"num_hidden_layers": 7, "query_pre_attn_scalar": 16, "rope_theta": 3000.0}
    settings["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    twins = Twins(folder, "gemma3_text", "gemma3", settings)
    for name, values in twins.twin.items():
        twins.add(twins.gguf_name(name), values + 1 if "norm" in name else values)
    return twins.write(
        {"block_count": 7, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    )


def write_gemma4_e(folder):
    settings = {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    settings |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": tiny.VOCABULARY}
    twins = Twins(folder, "gemma4_text", "gemma4", GEMMA4 | settings)
    for name, values in twins.twin.items():
        twins.add(twins.gguf_name(name), values, "Q5_0" if "per_layer" in name else "Q4_0")
    twins.stored |= PROPORTIONAL_ROPE
    metadata = {"attention.shared_kv_layers": 2, "embedding_length_per_layer_input": 32}
    return twins.write(GEMMA4_METADATA | metadata | {"feed_forward_length": [64, 64, 128, 128]})


def write_gemma4_moe(folder, *, has_scales=True):
    """llama.cpp takes a scale of a layer or of its experts to be one if the file lacks it."""
    settings = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    settings |= {"enable_moe_block": True, "num_experts": EXPERTS, "top_k_experts": 2}
    settings |= {"moe_intermediate_size": 32, "hidden_size_per_layer_input": 0}
    twins = Twins(folder, "gemma4_text", "gemma4", GEMMA4 | settings)
    scales = {
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
    }
    for name, values in twins.twin.items():
        index, _, own_name = name.removeprefix("model.layers.").partition(".")
        if own_name in ("layer_scalar", "router.per_expert_scale"):
            values[...] = np.linspace(0.7, 1.4, len(values)) if has_scales else 1
            if not has_scales:
                continue
        stored = f"blk.{index}.{scales[own_name]}" if own_name in scales else twins.gguf_name(name)
        twins.add(stored, values, "Q4_1")
    twins.stored |= PROPORTIONAL_ROPE
    metadata = {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": 32}
    return twins.write(GEMMA4_METADATA | metadata | {"attention.head_count_kv": [2, 1, 2, 1]})


def write_gpt_oss(folder):
    """Like the first published files, it does not say that YaRN's range is not truncated."""
    yarn = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
    settings = {"num_hidden_layers": 2, "num_local_experts": EXPERTS, "num_experts_per_tok": 2}
    settings["rope_parameters"] = yarn | {"rope_theta": 3000.0, "truncate": False}
    twins = Twins(folder, "gpt_oss", "gpt-oss", settings)
    for name, values in twins.twin.items():
        if ".experts." not in name:
            stored = twins.gguf_name(name).replace("ffn_norm", "post_attention_norm")
            twins.add(stored, values)
            continue
        is_bias = name.endswith("_bias")
        rows = values if is_bias else values.swapaxes(1, 2)
        parts = {"down": rows} if "down" in name else {"gate": rows[:, ::2], "up": rows[:, 1::2]}
        for part, own in parts.items():
            suffix = "bias" if is_bias else "weight"
            twins.add(f"blk.{name.split('.')[2]}.ffn_{part}_exps.{suffix}", own, "MXFP4")
    metadata = {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": 64}
    metadata |= {"rope.scaling.type": "yarn", "rope.scaling.factor": 8.0}
    return twins.write(metadata | {"block_count": 2, "rope.scaling.original_context_length": 128})


@pytest.mark.parametrize(
    ("write", "kinds"),
    [
        pytest.param(write_gemma3, {"int8"}, id="gemma3"),
        pytest.param(write_gemma4_e, {"int4", "int5"}, id="gemma4 e"),
        pytest.param(write_gemma4_moe, {"int4"}, id="gemma4 moe"),
        pytest.param(
            functools.partial(write_gemma4_moe, has_scales=False),
            {"int4"},
            id="without scales",
            marks=pytest.mark.full,
        ),
        pytest.param(write_gpt_oss, {"int8", "fp4"}, id="gpt-oss"),
    ],
)
def test_a_file_stays_packed_and_matches_its_twin_beyond_the_window(tmp_path, write, kinds):
    """The reference backend does not round activations, so the two must agree closely."""
    folder = tmp_path / "model"
    worker = start_worker(write(folder), dtype="float32", backend="torch")
    matrices = worker.declaration.manifest.everywhere(MatrixSpec)
    found = [each.storage.quantised_kinds for each in matrices if "router" not in each.name]
    assert all(found) and set().union(*found) == kinds
    np.testing.assert_allclose(logprobs_of(worker), logprobs(folder), atol=5e-4, rtol=0)


def resolve_header(tmp_path, architecture, metadata):
    """The file has only enough tensors for its config to be read."""
    tensors = {f"blk.{index}.attn_norm.weight": np.ones(WIDTH, np.float32) for index in range(62)}
    tensors["token_embd.weight"] = np.zeros((8, WIDTH), np.float32)
    path = write_gguf(tmp_path / "model.gguf", architecture, METADATA | metadata, tensors)
    return resolve(Settings(model=str(path)), needs_tokenizer=False)


@pytest.mark.parametrize(("num_layers", "scalar"), [(48, 16), (62, WIDTH // 4)])
def test_only_gemma_3_27b_scales_queries_by_its_hidden_size(tmp_path, num_layers, scalar):
    files = resolve_header(tmp_path, "gemma3", {"block_count": num_layers})
    assert files.config["query_pre_attn_scalar"] == scalar


@pytest.mark.parametrize(
    ("architecture", "metadata", "message"),
    [
        ("gemma-embedding", {"pooling_type": 1}, "EmbeddingGemma's bidirectional attention"),
        ("gemma-embedding", {"pooling_type": 3, "attention.causal": False}, "bidirectional"),
        ("gemma3", {"attention.causal": False}, "is_causal"),
        ("gemma3", {"pooling_type": 9}, "pooling_type 9 is not implemented"),
        ("gemma4", {"attention.sliding_window_pattern": [True] * 4}, "no layer with full"),
        ("gemma4", {"attention.sliding_window_pattern": [False]}, "lacks entries"),
        ("gemma4", {"attention.key_length_swa": 1 << 30}, "heads cannot be"),
        ("gemma4", {"embedding_length_per_layer_input": 32}, "without --no-ple"),
        ("gpt-oss", {"expert_feed_forward_length": 64}, "lacks gpt-oss.expert_count"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, architecture, metadata, message):
    with pytest.raises(StartupError, match=message):
        resolve_header(tmp_path, architecture, GEMMA4_METADATA | metadata)
