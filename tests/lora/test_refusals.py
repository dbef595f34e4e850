"""A bad adapter is refused by name, is never served as the base, and disturbs nothing."""

import json
import shutil

import pytest
import torch

from stoker import LLM
from stoker.lora.request import LoRARequest
from support.checkpoints.editing import edit_json
from support.checkpoints.peft_adapters import (
    edited_copy,
    request_for,
    served_logprobs,
    twin_logprobs,
    write_adapter,
)
from support.checkpoints.tiny import write_model
from support.commands import plan_facts

LAYER = "base_model.model.model.layers.0"
Q_A = f"{LAYER}.self_attn.q_proj.lora_A.weight"
Q_B = f"{LAYER}.self_attn.q_proj.lora_B.weight"
TABLE = "base_model.model.model.embed_tokens.base_layer.weight"


@pytest.fixture(scope="module")
def good(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("good")
    twin = write_adapter(folder, tiny, target_modules=["q_proj", "o_proj", "embed_tokens"])
    return folder, twin_logprobs(twin)


@pytest.fixture(scope="module")
def model(tiny, good):
    with LLM(tiny, dtype="float32", max_model_len=64, enable_lora=True, max_lora_rank=8) as llm:
        yield llm
        assert served_logprobs(llm, request_for(good[0])) == pytest.approx(good[1], abs=1e-4)


def assert_refused(llm, folder, cause):
    known = llm.list_loras()
    with pytest.raises(ValueError, match=f"LoRA adapter '{folder.name}' cannot be loaded") as error:
        served_logprobs(llm, request_for(folder))
    assert cause in str(error.value)
    assert llm.list_loras() == known


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"peft_type": "IA3"}, "'peft_type' to 'IA3'"),
        ({"bias": "lora_only"}, "'bias'"),
        ({"lora_bias": True}, "'lora_bias'"),
        ({"alora_invocation_tokens": [5]}, "'alora_invocation_tokens'"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "'layer_replication'"),
        ({"trainable_token_indices": [3]}, "'trainable_token_indices'"),
        ({"init_lora_weights": "pissa_niter_4"}, "'init_lora_weights'"),
        ({"init_lora_weights": "OLoRA"}, "'init_lora_weights'"),
        ({"use_qalora": True}, "'use_qalora'"),
        ({"arrow_config": {}}, "'arrow_config'"),
        ({"use_next_years_variant": True}, "'use_next_years_variant'"),
        ({"modules_to_save": ["lm_head"]}, "'modules_to_save'"),
        ({"r": 9}, "the rank 9, which is over the 8 of --max-lora-rank"),
        ({"rank_pattern": {"o_proj": 64}}, "o_proj' has the rank 64, which is over the 8"),
        ({"r": 2}, "the rank 2, but lora_A has the shape"),
        ({"r": 0}, "r in adapter_config.json"),
        ({"lora_alpha": "much"}, "lora_alpha"),
        ({"lora_alpha": float("nan")}, "must be finite"),
        ({"lora_alpha": 1e300}, "must be finite"),
        ({"alpha_pattern": {"q_(": 1}}, "'q_(', which is not a regex"),
        ({"use_dora": True}, "has no lora_magnitude_vector"),
    ],
)
def test_a_config_that_cannot_be_served(model, good, tmp_path, fields, cause):
    assert_refused(model, edited_copy(good[0], tmp_path / "bad", **fields), cause)


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): each for name, each in tensors.items()}


def changed(name, change):
    return lambda tensors: tensors | {name: change(tensors.get(name))}


@pytest.mark.parametrize(
    "edit, cause",
    [
        (renamed("o_proj", "out_proj"), "self_attn.out_proj' is not in this model"),
        (renamed("layers.1.", "layers.7."), "'model.layers.7.self_attn."),
        (renamed("self_attn.o_proj", "input_layernorm"), "input_layernorm' cannot take an adapter"),
        (lambda tensors: {Q_A: tensors[Q_A]}, "q_proj' has no lora_B"),
        (lambda tensors: {}, "adapts none of the model's modules"),
        (changed(Q_B, lambda b: b * float("inf")), "q_proj hold values that are not finite"),
        (changed(Q_B, lambda b: b.long()), "must hold floats"),
        (changed(Q_B, lambda b: b[0]), "it is for another base"),
        (changed(Q_B.replace("weight", "bias"), lambda _: torch.ones(48)), "lora_B.bias"),
        (changed(TABLE, lambda table: table.index_fill(0, torch.tensor(262), 1)), "differs from"),
        (changed(TABLE, lambda table: torch.cat([table, table[:2]])), "resized"),
        (changed(f"{LAYER}.input_layernorm.weight", lambda _: torch.ones(48)), "input_layernorm"),
        (changed("base_model.model.score.weight", lambda _: torch.ones(2, 48)), "score.weight"),
    ],
)
def test_tensors_that_do_not_fit(model, good, tmp_path, edit, cause):
    assert_refused(model, edited_copy(good[0], tmp_path / "bad", edit), cause)


