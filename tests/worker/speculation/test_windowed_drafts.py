"""A draft model with a sliding window reads each step after the target has run it."""

import random

import pytest

from stoker import SamplingParams
from stoker.contract.messages import Request, Submit
from stoker.contract.settings import PAGE_TOKENS
from stoker.schedule.cache.window_pages import NO_PAGE, pages_for_one_sequence
from stoker.schedule.plan import StepPlan
from stoker.worker.speculation.draft_runner import RunDraftStep
from support.checkpoints import tiny
from support.marks import full
from support.worker.drafts import force_drafts
from support.worker.in_process import Replies, keep_in_flight, start_worker
from support.worker.random_requests import RandomRequests

WINDOW = 21


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windowed")
    layer_types = ["sliding_attention", "full_attention"]
    tiny.write_model(
        folder, "ministral", head_dim=12, sliding_window=WINDOW, layer_types=layer_types
    )
    return folder


def drafts_by(folder, length):
    config = {"model": str(folder), "num_speculative_tokens": length}
    return config | {"enable_adaptive_verification": False}


def refuse_missing_pages(worker):
    """Fails a draft step, before it runs, if a row would attend to a page that was given back."""
    execute = worker.executor.execute

    def check_and_execute(command):
        if isinstance(command, RunDraftStep):
            for chunk in command.step.chunks:
                first_page = max(0, chunk.start - WINDOW + 1) // PAGE_TOKENS
                assert NO_PAGE not in memoryview(chunk.page_tables[1]).cast("i")[first_page:]
        return execute(command)

    worker.executor.execute = check_and_execute


@pytest.mark.parametrize("token_budget, depth", [(256, 1), (100, 1), (100, 2)])
def test_a_windowed_model_accepts_all_of_its_own_drafts(folder, token_budget, depth):
    prompts = [random.Random(length).choices(range(3, 250), k=length) for length in (192, 175)]
    params = [SamplingParams(max_tokens=40, temperature=0, logprobs=0)] * 2
    worker = start_worker(folder, drafts_by(folder, 3), max_num_batched_tokens=token_budget)
    if depth > 1:
        keep_in_flight(worker, depth)
    refuse_missing_pages(worker)
    got = Replies(worker, prompts, params)
    assert got.bits == Replies(start_worker(folder), prompts, params).bits
    assert got.accepted == got.drafted > 0


def test_a_chunk_is_read_after_its_sequence_was_preempted_and_has_resumed(folder):
    """The sequence then holds only its last window, and the chunk in flight needs earlier pages."""
    worker = start_worker(folder, drafts_by(folder, 3))
    keep_in_flight(worker, 2)
    refuse_missing_pages(worker)
    prompt = random.Random(0).choices(range(3, 250), k=190)
    params = SamplingParams(max_tokens=10, temperature=0)
    worker.handle(Submit(Request(0, prompt, len(prompt), params, 0, [])))
    worker.run(worker.schedule())
    worker.scheduler._preempt(StepPlan())
    tokens = []
    while not worker.is_idle:
        for output in worker.run(worker.schedule()).outputs:
            tokens += output.tokens
    assert [tokens] == Replies(start_worker(folder), [prompt], [params]).tokens


@pytest.mark.parametrize("seed", [0, 1, *map(full, range(2, 40))])
def test_random_traffic_in_a_small_window_pool(folder, seed):
    chance = random.Random(seed)
    traffic = RandomRequests(chance, start_worker(folder, enable_prefix_caching=False))
    token_budget = chance.choice([7, 40, 128])
    worker = start_worker(
        folder,
        drafts_by(folder, chance.choice([1, 3, 20])),
        max_num_batched_tokens=token_budget,
        max_num_seqs=12,
    )
    fewest_pages = pages_for_one_sequence(WINDOW, token_budget, PAGE_TOKENS)
    worker.scheduler.cache.pools[1].size = fewest_pages + chance.choice([0, 3, 12])
    keep_in_flight(worker, chance.randint(1, 4))
    force_drafts(worker, traffic.replies, chance.choice([0.5, 0.9, 1]))
    refuse_missing_pages(worker)
    traffic.check(worker)
