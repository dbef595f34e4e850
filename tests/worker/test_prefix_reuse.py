"""What the prefix cache saves a hybrid model, and that neither it nor depth changes a bit."""

import random

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from stoker import LLM, SamplingParams
from stoker.contract.messages import Request, Submit
from stoker.contract.settings import PAGE_TOKENS, Settings
from stoker.schedule.cache.policy import Hit
from stoker.schedule.sequence import Sequence
from stoker.worker.loop import Worker
from support.checkpoints.tiny import write_hybrid
from support.marks import full

PARAMS = SamplingParams(seed=3, max_tokens=8, ignore_eos=True, logprobs=2, logit_bias={258: -100})


def tokens(seed, count):
    return random.Random(seed).choices(range(250), k=count)


@pytest.fixture(scope="module", params=["tiny-qwen3-next", "tiny-glm5-next"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    write_hybrid(folder, request.param, dtype=torch.bfloat16, max_position_embeddings=4096)
    return folder


@pytest.fixture(scope="module")
def cold(folder):
    with LLM(folder, enable_prefix_caching=False) as llm:
        yield llm


@pytest.fixture
def reused(folder, cold):
    """Runs prompts with and without the cache. Returns the cached counts, and the last reply."""

    def run(prompts, params=PARAMS):
        got, want = (each.generate(prompts, params, use_tqdm=False) for each in (warm, cold))
        assert [result.outputs for result in got] == [result.outputs for result in want]
        assert [result.prompt_logprobs for result in got] == [r.prompt_logprobs for r in want]
        return [result.num_cached_tokens for result in got], got[-1].outputs[0].token_ids

    with LLM(folder) as warm:
        yield run


def test_a_prompt_that_repeats_or_extends_an_earlier_one(reused):
    for length in (127, 128, 129, 700):
        prompt = tokens(length, length)
        assert reused([prompt])[0] == [0]
        assert min(reused([prompt, prompt + tokens(1, 90)])[0]) >= length - 64


def test_a_conversation_prefills_about_its_new_part(reused):
    history = []
    for turn, length in enumerate([200, 7, 33, 150, 64]):
        prompt = history + tokens(turn, 45)
        (cached,), reply = reused([prompt], replace(PARAMS, max_tokens=length))
        assert cached >= len(history) - 64
        history = prompt + reply


@pytest.mark.parametrize(
    "together, own", [(False, 3), (True, 200), full(False, 200), full(True, 3)]
)
def test_prompts_that_share_a_preamble(reused, together, own):
    prompts = [tokens(0, 1300) + tokens(1 + n, own + n) for n in range(20)]
    counts = reused(prompts)[0] if together else [reused([p])[0][0] for p in prompts]
    assert min(counts[2:]) >= 1300 - 64


def test_prompt_logprobs_are_whole_when_the_prompt_is_cached(reused):
    reused([tokens(0, 200)])
    assert reused([tokens(0, 200)], replace(PARAMS, prompt_logprobs=1))[0] == [0]


@pytest.mark.parametrize("budget", [1, 512])
def test_a_slot_keeps_nothing_of_the_request_before(folder, budget):
    settings = {"max_num_seqs": 1, "max_num_batched_tokens": budget}
    with LLM(folder, **settings) as fresh, LLM(folder, **settings) as used:
        want = fresh.generate([[5]], PARAMS)[0].outputs
        assert used.generate([tokens(0, 300), [5]], PARAMS)[1].outputs == want


def drain(worker):
    outputs = []
    while not worker.scheduler.is_idle:
        outputs += worker.run(worker.schedule()).outputs
    return outputs


def test_a_cache_salt_separates_snapshots_too(folder):
    worker = Worker.alone(Settings(model=""), folder)
    counts = []
    for salt in (b"a", b"b", b"a"):
        worker.handle(Submit(Request(0, tokens(0, 200), 200, PARAMS, 0, [], salt)))
        plan = worker.schedule()
        counts.append(plan.admitted[0][1])
        worker.run(plan)
        drain(worker)
    assert counts == [0, 0, 176]


def test_a_decode_at_position_174807_beside_a_chunk_of_2047(tmp_path):
    write_hybrid(tmp_path, "tiny-glm5-next", max_position_embeddings=327680)
    settings = Settings(model="", max_num_batched_tokens=2048, kv_cache_memory_bytes=64 << 20)
    one = replace(PARAMS, max_tokens=1)
    position, chunk = 174_807, Request(1, tokens(1, 2047), 2047, one, 0, [])

    def step(*, deep, beside):
        worker = Worker.alone(replace(settings, enable_prefix_caching=False), tmp_path)
        scheduler, rng = worker.scheduler, np.random.default_rng(0)
        if deep:  # as if it had been prefilled: every page and its state hold random numbers
            sequence = Sequence(Request(0, tokens(0, position + 1), position + 1, one, 0, []))
            pages = position // PAGE_TOKENS + 1
            scheduler.cache.admit(sequence, Hit(0, 0))
            sequence.num_computed_tokens = position
            scheduler.running[0] = sequence
            for buffer in (states := worker.executor.runner.states)._buffers:
                values = torch.tensor(rng.standard_normal((pages, 2 * buffer.shape[1])))
                buffer[:pages] = values.bfloat16().view(torch.float32).numpy()
            states._slots[sequence.state_slot] = rng.standard_normal(states._slots.shape[1])
        if beside:
            worker.handle(Submit(chunk))
        plan = worker.schedule()
        shape = [(start, end) for _, start, end in plan.chunks]
        decode = [(position, position + 1)] if deep else []
        prefill = [(0, 2047)] if beside else []
        assert shape == decode + prefill
        return worker.run(plan).outputs

    together = step(deep=True, beside=True)
    assert [(len(each.scores), each.finish_reason) for each in together] == [(1, "length")] * 2
    assert together == step(deep=True, beside=False) + step(deep=False, beside=True)