@pytest.mark.parametrize(
    "family, sizes, cause",
    [
        ("llama", {"hidden_size": 64}, "but this model's has 48 inputs"),
        ("llama", {"num_hidden_layers": 1}, "which has fewer layers"),
    ],
)
def test_an_adapter_for_another_base_that_is_not_at_hand(model, tmp_path, family, sizes, cause):
    write_model(tmp_path / "other", family, **sizes)
    write_adapter(tmp_path / "bad", tmp_path / "other", target_modules=["q_proj"])
    shutil.rmtree(tmp_path / "other")
    assert_refused(model, tmp_path / "bad", "it is for another base")
    assert_refused(model, tmp_path / "bad", cause)


@pytest.mark.parametrize(
    "field, value",
    [
        ("model_type", "qwen2"),
        ("model_type", "llama4"),
        ("num_hidden_layers", 1),
        ("num_attention_heads", 2),
    ],
)
def test_another_base_whose_shapes_fit(model, tiny, good, tmp_path, field, value):
    edit_json(shutil.copy(tiny / "config.json", tmp_path / "config.json"), **{field: value})
    bad = edited_copy(good[0], tmp_path / "bad", base_model_name_or_path=str(tmp_path))
    cause = f"has the {field} {value!r}, and this model"
    assert_refused(model, bad, cause)
    with pytest.raises(ValueError, match=cause):
        plan_facts(tiny, f"--lora-modules bad={bad}")


def test_a_relative_of_the_base_gets_a_warning(model, tiny, good, tmp_path, caplog):
    base = shutil.copytree(tiny, tmp_path / "fine-tuned")
    edit_json(base / "config.json", quantization_config={"quant_method": "awq"}, vocab_size=320)
    folder = edited_copy(good[0], tmp_path / "a", base_model_name_or_path=str(base))
    assert served_logprobs(model, request_for(folder)) == pytest.approx(good[1], abs=1e-4)
    assert "fits this model, but was made for" in caplog.text


def test_files_that_are_missing_damaged_or_pickled(model, good, tmp_path):
    folder = tmp_path / "bad"
    assert_refused(model, folder, "there is no folder")
    weights = edited_copy(good[0], folder) / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    assert_refused(model, folder, "adapter_model.safetensors is truncated")
    weights.write_bytes(b"")
    assert_refused(model, folder, "adapter_model.safetensors is empty")
    weights.unlink()
    assert_refused(model, folder, "there is no adapter_model.safetensors")
    torch.save({}, folder / "adapter_model.bin")
    assert_refused(model, folder, "adapter_model.bin, which is a pickle")


def test_a_config_as_windows_saves_it_and_with_a_trainers_own_fields(model, good, tmp_path):
    fields = {"peft_type": "lora", "lorap_emb_lr": 1e-6, "loftq_config": {}, "rank_pattern": None}
    config = edited_copy(good[0], tmp_path / "a", **fields) / "adapter_config.json"
    text = json.dumps(json.loads(config.read_text()), indent=1)
    config.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert served_logprobs(model, request_for(tmp_path / "a")) == pytest.approx(good[1], abs=1e-4)


def test_a_wrong_lora_request(model, llm, good):
    with pytest.raises(ValueError, match="enable_lora=True"):
        served_logprobs(llm, request_for(good[0]))
    with pytest.raises(ValueError, match="1 prompts but 2 in lora_request"):
        served_logprobs(model, [None, None])
    with pytest.raises(TypeError, match="must be a LoRARequest"):
        served_logprobs(model, str(good[0]))
    with pytest.raises(ValueError, match="lora_int_id"):
        LoRARequest("a", 0, "b")
    with pytest.raises(ValueError, match="lora_path"):
        LoRARequest("a", 1)
