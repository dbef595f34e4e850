"""Adapters on embedders and classifiers, whose heads PEFT trains whole."""

import copy

import pytest
import torch

from stoker import LLM, PoolingParams
from support.checkpoints.encoders import write_decoder, write_encoder, write_modules
from support.checkpoints.peft_adapters import TOKENS, edited_copy, request_for, write_adapter

SETTINGS = {"dtype": "float32", "enable_lora": True, "max_loras": 2, "max_model_len": 64}
PROMPT = {"prompt_token_ids": TOKENS}
INPUT = torch.tensor([TOKENS])
RAW = PoolingParams(use_activation=False)


def test_an_embedder(tmp_path):
    base = write_encoder(tmp_path / "base")
    write_modules(tmp_path / "base", normalize=False)
    # "dense" also matches BERT's pooler, which mean pooling never runs.
    targets = ["query", "dense", "word_embeddings"]
    twin = write_adapter(tmp_path / "a", None, model=base, target_modules=targets)
    expected = twin(INPUT).last_hidden_state[0].mean(0).tolist()
    classifier = {"base_model.model.classifier.weight": torch.ones(2, 48)}
    edited_copy(tmp_path / "a", tmp_path / "b", lambda tensors: tensors | classifier)
    with LLM(tmp_path / "base", **SETTINGS) as llm:
        adapted, plain = llm.embed([PROMPT] * 2, lora_request=[request_for(tmp_path / "a"), None])
        with pytest.raises(ValueError, match=r"has a classifier .* no .classifier.weight"):
            llm.embed(PROMPT, lora_request=request_for(tmp_path / "b"))
    assert adapted.outputs.embedding == pytest.approx(expected, abs=1e-4)
    assert plain.outputs.embedding != pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize(
    "family, targets",
    [
        ("bert", ["value", "dense"]),
        pytest.param("xlm-roberta", ["value", "dense"], marks=pytest.mark.full),
        pytest.param("modernbert", ["Wqkv", "Wi", "Wo", "dense"], marks=pytest.mark.full),
        pytest.param("qwen3", "all-linear", marks=pytest.mark.full),
    ],
)
def test_a_classifier_has_each_adapters_own_head(tmp_path, family, targets):
    write = write_decoder if family == "qwen3" else write_encoder
    base = write(tmp_path / "base", family, "ForSequenceClassification", num_labels=3)
    config = {"task_type": "SEQ_CLS", "target_modules": targets}
    twins = [
        write_adapter(tmp_path / name, None, model=copy.deepcopy(base), **config | more)
        for name, more in (("a", {"seed": 1}), ("b", {"seed": 2, "use_dora": True}))
    ]

    def two_labels(tensors):
        return {k: v[:2] if len(v) == 3 else v for k, v in tensors.items()}

    requests = [request_for(tmp_path / "a"), request_for(tmp_path / "b"), None]
    with LLM(tmp_path / "base", **SETTINGS) as llm:

        def logits(requests):
            prompts = [PROMPT] * len(requests)
            outputs = llm.classify(prompts, pooling_params=RAW, lora_request=requests)
            return [each.outputs.probs for each in outputs]

        together = logits(requests)
        assert together == [logits([request])[0] for request in requests]
        with pytest.raises(ValueError, match="as many labels"):
            logits([request_for(edited_copy(tmp_path / "a", tmp_path / "c", two_labels))])
    for served, twin in zip(together, [*twins, base], strict=True):
        assert served == pytest.approx(twin(INPUT).logits[0].tolist(), abs=1e-4)
