"""Sampling and stopping through `LLM`, checked against the oracle's logits."""

import os
from collections import Counter

import pytest
import torch

from stoker import LLM, SamplingParams
from support.checkpoints.editing import copy_model, edit_json
from support.checkpoints.oracle import oracle_logprobs
from support.checkpoints.tiny import END, VOCABULARY, write_model
from support.processes import mebibytes, worker_pids

PROMPT = list(b"Once upon a time")


def reply(llm, prompt=PROMPT, **params):
    return llm.generate([prompt], SamplingParams(**params), use_tqdm=False)[0].outputs[0]


@pytest.mark.parametrize(
    "params", [{}, {"temperature": 0.5}, {"top_k": 4}, {"top_p": 0.4}, {"min_p": 0.3}]
)
def test_draws_follow_the_filtered_distribution(llm, tiny_and_oracle, params):
    logprobs = oracle_logprobs(tiny_and_oracle[1], PROMPT)[-1]
    shares, order = (logprobs / params.get("temperature", 1)).softmax(-1).sort(descending=True)
    kept = (shares >= params.get("min_p", 0) * shares[0]) & (
        shares.cumsum(0) - shares < params.get("top_p", 2)
    )
    kept[params.get("top_k", VOCABULARY) :] = False
    want = dict(
        zip(order[kept].tolist(), (shares[kept] / shares[kept].sum()).tolist(), strict=True)
    )

    results = llm.generate(
        [PROMPT] * 4, SamplingParams(n=1000, max_tokens=1, **params), use_tqdm=False
    )
    counts = Counter(made.token_ids[0] for result in results for made in result.outputs)
    assert counts.keys() <= want.keys()
    for token, share in want.items():
        assert abs(counts[token] - 4000 * share) < 5 * (4000 * share) ** 0.5 + 3


def test_penalties_and_bias_follow_their_formulas_and_leave_logprobs_raw(llm, tiny_and_oracle):
    oracle, bias = tiny_and_oracle[1], {65: 3.0, 101: 4.0}
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": -1.5}
    made = reply(
        llm, temperature=0, max_tokens=40, ignore_eos=True, logit_bias=bias, logprobs=0, **penalties
    )
    with torch.no_grad():
        rows = oracle(torch.tensor([PROMPT + made.token_ids])).logits[0, len(PROMPT) - 1 :]
    for step, (token, raw) in enumerate(zip(made.token_ids, rows, strict=False)):
        logits, before = raw.clone(), made.token_ids[:step]
        for biased, amount in bias.items():
            logits[biased] += amount
        for seen in {*PROMPT, *before}:
            logits[seen] *= 1 / 1.3 if logits[seen] > 0 else 1.3
        for seen, count in Counter(before).items():
            logits[seen] -= 0.4 * count - 1.5
        assert token == logits.argmax()
        assert made.logprobs[step][token].logprob == pytest.approx(
            raw.log_softmax(-1)[token].item(), abs=1e-4
        )
        assert made.logprobs[step][token].rank == 1 + (raw > raw[token]).sum()


def test_seeds(llm):
    def texts(seed):
        params = SamplingParams(n=3, seed=seed, ignore_eos=True)
        return [tuple(o.token_ids) for o in llm.generate("a", params, use_tqdm=False)[0].outputs]

    assert texts(7) == texts(7)
    assert len({*texts(7), *texts(8), *texts(None), *texts(None), *texts(-1), *texts(-1)}) == 18


def test_the_engines_seed_repeats_unseeded_requests(tiny):
    def run(seed):
        with LLM(tiny, seed=seed) as llm:
            return reply(llm, ignore_eos=True).token_ids

    assert run(1) == run(1) != run(2)


