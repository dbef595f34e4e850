"""GGUFs of the recurrent, MLA and indexed families, as llama.cpp's own tools make them."""

import itertools

import numpy as np
import pytest
import torch

from stoker.weights.gguf.container import open_gguf
from support.checkpoints import qwen4, tiny
from support.checkpoints.editing import edit_json
from support.gguf import hybrids
from support.gguf.llama_cpp import checkout_on_path, convert, quantise
from support.gguf.packed import assert_same_drafts, decoded_tensors, logprobs_on_ranks
from support.gguf.twins import assert_twins, logprobs

pytestmark = pytest.mark.full

DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0}
NO_MAMBA = {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"}
# Each case has a checkpoint's writer, and changes to its config.
CASES = {
    "qwen3-next": (hybrids.write_qwen3_next, {}),
    "qwen3.5": (hybrids.write_qwen3_5, {}),
    "qwen3.5-untiled": (hybrids.write_qwen3_5, {"linear_num_value_heads": 2}),
    "qwen3.5-moe": (hybrids.write_qwen3_5_moe, {}),
    "qwen4-exp": (hybrids.write_qwen4_exp, {}),
    "nemotron-h": (hybrids.write_nemotron_h, {}),
    "nemotron-h-moe": (hybrids.write_nemotron_h_moe, {}),
    "granite": (hybrids.write_granite, {}),
    "granite-dense": (hybrids.write_granite, DENSE),
    "granite-no-mamba": (hybrids.write_granite, NO_MAMBA),
    "granite-dense-no-mamba": (hybrids.write_granite, DENSE | NO_MAMBA | {"intermediate_size": 44}),
    "lfm2": (hybrids.write_lfm2, {}),
    "lfm2-moe": (hybrids.write_lfm2_moe, {}),
    "deepseek-v3": (hybrids.write_deepseek_v3, {}),
    "deepseek-v3.2": (hybrids.write_deepseek_v32, {}),
    "kimi-k2.5": (hybrids.write_kimi, {}),
    "glm-4.7-flash": (hybrids.write_glm4_moe_lite, {}),
    "glm-dsa": (hybrids.write_glm_dsa, {}),
    "glm5-next": (hybrids.write_glm5_next, {}),
}
WITH_MTP = ("qwen", "nemotron-h-moe", "deepseek-v3.2", "glm")  # how those cases' names begin

# With these sizes, llama-quantize gives most matrices super-blocks.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}
EXPERTS = WIDE | {"moe_intermediate_size": 64}
QWEN = EXPERTS | {"linear_value_head_dim": 128, "shared_expert_intermediate_size": 64}
QWEN |= {"head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
MLA = EXPERTS | {"q_lora_rank": 64, "kv_lora_rank": 256, "qk_nope_head_dim": 32, "v_head_dim": 64}
NEMOTRON = EXPERTS | {"mamba_head_dim": 64, "head_dim": 64, "moe_latent_size": 64}
NEMOTRON |= {"moe_shared_expert_intermediate_size": 64}
KDA = {"num_heads": 2, "head_dim": 32, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0}
WIDE_CASES = {
    "qwen3-next": QWEN,
    "qwen3.5": QWEN,
    "qwen4-exp": QWEN | {"hc_lowrank": 32, "ple_embed_dim": 192},
    "nemotron-h-moe": NEMOTRON,
    "granite": WIDE | {"mamba_expand": 2, "mamba_d_head": 128, "shared_intermediate_size": 64},
    "lfm2-moe": EXPERTS,
    "deepseek-v3.2": MLA,
    "glm5-next": MLA | {"linear_attn_config": KDA},
}


def written(tmp_path, case, **more_changes):
    write, changes = CASES[case]
    write(tmp_path / "model", **changes | more_changes)
    return tmp_path / "model"


def copy_in_types(path, *type_names):
    """Returns a file that the checkout's own package has decoded, and then quantised again.

    Its matrices take these types in turn, and all other tensors are F32.
    """
    with checkout_on_path():
        import gguf

        reader = gguf.GGUFReader(path)
        copy = path.with_name(f"{'-'.join(type_names)}.gguf")
        writer = gguf.GGUFWriter(copy, reader.fields["general.architecture"].contents())
        for key, field in reader.fields.items():
            if not key.startswith(("GGUF.", "general.")):
                writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
        for tensor, type_name in zip(reader.tensors, itertools.cycle(type_names)):
            values = gguf.dequantize(tensor.data, tensor.tensor_type)
            is_matrix = values.ndim > 1 and values.shape[-1] % 32 == 0 and "norm" not in tensor.name
            kind = gguf.GGMLQuantizationType[type_name if is_matrix else "F32"]
            writer.add_tensor(tensor.name, gguf.quantize(values, kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    return copy


@pytest.mark.parametrize("case", CASES)
def test_a_file_matches_its_twin(tmp_path, case):
    folder = written(tmp_path, case)
    path = convert(folder)
    assert_twins(path, folder)
    if case.startswith(WITH_MTP):
        assert_same_drafts(path, folder)


@pytest.mark.parametrize(
    ("case", "flags"),
    [
        ("qwen3.5-moe", "--fuse-qkv --fuse-gate-up-exps --no-mtp"),
        ("qwen4-exp", "--fuse-gate-up-exps --no-mtp"),
        ("nemotron-h-moe", "--fuse-qkv"),
    ],
)
def test_the_converters_flags_change_no_answer(tmp_path, case, flags):
    folder = written(tmp_path, case)
    assert_twins(convert(folder, *flags.split()), folder)


@pytest.mark.parametrize("case", WIDE_CASES)
def test_a_quantised_file_stays_packed_on_one_rank_and_on_two(tmp_path, case):
    path = quantise(convert(written(tmp_path, case, **WIDE_CASES[case])), "Q4_K_M")
    assert not decoded_tensors(path)
    expected = logprobs(copy_in_types(path, "F32"))
    np.testing.assert_allclose(logprobs_on_ranks(path, "tp=2"), expected, atol=2e-4)
    # In bf16 the kernels round activations, which now and then changes a choice of experts. It
    # would often change a random indexer's choice of tokens, so here those take every token.
    dense = {"hf_overrides": {"index_topk": 128}}
    errors = np.abs(logprobs(path, dtype="bfloat16", **dense) - logprobs(path, **dense))
    assert np.median(errors) < 0.05 * expected.std()


@pytest.mark.parametrize("case", WIDE_CASES)
def test_every_matrix_may_have_a_type_of_its_own(tmp_path, case):
    """Unsloth's mixtures give different types to matrices that are multiplied as one."""
    floats = convert(written(tmp_path, case, **WIDE_CASES[case]))
    path = copy_in_types(floats, "Q8_0", "Q4_0", "BF16", "Q5_1", "MXFP4", "F16", "Q5_0")
    decoded = copy_in_types(path, "F32")
    np.testing.assert_allclose(logprobs_on_ranks(path, "tp=2"), logprobs(decoded), atol=5e-4)
    if case.startswith(WITH_MTP):
        assert_same_drafts(path, decoded)


def test_an_ngram_table_in_fp8_keeps_its_scale(tmp_path):
    folder = written(tmp_path, "qwen4-exp", dtype=torch.bfloat16)  # The converter keeps this type.
    qwen4.store_tables_as(folder, tiny.load_oracle(folder), torch.float8_e4m3fn)
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    path = convert(folder, outtype="auto")
    assert open_gguf(path).tensors["per_layer_token_embd.weight"].dtype == "F8_E4M3"
    assert_twins(path, folder)
    assert np.isfinite(logprobs(path, load_format="dummy")).all()
