"""Compares each encoder family, with each of its heads, with transformers."""

import json

import pytest
import safetensors.torch
import torch

from stoker.contract.errors import StartupError
from stoker.contract.pooling import PoolingSpec
from support.checkpoints.encoders import ENCODERS, write_encoder
from support.marks import full
from support.worker.pooling import INPUTS, PooledResults, assert_close, start_pooling
from support.worker.ranks import parallel_settings, ranks_in_threads

every_family = pytest.mark.parametrize("model_type", ENCODERS)
RAW_ROWS = PoolingSpec("token_embed", use_activation=False)


def outputs_of(oracle, field, inputs=INPUTS):
    return [getattr(oracle(torch.tensor([tokens])), field)[0] for tokens in inputs]


def hidden_states(oracle, inputs=INPUTS):
    return outputs_of(oracle.base_model, "last_hidden_state", inputs)


@every_family
@pytest.mark.parametrize("head", ["", "ForMaskedLM"])
@pytest.mark.parametrize("backend", ["native", full("torch")])
def test_hidden_states_match(tmp_path, model_type, head, backend):
    oracle = write_encoder(tmp_path, model_type, head)
    worker = start_pooling(tmp_path, backend=backend)
    want = hidden_states(oracle)
    assert_close(PooledResults(worker, spec=RAW_ROWS).arrays, want)
    # Without sentence-transformers' files, the embedding is the first token's, normalised.
    assert_close(PooledResults(worker).arrays, [rows[0] / rows[0].norm() for rows in want])


@pytest.mark.parametrize(
    "model_type, changes",
    [
        ("bert", {"hidden_act": "gelu_new"}),
        ("roberta", {}),
        ("xlm-roberta", {}),
        ("modernbert", {}),
        (
            "modernbert",
            {"classifier_pooling": "mean", "classifier_activation": "silu"}
            | dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True),
        ),
    ],
)
@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForTokenClassification"])
def test_classifiers_match(tmp_path, model_type, changes, head):
    oracle = write_encoder(tmp_path, model_type, head, num_labels=3, **changes)
    want = [logits.softmax(-1) for logits in outputs_of(oracle, "logits")]
    assert_close(PooledResults(start_pooling(tmp_path)).arrays, want, 2e-5)


def test_each_pair_gets_its_own_token_types(tmp_path):
    oracle = write_encoder(tmp_path, "bert", "ForSequenceClassification", num_labels=1)
    types = [[0] * 10 + [1] * 27, [0], [0] * 128, [0, 0, 1, 1, 1]]
    specs = [PoolingSpec("classify", token_types=bytes(each) * any(each)) for each in types]
    want = [
        oracle(torch.tensor([tokens]), token_type_ids=torch.tensor([each])).logits[0].sigmoid()
        for tokens, each in zip(INPUTS, types, strict=False)
    ]
    worker = start_pooling(tmp_path)
    assert_close(PooledResults(worker, INPUTS[:4], specs).arrays, want, 1e-5)
    # The next step must not keep them.
    untyped = outputs_of(oracle, "logits", INPUTS[:1])[0].sigmoid()
    assert_close(PooledResults(worker, INPUTS[:1]).arrays, [untyped], 1e-5)


def test_modernberts_older_config_reads_like_the_newer(tmp_path):
    ropes = {"full_attention": 900.0, "sliding_attention": 50.0}
    oracle = write_encoder(
        tmp_path,
        "modernbert",
        layer_types=["full_attention", "sliding_attention"] * 2,
        rope_parameters={k: {"rope_type": "default", "rope_theta": v} for k, v in ropes.items()},
    )
    config = json.loads((tmp_path / "config.json").read_text())
    del config["layer_types"], config["rope_parameters"]
    config |= {"global_attn_every_n_layers": 2, "global_rope_theta": 900, "local_rope_theta": 50}
    (tmp_path / "config.json").write_text(json.dumps(config))
    got = PooledResults(start_pooling(tmp_path), spec=RAW_ROWS).arrays
    assert_close(got, hidden_states(oracle))


def test_berts_older_tensor_names_are_read(tmp_path):
    oracle = write_encoder(tmp_path, "bert", "ForPreTraining")
    tensors = {"bert.embeddings.position_ids": torch.arange(130)[None]}
    for name, tensor in safetensors.torch.load_file(tmp_path / "model.safetensors").items():
        older = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        tensors[older] = tensor.clone()
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    got = PooledResults(start_pooling(tmp_path), spec=RAW_ROWS).arrays
    assert_close(got, hidden_states(oracle))


@pytest.mark.parametrize("model_type", ["bert", "modernbert"])
@pytest.mark.parametrize("layout", ["tp=2", full("tp=4")])
def test_ranks_match(tmp_path, model_type, layout):
    oracle = write_encoder(tmp_path, model_type, "ForSequenceClassification", num_labels=3)
    with ranks_in_threads(tmp_path, dtype="float32", **parallel_settings(layout)) as (worker, *_):
        got = PooledResults(worker).arrays
    assert_close(got, [logits.softmax(-1) for logits in outputs_of(oracle, "logits")], 2e-5)


@pytest.mark.parametrize("model_type", ["bert", "modernbert"])
def test_int8_stays_close_and_is_smaller(tmp_path, model_type):
    oracle = write_encoder(tmp_path, model_type, hidden_size=128, intermediate_size=256)
    worker = start_pooling(tmp_path, quantization="int8")
    for got, rows in zip(PooledResults(worker).arrays, hidden_states(oracle), strict=True):
        assert 0.98 < got @ (rows[0] / rows[0].norm()).numpy() < 1 - 1e-7
    stored_bytes = (tmp_path / "model.safetensors").stat().st_size
    assert worker.declaration.manifest.weight_bytes < 0.4 * stored_bytes


@pytest.mark.parametrize(
    "model_type, limit", [("bert", 130), ("xlm-roberta", 128), ("modernbert", 130)]
)
def test_the_context_ends_with_the_positions(tmp_path, model_type, limit):
    write_encoder(tmp_path, model_type)
    assert start_pooling(tmp_path).declaration.max_model_len == limit
    with pytest.raises(StartupError, match=f"more than the model's {limit} positions"):
        start_pooling(tmp_path, max_model_len=limit + 1)


@pytest.mark.parametrize(
    "model_type, field, value",
    [
        ("bert", "position_embedding_type", "alibi"),
        ("bert", "is_decoder", True),
        ("roberta", "hidden_act", "relu"),
        ("modernbert", "hidden_activation", "silu"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, model_type, field, value):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, field: value}))
    with pytest.raises(StartupError, match=f"{field} .* is not implemented"):
        start_pooling(tmp_path)


@every_family
def test_a_config_alone_runs_on_random_weights(tmp_path, model_type):
    write_encoder(tmp_path, model_type, "ForSequenceClassification", num_labels=3)
    (tmp_path / "model.safetensors").unlink()
    (scores,) = PooledResults(start_pooling(tmp_path, load_format="dummy"), INPUTS[:1]).arrays
    assert scores.shape == (3,) and scores.sum() == pytest.approx(1)