@pytest.mark.parametrize(
    "params", [{"temperature": 1e-7}, {"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}]
)
def test_the_narrowest_settings_are_greedy(llm, params):
    assert reply(llm, **params).token_ids == reply(llm, temperature=0).token_ids


def test_a_huge_top_k_is_no_limit(llm):
    assert reply(llm, seed=1, top_k=3 * 10**9).token_ids == reply(llm, seed=1).token_ids


def test_end_of_sequence_min_tokens_and_ignore_eos(llm):
    eager = {"temperature": 0, "logit_bias": {END: 100, 65: 50}}
    made = reply(llm, **eager)
    assert (made.token_ids, made.text, made.finish_reason, made.stop_reason) == (
        [END],
        "",
        "stop",
        None,
    )
    assert reply(llm, min_tokens=3, **eager).token_ids == [65, 65, 65, END]
    made = reply(llm, ignore_eos=True, max_tokens=2, **eager)
    assert (made.token_ids, made.text, made.finish_reason) == ([END, END], "", "length")
    assert (
        reply(llm, ignore_eos=True, max_tokens=1, skip_special_tokens=False, **eager).text == "</s>"
    )


def test_stop_token_ids(llm):
    forced = {"temperature": 0, "logit_bias": {66: 100, 65: 50}, "stop_token_ids": [66]}
    made = reply(llm, min_tokens=2, ignore_eos=True, **forced)
    assert (made.text, made.finish_reason, made.stop_reason) == ("AA", "stop", 66)
    assert reply(llm, include_stop_str_in_output=True, **forced).text == "B"


def test_stop_strings_wait_for_min_tokens_and_release_a_false_start(llm):
    only = {"allowed_token_ids": [65]}
    made = reply(llm, stop="AA", min_tokens=5, **only)
    assert (made.text, len(made.token_ids), made.stop_reason) == ("AAA", 5, "AA")
    made = reply(llm, stop="AAB", max_tokens=4, **only)
    assert (made.text, made.finish_reason) == ("AAAA", "length")


def test_a_logit_beyond_the_tokenizer_is_no_text(llm):
    made = reply(llm, allowed_token_ids=[VOCABULARY - 1], max_tokens=2, logprobs=1)
    assert (made.token_ids, made.text) == ([VOCABULARY - 1] * 2, "")


def test_a_reply_ends_with_the_context(llm):
    for max_tokens in (None, 10**12):
        made = reply(llm, [1] * 500, max_tokens=max_tokens, ignore_eos=True)
        assert (len(made.token_ids), made.finish_reason) == (12, "length")


def test_defaults_come_from_the_generation_config(tiny, tmp_path):
    folder = copy_model(tiny, tmp_path)
    edit_json(
        folder / "generation_config.json",
        do_sample=True,
        top_k=1,
        max_new_tokens=3,
        eos_token_id=[65, 66],
    )
    with LLM(folder) as llm:
        assert llm.get_default_sampling_params() == SamplingParams(top_k=1, max_tokens=3)
        made = llm.generate([PROMPT], use_tqdm=False)[0].outputs[0]
        assert made.token_ids == reply(llm, temperature=0, max_tokens=3).token_ids
    with LLM(folder, generation_config="vllm") as llm:
        assert llm.get_default_sampling_params() == SamplingParams()
        for end in (66, END):
            assert reply(llm, allowed_token_ids=[end]).finish_reason == "stop"
    with LLM(tiny, generation_config=folder) as llm:
        assert llm.get_default_sampling_params().top_k == 1


@pytest.mark.full
def test_scoring_whole_contexts_at_once_takes_bounded_memory(tmp_path):
    write_model(tmp_path, vocab_size=40_000, max_position_embeddings=512)
    settings = {"max_num_batched_tokens": 2048, "kv_cache_memory_bytes": 129 * 4096}
    others = set(worker_pids(os.getpid()))
    with LLM(tmp_path, **settings) as llm:
        (worker,) = set(worker_pids(os.getpid())) - others
        before = mebibytes(worker, "VmHWM")
        params = SamplingParams(max_tokens=1, prompt_logprobs=20)
        results = llm.generate([[n] * 511 for n in range(4)], params)
        assert [len(each.prompt_logprobs) for each in results] == [511] * 4
        assert mebibytes(worker, "VmHWM") - before < 50  # the step's logits come to 312 MiB
