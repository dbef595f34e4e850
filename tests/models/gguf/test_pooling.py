"""A GGUF pools as the checkpoint that it was made from does, with no flag."""

import gguf
import numpy as np
import pytest
import tokenizers
import torch
from safetensors.numpy import load_file

from stoker import LLM
from support.checkpoints import tiny
from support.checkpoints.editing import edit_json
from support.checkpoints.encoders import (
    PUBLISHED_ENCODERS,
    write_decoder,
    write_encoder,
    write_modules,
)
from support.files import MINILM, PROSE_FILE, downloaded
from support.gguf.llama_cpp import checkout_on_path, convert, quantise
from support.gguf.tiny import HIDDEN, METADATA, llama_tensors, write_twin
from support.gguf.writing import write_gguf
from support.marks import full
from support.worker.pooling import INPUTS, PooledResults, start_pooling

CLASSIFIER = "ForSequenceClassification"
ONE_LABEL = {"id2label": {0: "relevance"}}
THREE_LABELS = {"id2label": {0: "low", 1: "middle", 2: "high"}}
TEXTS = [
    "How many people live in Berlin?",
    "Où est la bibliothèque ? 図書館",
    "def f(x):\n\treturn x",
]
TEXTS += [PROSE_FILE.read_text()[:700]]


def pooled(model, **settings):
    """Returns the result of each of a few inputs, and how the model pools."""
    worker = start_pooling(model, **settings)
    return np.stack(PooledResults(worker).arrays), worker.declaration.model.config.pooling


