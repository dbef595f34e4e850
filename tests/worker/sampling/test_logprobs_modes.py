"""--logprobs-mode, against transformers' logits and its own logits processors."""

import pytest
import torch
import transformers

from stoker import SamplingParams
from stoker.contract.errors import StartupError
from stoker.contract.messages import Request, Submit
from stoker.contract.settings import LOGPROBS_MODES, Settings
from support.marks import full
from support.worker.drafts import force_drafts
from support.worker.in_process import PROMPTS, Replies, start_worker
from support.worker.on_triton import start_on_triton

COMMON = {"max_tokens": 12, "logprobs": 20}
PARAMS = [
    SamplingParams(**COMMON, temperature=0.7, top_k=9, top_p=0.8, repetition_penalty=1.3),
    SamplingParams(**COMMON, temperature=0, top_k=2, logit_bias={5: 2.5}),
    SamplingParams(**COMMON, temperature=1.4, min_p=0.3, allowed_token_ids=list(range(40))),
    SamplingParams(**COMMON, temperature=0.5),
]


def expected_values(oracle, mode, tokens, params):
    """Returns a value for every token that may follow `tokens`."""
    ids = torch.tensor([tokens])
    with torch.no_grad():
        logits = oracle(ids).logits[:, -1]
    if mode.startswith("processed"):
        for token, bias in (params.logit_bias or {}).items():
            logits[0, token] += bias
        if params.allowed_token_ids:
            logits[0, len(params.allowed_token_ids) :] = -torch.inf
        processors = [transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)]
        if params.temperature:
            processors += [
                transformers.TemperatureLogitsWarper(params.temperature),
                transformers.MinPLogitsWarper(params.min_p),
                transformers.TopKLogitsWarper(params.top_k or logits.shape[1]),
                transformers.TopPLogitsWarper(params.top_p),
            ]
        logits = transformers.LogitsProcessorList(processors)(ids, logits)
    return logits[0] if mode.endswith("logits") else logits[0].log_softmax(0)


def assert_scored(score, token, expected):
    ids, values = zip((token, score.logprob), *score.best, strict=True)
    torch.testing.assert_close(torch.tensor(values), expected[list(ids)], atol=2e-4, rtol=0)
    best = expected.topk(len(score.best)).values
    torch.testing.assert_close(torch.tensor(values[1:]), best, atol=2e-4, rtol=0)
    assert score.rank == 1 + (expected > expected[token]).sum()


@pytest.mark.parametrize("mode", LOGPROBS_MODES)
@pytest.mark.parametrize("backend", ["native", full("triton")])
def test_each_mode_gives_what_it_names(tiny_and_oracle, mode, backend):
    folder, oracle = tiny_and_oracle
    prompts, all_params = PROMPTS, PARAMS
    if backend == "native":
        worker = start_worker(folder, dtype="float32", logprobs_mode=mode)
    else:
        worker, _ = start_on_triton(folder, logprobs_mode=mode)
        prompts, all_params = [prompt[:3] for prompt in PROMPTS[:3]], [p.clone() for p in PARAMS]
        for params in all_params:
            params.max_tokens = 2
    replies = Replies(worker, prompts, all_params)
    for prompt, params, tokens, scores in zip(prompts, all_params, *replies.bits, strict=False):
        assert len(scores) == params.max_tokens
        for index, score in enumerate(scores):
            expected = expected_values(oracle, mode, prompt + tokens[:index], params)
            assert_scored(score, tokens[index], expected)


@pytest.mark.parametrize("mode", LOGPROBS_MODES[1:])
def test_the_bits_are_the_same_alone_and_speculated_and_no_token_changes(tiny, mode):
    worker = start_worker(tiny, logprobs_mode=mode)
    together = Replies(worker, params=PARAMS)
    assert together.tokens == Replies(start_worker(tiny), params=PARAMS).tokens
    assert Replies(worker, PROMPTS[:1], PARAMS).scores[0] == together.scores[0]

    config = {"method": "ngram", "num_speculative_tokens": 3, "enable_adaptive_verification": False}
    worker = start_worker(tiny, config, logprobs_mode=mode)
    force_drafts(worker, together.tokens, right=0.7)
    speculated = Replies(worker, params=PARAMS)
    assert speculated.accepted and speculated.bits == together.bits


@pytest.mark.parametrize("is_raw", [False, True])
@pytest.mark.parametrize("mode", ["processed_logprobs", "processed_logits"])
def test_a_prompt_is_never_processed_and_a_request_may_need_raw_logprobs(
    tiny_and_oracle, mode, is_raw
):
    folder, oracle = tiny_and_oracle
    worker = start_worker(folder, dtype="float32", logprobs_mode=mode)
    params = SamplingParams(
        max_tokens=1, temperature=0.3, prompt_logprobs=2, logprob_token_ids=[4, 200]
    )
    request = Request(0, [1, 2, 3], 3, params, 0, [], needs_raw_logprobs=is_raw)
    worker.handle(Submit(request))
    (output,) = worker.run(worker.schedule()).outputs
    mode = "raw_logprobs" if is_raw else mode
    raw = expected_values(oracle, mode.replace("processed", "raw"), [1, 2], params)
    assert_scored(output.prompt_scores[1], 3, raw)
    expected = expected_values(oracle, mode, [1, 2, 3], params)
    listed = {token: pytest.approx(float(expected[token]), abs=2e-4) for token in (4, 200)}
    assert dict(output.scores[0].best) == listed


def test_an_unknown_mode_is_refused():
    with pytest.raises(StartupError, match="--logprobs-mode must be one of raw_logprobs, "):
        Settings(model="", logprobs_mode="cooked")
