"""Files from llama.cpp's own converter give the answers of the checkpoints that they came from."""

import subprocess

import numpy as np
import pytest

from support.checkpoints import families, tiny
from support.checkpoints.editing import edit_json
from support.gguf.llama_cpp import convert, quantise, tool
from support.gguf.twins import assert_twins, logprobs

pytestmark = pytest.mark.full

LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5]}
LONGROPE |= {"long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0], "partial_rotary_factor": 0.75}
QWEN_MOE = tiny.QWEN_MOE | {"norm_topk_prob": True}
CASES = {
    "llama": ("llama", {}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3, "head_dim": 16, "tie_word_embeddings": True}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "mistral": ("mistral", {"sliding_window": None}),
    "ministral3": ("ministral3", families.MINISTRAL3),
    "qwen2": ("qwen2", {"rope_parameters": YARN | {"rope_theta": 900.0}}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3moe": ("qwen3_moe", QWEN_MOE),
    "granite": ("granite", tiny.MULTIPLIERS),
    "granitemoe": ("granitemoe", tiny.GRANITE_MOE),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "phi3": ("phi3", families.PHI3),
    "longrope": (
        "phi3",
        {"hidden_size": 64, "rope_parameters": LONGROPE, "original_max_position_embeddings": 64},
    ),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", {"sliding_window": 33, "rope_parameters": families.ROPE_BY_LAYER_TYPE}),
}
FUSED = ("llama with biases", "qwen2", "qwen3moe")


@pytest.mark.parametrize(
    ("case", "flags"),
    [*((case, "") for case in CASES), *((c, "--fuse-qkv") for c in FUSED)],
)
def test_a_converted_file_matches_its_twin(tmp_path, case, flags):
    model_type, settings = CASES[case]
    folder = tmp_path / "model"
    tiny.write_model(folder, model_type, num_hidden_layers=4, **settings)
    if case == "longrope":  # The converter looks for this beside the RoPE settings.
        edit_json(folder / "config.json", partial_rotary_factor=0.75)
    assert_twins(convert(folder, *flags.split()), folder)


@pytest.mark.parametrize("type_name", ["Q4_K_M", "Q3_K_M", "Q5_1", "IQ4_XS"])
def test_a_file_that_llama_cpp_has_quantised_and_split_is_served(tmp_path, type_name):
    """Rows of 288 are no multiple of a K type's block, so they fall back to other types."""
    sizes = {"hidden_size": 256, "intermediate_size": 288, "num_hidden_layers": 1}
    tiny.write_model(tmp_path / "model", **sizes)
    quantised = quantise(convert(tmp_path / "model"), type_name)
    (tmp_path / "splits").mkdir()
    command = [tool("llama-gguf-split"), "--split-max-tensors", "5", quantised, "splits/m"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    found = logprobs(tmp_path / "splits")
    np.testing.assert_array_equal(found, logprobs(quantised))
    decoded_by_llama_cpp = quantise(quantised, "F32", "--allow-requantize")
    assert_twins(quantised, decoded_by_llama_cpp, backend="torch")
