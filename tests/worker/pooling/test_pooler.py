"""Pools tiny encoders and decoders in every way, and compares that with plain torch."""

import json

import pytest
import torch
from torch.nn import GELU, Identity, ReLU, Tanh
from torch.nn.functional import normalize

from stoker.contract.pooling import PoolingSpec
from support.checkpoints import tiny
from support.checkpoints.editing import edit_tensors
from support.checkpoints.encoders import write_decoder, write_encoder, write_modules
from support.marks import full
from support.worker.in_process import keep_in_flight
from support.worker.pooling import INPUTS, PooledResults, assert_close, start_pooling
from support.worker.ranks import ranks_in_threads


def weighted_mean(rows, first):
    weights = torch.arange(first + 1, first + len(rows) + 1)[:, None]
    return (rows * weights).sum(0) / weights.sum()


# Each takes the rows from a position on, and that position.
MODES = {
    "cls": lambda rows, first: rows[0],
    "lasttoken": lambda rows, first: rows[-1],
    "mean": lambda rows, first: rows.mean(0),
    "max": lambda rows, first: rows.max(0).values,
    "mean_sqrt_len_tokens": lambda rows, first: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": weighted_mean,
}
WRITERS = {"encoder": write_encoder, "decoder": write_decoder}
both_kinds = pytest.mark.parametrize("kind", WRITERS)
CACHED = PoolingSpec("embed", reads_prefix_cache=True)


def hidden_states(oracle, inputs=INPUTS):
    return [oracle.base_model(torch.tensor([each])).last_hidden_state[0] for each in inputs]


@both_kinds
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_is_right_and_has_the_same_bits_in_any_batch(tmp_path, kind, mode):
    oracle = WRITERS[kind](tmp_path)
    write_modules(tmp_path, mode)
    firsts = [3, 0, 40, 0, 15, 0]  # Some inputs begin with a prompt that is not pooled.
    specs = [PoolingSpec("embed", use_activation=False, first_pooled=first) for first in firsts]
    together = PooledResults(start_pooling(tmp_path), spec=specs)
    pairs = zip(hidden_states(oracle), firsts, strict=True)
    assert_close(together.arrays, [MODES[mode](rows[first:], first) for rows, first in pairs])
    assert together.step_tokens == [sum(map(len, INPUTS))]

    apart = PooledResults(start_pooling(tmp_path, max_num_batched_tokens=23), spec=specs)
    assert apart.bits == together.bits
    if kind == "encoder":  # No input is cut, and only one that is alone exceeds the budget.
        assert apart.step_tokens == [37, 1, 128, 21, 70]
    else:
        assert max(apart.step_tokens) == 23


@both_kinds
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_different_requests_share_a_step_and_keep_their_bits(tmp_path, kind, dtype):
    WRITERS[kind](tmp_path)
    write_modules(tmp_path, dense=[(48, 20, Tanh)])
    specs = [
        PoolingSpec(task, use_activation, dimensions)
        for task in ("embed", "token_embed")
        for use_activation, dimensions in ((True, None), (False, None), (True, 7))
    ]
    worker = start_pooling(tmp_path, dtype=dtype, max_num_batched_tokens=100)
    pairs = zip(INPUTS, specs, strict=True)
    alone = [PooledResults(worker, [tokens], spec).bits[0] for tokens, spec in pairs]
    assert PooledResults(worker, spec=specs).bits == alone
    assert PooledResults(worker, INPUTS[::-1], specs[::-1]).bits == alone[::-1]


