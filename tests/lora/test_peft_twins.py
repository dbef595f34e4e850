"""Adapters that PEFT made give the logprobs of their merged twins."""

import pytest

from stoker import LLM
from support.checkpoints import tiny as tiny_models
from support.checkpoints.peft_adapters import (
    edited_copy,
    request_for,
    served_logprobs,
    twin_logprobs,
    write_adapter,
)
from support.checkpoints.quantised import FORMATS, quantise_folder, write_quantisable

TABLES = ["embed_tokens", "lm_head", "v_proj"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def assert_matches(llm, folder, twin):
    expected = twin_logprobs(twin)
    assert served_logprobs(llm, request_for(folder)) == pytest.approx(expected, abs=1e-4)
    assert served_logprobs(llm, None) != pytest.approx(expected, abs=1e-2)


@pytest.fixture(scope="module")
def dense(tiny):
    with LLM(tiny, dtype="float32", max_model_len=64, enable_lora=True) as llm:
        yield llm


@pytest.fixture(scope="module")
def moe_folder(tmp_path_factory):
    """Its hidden size is that of an expert's gate and up together, so that stack is square."""
    folder = tmp_path_factory.mktemp("moe")
    tiny_models.write_model(folder, "qwen3_moe", tie_word_embeddings=True, **tiny_models.QWEN_MOE)
    return folder


@pytest.fixture(scope="module")
def moe(moe_folder):
    with LLM(moe_folder, dtype="float32", max_model_len=64, enable_lora=True) as llm:
        yield llm


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"target_modules": ["k_proj", "up_proj"], "r": 16, "layers_to_transform": [1]},
        {"use_rslora": True, "r": 9},
        {
            "rank_pattern": {r"0\.self_attn\.[qv]_proj": 7, "q_proj": 2, "proj": 11},
            "alpha_pattern": {"mlp.down_proj": 20, "^model.layers.1.mlp.*": 1},
            "use_rslora": True,
        },
        {"use_dora": True},
        {"target_modules": TABLES},
        {"target_modules": TABLES, "use_dora": True},
    ],
    ids=["plain", "some modules", "rslora", "patterns", "dora", "tables", "dora on tables"],
)
def test_a_dense_models_adapter(dense, tiny, tmp_path, config):
    assert_matches(dense, tmp_path, write_adapter(tmp_path, tiny, **config))


def test_an_adapter_of_the_bare_model_in_bf16(dense, tiny, tmp_path):
    """Its names lack a level, and its saved tables are rounded as a trainer's would be."""
    twin = write_adapter(tmp_path / "a", tiny, target_modules=TABLES)

    def edit(tensors):
        return {
            name.replace(".model.model.", ".model."): each if "lora_" in name else each.bfloat16()
            for name, each in tensors.items()
        }

    assert_matches(dense, edited_copy(tmp_path / "a", tmp_path / "b", edit), twin)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"target_modules": [], "target_parameters": EXPERTS, "rank_pattern": {EXPERTS[1]: 3}},
        {"target_modules": [], "target_parameters": EXPERTS[:1]},
        {"target_modules": [], "target_parameters": EXPERTS[1:]},
        {
            "target_modules": [],
            "target_parameters": ["mlp.gate.weight"],
            "alpha_pattern": {"gate.weight": 30},
        },
        # Merging one of two tied tables would change both, so these twins stay unmerged.
        {"target_modules": ["embed_tokens"], "merge": False},
        {"target_modules": ["lm_head"], "merge": False},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True, "merge": False},
    ],
    ids=["all", "both stacks", "gate and up", "down", "router", "embedding", "head", "tied"],
)
def test_an_adapter_of_experts_or_tied_tables(moe, moe_folder, tmp_path, config):
    assert_matches(moe, tmp_path, write_adapter(tmp_path, moe_folder, **config))


def by_expert(tensors):
    """Returns the factors of each stack as [experts, rank, inputs] and [experts, outputs, rank]."""
    experts = tiny_models.QWEN_MOE["num_experts"]
    for name, a in tensors.items():
        if name.endswith(".lora_A.weight"):
            module = name.removesuffix(".lora_A.weight")
            b = tensors[f"{module}.lora_B.weight"]
            b = b.reshape(len(b), -1, experts).permute(2, 0, 1)
            yield module, a.reshape(experts, -1, a.shape[1]), b


def by_projection(tensors):
    for module, a, b in by_expert(tensors):
        parts = {"w1": b[:, :24], "w3": b[:, 24:]} if "base_layer" in module else {"w2": b}
        for projection, part in parts.items():
            yield module.removesuffix(".base_layer"), projection, a, part


def one_module_for_each_expert(tensors):
    """This is how PEFT saved experts while transformers gave each its own modules."""
    names = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
    return {
        f"{module}.{expert}.{names[projection]}.lora_{letter}.weight": each
        for module, projection, a, b in by_projection(tensors)
        for letter, factor in (("A", a), ("B", b))
        for expert, each in enumerate(factor)
    }


def one_tensor_for_each_projection(tensors):
    return {
        f"{module}.{projection}.lora_{letter}.weight": factor
        for module, projection, a, b in by_projection(tensors)
        for letter, factor in (("A", a), ("B", b))
    }


def swapped_as_in_older_peft(tensors):
    swapped = {}
    for module, a, b in by_expert(tensors):
        swapped[f"{module}.lora_A.weight"] = b.transpose(1, 2).flatten(0, 1)
        swapped[f"{module}.lora_B.weight"] = a.permute(2, 1, 0).flatten(1)
    return swapped


@pytest.mark.parametrize(
    "layout", [one_module_for_each_expert, one_tensor_for_each_projection, swapped_as_in_older_peft]
)
def test_other_layouts_of_experts(moe, moe_folder, tmp_path, layout):
    twin = write_adapter(tmp_path / "a", moe_folder, target_modules=[], target_parameters=EXPERTS)
    assert_matches(moe, edited_copy(tmp_path / "a", tmp_path / "b", layout), twin)


def test_experts_that_share_a_factor(moe, moe_folder, tmp_path):
    """The shared factors are those on the side of the hidden state: A of gate and up, B of down."""
    write_adapter(tmp_path / "a", moe_folder, target_modules=[], target_parameters=EXPERTS)
    twin = tiny_models.load_oracle(moe_folder).requires_grad_(False)

    def share_and_merge(tensors):
        shared = {}
        for module, projection, a, b in by_projection(tensors):
            a, b = (a, b[:1]) if projection == "w2" else (a[:1], b)
            shared[f"{module}.{projection}.lora_A.weight"] = a
            shared[f"{module}.{projection}.lora_B.weight"] = b
            experts = twin.get_submodule(module.removeprefix("base_model.model."))
            gate, up = experts.gate_up_proj.chunk(2, dim=1)
            {"w1": gate, "w2": experts.down_proj, "w3": up}[projection].add_(6 / 4 * b @ a)
        return shared

    assert_matches(moe, edited_copy(tmp_path / "a", tmp_path / "b", share_and_merge), twin)


@pytest.mark.full
@pytest.mark.parametrize("name", ["awq", "gptq reordered", "block fp8", "exl3"])
def test_a_quantised_copy_of_the_base(tmp_path, name):
    folder = write_quantisable(tmp_path / "packed", "llama")
    unpacked = quantise_folder(folder, FORMATS[name], lambda name: "_proj" in name)
    with LLM(folder, dtype="float32", max_model_len=64, enable_lora=True) as llm:
        for kind, config in {"lora": {}, "dora": {"use_dora": True}}.items():
            assert_matches(llm, tmp_path / kind, write_adapter(tmp_path / kind, unpacked, **config))
