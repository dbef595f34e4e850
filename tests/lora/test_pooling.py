"""Adapters on embedders and classifiers, whose heads PEFT trains whole."""

import copy
import json

import pytest
import torch

from stoker import LLM, PoolingParams
from support.checkpoints.encoders import write_decoder, write_encoder, write_modules
from support.checkpoints.peft_adapters import TOKENS, edited_copy, request_for, write_adapter
from support.http.server import serve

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


def test_an_adapter_as_the_model_pools_as_its_own_modules_say(tmp_path):
    """The base has no modules, so by itself it would give its first row, normalised."""
    base = write_encoder(tmp_path / "base")
    twin = write_adapter(tmp_path / "a", None, model=base, target_modules=["query", "value"])

    def saved(name, **modules):
        folder = tmp_path / name
        edited_copy(tmp_path / "a", folder, base_model_name_or_path=str(tmp_path / "base"))
        (folder / "config.json").write_text(json.dumps({"hidden_size": 48}))
        write_modules(folder, normalize=False, length=50, **modules)
        (folder / "config.json").unlink()
        return folder

    with LLM(saved("mean"), dtype="float32") as llm:
        (output,) = llm.embed(PROMPT)
        with pytest.raises(ValueError, match="50"):
            llm.embed({"prompt_token_ids": TOKENS * 2})
    expected = twin(INPUT).last_hidden_state[0].mean(0).tolist()
    assert output.outputs.embedding == pytest.approx(expected, abs=1e-4)
    with pytest.raises(ValueError, match="Dense layers of its own"):
        LLM(saved("dense", dense=[(48, 8, torch.nn.Tanh)]))


PAIR = {"query": "a cat", "documents": ["a dog"]}
SCORING_BODIES = {"/rerank": PAIR, "/score": {"text_1": "a cat", "text_2": "a dog"}}
EMBEDDER_BODIES = SCORING_BODIES | {
    "/v1/embeddings": {"input": "a cat"},
    "/v2/embed": {"texts": ["a cat"]},
    "/pooling": {"input": "a cat", "task": "token_embed"},
}
RERANKER_BODIES = SCORING_BODIES | {"/classify": {"input": "a cat"}, "/pooling": {"input": "a cat"}}


def floats_in(value):
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [number for item in items for number in floats_in(item)]
    return [value] if isinstance(value, float) else []


@pytest.mark.full
@pytest.mark.parametrize(
    "head, bodies", [("", EMBEDDER_BODIES), ("ForSequenceClassification", RERANKER_BODIES)]
)
def test_every_pooling_route_answers_as_a_server_of_the_merged_twin(tmp_path, head, bodies):
    base = write_encoder(tmp_path / "base", head=head, num_labels=1)
    config = {"task_type": "SEQ_CLS" if head else None, "target_modules": ["query", "value"]}
    write_encoder(tmp_path / "twin", head=head, num_labels=1)  # for its tokenizer
    write_adapter(tmp_path / "a", None, model=base, **config).save_pretrained(tmp_path / "twin")

    def answers(server, model):
        return [floats_in(server.post(path, model=model, **body)) for path, body in bodies.items()]

    flags = "--dtype", "float32"
    with serve(tmp_path / "base", *flags, "--lora-modules", f"a={tmp_path}/a") as server:
        adapted, plain = answers(server, "a"), answers(server, "m")
    with serve(tmp_path / "twin", *flags) as server:
        for own, unadapted, expected in zip(adapted, plain, answers(server, "m"), strict=True):
            assert own == pytest.approx(expected, abs=1e-4) != unadapted