@both_kinds
def test_the_order_is_pooling_dense_cutting_and_normalising(tmp_path, kind):
    oracle = WRITERS[kind](tmp_path)
    dense = write_modules(
        tmp_path, dense=[(48, 30, ReLU), (30, 30, GELU), (30, 9, Tanh), (9, 20, Identity)]
    )
    worker = start_pooling(tmp_path, max_num_batched_tokens=50)
    hidden = hidden_states(oracle)
    vectors = PooledResults(worker, spec=PoolingSpec("embed", dimensions=8)).arrays
    assert_close(vectors, [normalize(dense(rows.mean(0))[:8], dim=0) for rows in hidden], 1e-5)
    matrices = PooledResults(worker, spec=PoolingSpec("token_embed", dimensions=8)).arrays
    assert_close(matrices, [normalize(dense(rows)[:, :8]) for rows in hidden], 1e-5)


def test_an_encoder_holds_no_cache_and_keeps_to_max_num_seqs(tmp_path):
    write_encoder(tmp_path)
    worker = start_pooling(tmp_path, max_num_seqs=2, kv_cache_memory_bytes=None)
    assert sum(pages.nbytes for pages in worker.declaration.model.cache_pages.values()) < 100
    assert PooledResults(worker).step_tokens == [38, 133, 86]


@pytest.mark.parametrize("head", ["", "ForCausalLM"])
def test_a_decoder_reuses_a_prefix_only_for_its_last_token(tmp_path, head):
    oracle = write_decoder(tmp_path, head=head)
    worker = start_pooling(tmp_path, runner="pooling")
    first = PooledResults(worker, spec=CACHED)
    assert_close(first.arrays, [normalize(rows[-1], dim=0) for rows in hidden_states(oracle)])
    again = PooledResults(worker, spec=CACHED)
    assert again.cached == [32, 0, 112, 0, 0, 64]
    assert again.bits == first.bits
    every_row = PooledResults(worker, spec=PoolingSpec("token_embed", use_activation=False))
    assert not any(every_row.cached)
    assert_close(every_row.arrays, hidden_states(oracle))


@pytest.mark.parametrize(
    "model_type, head",
    [
        ("qwen3", "ForSequenceClassification"),
        ("llama", "ForTokenClassification"),
        full("qwen3_moe", "ForSequenceClassification"),
        full("gemma3_text", "ForSequenceClassification"),
    ],
)
def test_a_decoders_classifier_matches(tmp_path, model_type, head):
    sizes = tiny.QWEN_MOE if model_type == "qwen3_moe" else {}
    oracle = write_decoder(tmp_path, model_type, head, num_labels=3, **sizes)
    want = [oracle(torch.tensor([tokens])).logits[0].softmax(-1) for tokens in INPUTS]
    worker = start_pooling(tmp_path, max_num_batched_tokens=50)
    assert_close(PooledResults(worker).arrays, want, 2e-5)


def test_a_hybrid_pools(tmp_path):
    oracle = tiny.write_hybrid(tmp_path, "tiny-qwen3-next").requires_grad_(False)
    worker = start_pooling(tmp_path, convert="embed", max_model_len=128, max_num_batched_tokens=50)
    first = PooledResults(worker, spec=CACHED)
    assert_close(first.arrays, [normalize(rows[-1], dim=0) for rows in hidden_states(oracle)])
    again = PooledResults(worker, spec=CACHED)
    assert any(again.cached) and again.bits == first.bits


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_language_model_classifies_by_its_tokens(tmp_path, is_tied):
    oracle = write_decoder(tmp_path, head="ForCausalLM", tie_word_embeddings=is_tied)
    logits = [oracle(torch.tensor([tokens])).logits[0, -1] for tokens in INPUTS]
    reranker = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["n", "y"],
        "is_original_qwen3_reranker": True,
    }
    want = [each[list(b"ny")].softmax(0)[1:] for each in logits]
    assert_close(PooledResults(start_pooling(tmp_path, hf_overrides=reranker)).arrays, want, 2e-5)

    three = {"classifier_from_token": ["c", "a", "b"], "method": "no_post_processing"}
    worker = start_pooling(tmp_path, hf_overrides=three, convert="classify")
    want = [each[list(b"cab")].softmax(0) for each in logits]
    assert_close(PooledResults(worker).arrays, want, 2e-5)

    # This is how sentence-transformers saves such a reranker.
    kinds = {"": "Transformer", "1_LogitScore": "LogitScore"}
    modules = [{"path": k, "type": f"sentence_transformers.modules.{v}"} for k, v in kinds.items()]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    (tmp_path / "1_LogitScore").mkdir()
    (tmp_path / "1_LogitScore/config.json").write_text('{"true_token_id": 9, "false_token_id": 4}')
    worker = start_pooling(tmp_path, runner="pooling")
    want = [(each[9:10] - each[4]).sigmoid() for each in logits]
    assert_close(PooledResults(worker).arrays, want, 2e-5)