def assert_pools_alike(path, folder, **twin_settings):
    (found, pooling), (expected, twin) = pooled(path), pooled(folder, **twin_settings)
    assert (pooling.summary, pooling.labels) == (twin.summary, twin.labels)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def write_bert(folder, metadata, *, has_pooler=True):
    """Writes the GGUF of a BERT's checkpoint, with the names that the `gguf` package gives."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, 2)
    head = {"pooler.dense": "cls" if has_pooler else None, "classifier": "cls.output"}
    tensors = {}
    for name, values in load_file(folder / "model.safetensors").items():
        module, _, suffix = name.removeprefix("bert.").rpartition(".")
        if stored := head[module] if module in head else names.get_name(module):
            # As llama-quantize does, this stores a matrix of one row as a vector.
            tensors[f"{stored}.{suffix}"] = values[0] if values.shape[:-1] == (1,) else values
    sizes = {"block_count": 2, "context_length": 130, "embedding_length": 48}
    sizes |= {"feed_forward_length": 72, "attention.head_count": 4, "attention.causal": False}
    sizes["attention.layer_norm_epsilon"] = 1e-12
    return write_gguf(folder.with_suffix(".gguf"), "bert", sizes | metadata, tensors)


def test_an_encoder_pools_as_its_file_says(tmp_path):
    folder = tmp_path / "model"
    write_encoder(folder, type_vocab_size=1)
    write_modules(folder, "mean")
    assert_pools_alike(write_bert(folder, {"pooling_type": 1}, has_pooler=False), folder)


def test_an_encoder_with_a_head_is_a_classifier(tmp_path, caplog):
    folder = tmp_path / "model"
    write_encoder(folder, head=CLASSIFIER, **ONE_LABEL)
    assert_pools_alike(write_bert(folder, {"classifier.output_labels": ["relevance"]}), folder)
    assert "lacks the layer" not in caplog.text


def test_a_bert_without_its_pooler_scores_as_in_llama_cpp_and_warns(tmp_path, caplog):
    folder = tmp_path / "model"
    oracle = write_encoder(folder, head=CLASSIFIER, **ONE_LABEL)
    scores, _ = pooled(write_bert(folder, {}, has_pooler=False))
    assert "lacks the layer before its classifier" in caplog.text
    first_rows = [oracle.bert(torch.tensor([each])).last_hidden_state[0, 0] for each in INPUTS]
    logits = oracle.classifier(torch.stack(first_rows))
    np.testing.assert_allclose(scores, logits.sigmoid(), atol=1e-4)


def test_a_decoder_pools_through_its_dense_modules(tmp_path):
    stored, twin = llama_tensors()
    dense = np.random.default_rng(0).normal(size=(24, HIDDEN)).astype(np.float32)
    stored["dense_2.weight"] = dense
    path = write_gguf(tmp_path / "model.gguf", "llama", METADATA | {"pooling_type": 3}, stored)
    found, pooling = pooled(path, backend="torch")
    assert pooling.summary.startswith("embed (24 dimensions, LAST pooling, normalised)")
    rows, _ = pooled(write_twin(tmp_path / "twin", twin, model_type="llama"), runner="pooling")
    expected = rows @ dense.T
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "head", "settings"),
    [
        full("bert", "", {}),
        full("roberta", "", {}),
        full("roberta", CLASSIFIER, THREE_LABELS),
        full("xlm-roberta", "", {}),
        full("xlm-roberta", CLASSIFIER, ONE_LABEL),
        full("modernbert", "", {}),
        full("modernbert", CLASSIFIER, ONE_LABEL | {"classifier_pooling": "mean"}),
        full("modernbert", CLASSIFIER, THREE_LABELS | {"classifier_activation": "silu"}),
    ],
)
def test_a_converted_encoder_matches_its_twin(tmp_path, model_type, head, settings):
    folder = tmp_path / "model"
    write_encoder(folder, model_type, head, **settings)
    if model_type == "modernbert":  # The published configs repeat `norm_eps`, as llama.cpp needs.
        edit_json(folder / "config.json", layer_norm_eps=1e-5)
    if not head:
        write_modules(folder, "cls" if model_type == "xlm-roberta" else "mean")
    path = convert(folder)
    assert_pools_alike(path, folder)
    assert_pools_alike(quantise(path, "F32"), folder)


@pytest.mark.full
@pytest.mark.parametrize("model_type", ["qwen3", "gemma3_text"])
def test_a_converted_decoder_embeds_as_its_twin_does(tmp_path, model_type):
    folder = tmp_path / "model"
    is_gemma = model_type == "gemma3_text"
    gemma = {"num_hidden_layers": 6, "sliding_window": 21, "query_pre_attn_scalar": 16}
    write_decoder(folder, model_type, **gemma if is_gemma else {})
    write_modules(folder, "lasttoken")
    assert_pools_alike(convert(folder), folder)


@pytest.mark.full
@pytest.mark.parametrize("is_tied", [True, False])
def test_a_converted_qwen3_reranker_scores_yes_against_no(tmp_path, monkeypatch, is_tied):
    folder = tmp_path / "Qwen3-Reranker"
    tiny.write_model(folder, "qwen3", head_dim=16, tie_word_embeddings=is_tied)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save(str(folder / "tokenizer.json"))
    overrides = {"classifier_from_token": ["no", "yes"], "is_original_qwen3_reranker": True}
    with checkout_on_path():
        from conversion.base import TextModel
    # The converter knows a pre-tokenizer only by the tokens that a published vocabulary gives.
    monkeypatch.setattr(TextModel, "get_vocab_base_pre", lambda self, tokenizer: "qwen2")
    path = convert(folder, vocabulary=True)
    found, pooling = pooled(path)
    expected, twin = pooled(folder, runner="pooling", hf_overrides=overrides)
    assert pooling.classifier_tokens == twin.classifier_tokens and len(pooling.labels) == 1
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("name", [MINILM, PUBLISHED_ENCODERS["modernbert"]])
def test_a_published_embedder_gives_the_same_vectors_from_text(tmp_path, name):
    def embed(model):
        with LLM(str(model), dtype="float32") as llm:
            return np.array([each.outputs.embedding for each in llm.embed(TEXTS, use_tqdm=False)])

    folder = downloaded(name)
    path = convert(folder, outtype="f16", vocabulary=True, path=tmp_path / "model.gguf")
    expected = embed(folder)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    bounds = {path: 0.99999, quantise(path, "Q8_0"): 0.999, quantise(path, "Q4_K_M"): 0.97}
    for model, bound in bounds.items():
        cosine = (embed(model) * expected).sum(axis=1).min()
        print(f"\n{name}, {model.name}: lowest cosine {cosine:.6f}")
        assert cosine > bound
