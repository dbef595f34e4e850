"""An adapter of every linear layer, under the names that transformers gives each family's."""

import pytest
import torch

from stoker import LLM
from support.checkpoints import tiny
from support.checkpoints.families import FAMILIES, Family
from support.checkpoints.peft_adapters import (
    edited_copy,
    request_for,
    served_logprobs,
    twin_logprobs,
    write_adapter,
)
from support.files import CONFIGS

OTHERS = [Family("tiny-qwen3-next"), Family("tiny-glm5-next")]
TOWERS = ("vis", "projector", "connector")  # parts of the names of the modules outside the text's


def write_family(folder, family):
    changes = family.changes or {}
    if (CONFIGS / f"{family.name}.json").exists():
        oracle = tiny.write_hybrid(folder, family.name, **changes)
    else:
        oracle = tiny.write_model(folder, family.name, **{"num_hidden_layers": 4} | changes)
    if family.rewrite:
        family.rewrite(folder)
    return oracle


def every_target(model):
    """Returns a `LoraConfig`'s arguments for the text's linear layers and stacks of experts."""
    modules = [
        name
        for name, module in model.named_modules()
        if type(module) is torch.nn.Linear
        and not any(part in name for part in (*TOWERS, "lm_head"))
        # PEFT refuses a Mamba layer's, since a fused kernel may read the weight itself.
        and not name.endswith(("mamba.out_proj", "mixer.out_proj"))
    ]
    stacks = [
        name for name, each in model.named_parameters() if each.dim() == 3 and "experts" in name
    ]
    return {"target_modules": modules, "target_parameters": stacks}


@pytest.mark.full
@pytest.mark.parametrize(
    "family", {each.name: each for each in FAMILIES + OTHERS}.values(), ids=lambda each: each.name
)
def test_an_adapter_matches_its_merged_twin(family, tmp_path):
    oracle = write_family(tmp_path / "base", family)
    twin = write_adapter(tmp_path / "a", None, model=oracle, **every_target(oracle))
    with LLM(tmp_path / "base", dtype="float32", max_model_len=64, enable_lora=True) as llm:
        served = served_logprobs(llm, request_for(tmp_path / "a"))
    assert served == pytest.approx(twin_logprobs(twin), abs=1e-4)


@pytest.mark.full
def test_an_adapter_may_name_the_tower_only_if_that_changes_nothing(tmp_path):
    oracle = write_family(tmp_path / "base", Family("tiny-gemma3"))
    twin = write_adapter(tmp_path / "trained", None, model=oracle, target_modules=["q_proj"])

    def untrain(tensors):
        return {k: 0 * v if "vision" in k and "lora_B" in k else v for k, v in tensors.items()}

    edited_copy(tmp_path / "trained", tmp_path / "untrained", untrain)
    expected = pytest.approx(twin_logprobs(twin), abs=1e-4)
    settings = {"dtype": "float32", "max_model_len": 64, "enable_lora": True}
    with LLM(tmp_path / "base", **settings) as llm:
        assert served_logprobs(llm, request_for(tmp_path / "untrained")) == expected
        with pytest.raises(ValueError, match="q_proj' is in the vision tower"):
            served_logprobs(llm, request_for(tmp_path / "trained"))
    with LLM(tmp_path / "base", language_model_only=True, **settings) as llm:
        assert served_logprobs(llm, request_for(tmp_path / "trained")) == expected