def test_logits_are_calibrated_and_steps_are_picked(tmp_path):
    oracle = write_decoder(tmp_path, head="ForTokenClassification", num_labels=4)
    config = {"pooling_type": "STEP", "logit_mean": 0.5, "logit_sigma": 2}
    worker = start_pooling(tmp_path, pooler_config=config, max_num_batched_tokens=4)
    inputs = [[5, 9, 6, 7, 8, 9, 9, 3], [5, 6]]
    spec = PoolingSpec("token_classify", False, step_tag_id=9, returned_columns=(3, 1))
    logits = oracle(torch.tensor(inputs[:1])).logits[0]
    want = (logits[[1, 5, 6]][:, [3, 1]] - 0.5) / 2
    assert_close(PooledResults(worker, inputs, spec).arrays, [want, torch.empty(0, 2)])


def test_a_result_that_is_not_finite_fails_only_its_input(tmp_path):
    oracle = write_encoder(tmp_path)
    table = oracle.embeddings.word_embeddings.weight.index_fill(0, torch.tensor(7), torch.nan)
    edit_tensors(tmp_path, {"embeddings.word_embeddings.weight": table})
    worker = start_pooling(tmp_path)
    before, broken, after = PooledResults(worker, [[3, 4], [5, 7], [3, 4]]).outputs
    assert broken.finish_reason == "error" and "not finite" in broken.fault
    assert [before.pooled.data] == [after.pooled.data] == PooledResults(worker, [[3, 4]]).bits


@both_kinds
@pytest.mark.parametrize("task", ["embed", "token_embed"])
def test_steps_in_flight_change_no_bit(tmp_path, kind, task):
    WRITERS[kind](tmp_path)
    write_modules(tmp_path)
    worker = start_pooling(tmp_path, max_num_batched_tokens=20)
    want = PooledResults(worker, spec=PoolingSpec(task)).bits
    keep_in_flight(worker, 3)
    assert PooledResults(worker, spec=PoolingSpec(task)).bits == want


def test_two_ranks_pool_a_decoder(tmp_path):
    oracle = write_decoder(tmp_path)
    dense = write_modules(tmp_path, dense=[(48, 20, Tanh)])
    with ranks_in_threads(tmp_path, dtype="float32", tensor_parallel_size=2) as (worker, *_):
        got = PooledResults(worker).arrays
    assert_close(got, [normalize(dense(rows.mean(0)), dim=0) for rows in hidden_states(oracle)])


@pytest.mark.parametrize("model_type", ["bert", full("modernbert"), full("qwen3")])
def test_triton_matches(tmp_path, model_type):
    write = write_decoder if model_type == "qwen3" else write_encoder
    oracle = write(tmp_path, model_type, num_hidden_layers=1 if model_type == "bert" else 2)
    dense = write_modules(tmp_path, dense=[(48, 20, ReLU)])
    small = {"max_model_len": 20, "max_num_batched_tokens": 20, "max_num_seqs": 3}
    worker = start_pooling(tmp_path, backend="triton", skip_kernel_check=True, **small)
    inputs = [INPUTS[3], INPUTS[1], INPUTS[4]]
    want = [normalize(dense(rows.mean(0)), dim=0) for rows in hidden_states(oracle, inputs)]
    assert_close(PooledResults(worker, inputs).arrays, want)
