"""A step that is launched before the last one's tokens are read changes no token and no score.

Only a GPU's worker does that. Here `native` is told that it is one, since its bits are repeatable.
"""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from stoker import SamplingParams
from stoker.contract.messages import Abort, Request, Submit
from stoker.schedule.cache import snapshots
from stoker.schedule.plan import StepPlan
from support.checkpoints.editing import copy_model, edit_json
from support.checkpoints.tiny import END, write_hybrid, write_model
from support.commands import parse_flags
from support.faults import actions, conditions
from support.faults.injection import Faults, complete_together, serve_faulty
from support.http.server import complete, in_flight, restarts
from support.images import IMAGE_MARKERS, image_prompt, noise_image
from support.marks import full
from support.processes import children, wait_for
from support.worker.in_process import (
    PARAMS,
    PROMPTS,
    Replies,
    generate_and_count,
    keep_in_flight,
    start_worker,
)
from support.worker.random_requests import RandomRequests
from support.worker.ranks import DIVISIBLE_GLM, DIVISIBLE_QWEN, parallel_settings, ranks_in_threads

FAMILIES = ["dense", "qwen", "glm"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("overlap")
    write_model(root / "dense", num_key_value_heads=1)
    write_hybrid(root / "qwen", "tiny-qwen3-next", **DIVISIBLE_QWEN)
    write_hybrid(root / "glm", "tiny-glm5-next", **DIVISIBLE_GLM)
    return root


def overlapping(worker):
    worker.ops.asynchronous = True
    return worker


def overlap_in_new_processes(monkeypatch, folder):
    faults = Faults(folder)
    faults.at_start(actions.behave_like_a_gpu)
    for name, value in faults.environment.items():
        monkeypatch.setenv(name, value)


def steps(worker, *lengths, stops=()):
    """What each turn launches, and how many tokens it reports, for replies of these lengths."""
    for index, length in enumerate(lengths):
        params = SamplingParams(max_tokens=length, allowed_token_ids=[7])
        worker.handle(Submit(Request(index, [1, 2, 3], 3, params, 0, list(stops))))
    turns = []
    while not worker.is_idle:
        outputs = worker.run(plan := worker.schedule()).outputs
        launched = [(start, end) for _, start, end in plan.chunks]
        turns.append((launched, sum(len(output.tokens) for output in outputs)))
    return turns


def test_each_decode_is_launched_before_its_token_is_read(tiny):
    worker = overlapping(start_worker(tiny))
    assert steps(worker, 3) == [([(0, 3)], 0), ([(3, 4)], 1), ([(4, 5)], 1), ([], 1)]
    worker.executor.runner.compute_logits = Mock(wraps=worker.executor.runner.compute_logits)
    assert steps(worker, 9, stops=[7]) == [([(0, 3)], 0), ([(3, 4)], 1), ([], 0)]
    # Nothing is sampled from the row after the stop token.
    worker.executor.runner.compute_logits.assert_called_once()


def test_a_flag_speculation_or_a_suspect_keeps_to_one_step(tiny):
    suspicious = start_worker(tiny)
    suspicious.scheduler.lanes.by_request = {0: 1}
    flagged = start_worker(
        tiny, async_scheduling=parse_flags("--no-async-scheduling").async_scheduling
    )
    for worker in (flagged, start_worker(tiny, {"method": "ngram"}), suspicious):
        assert steps(overlapping(worker), 2) == [([(0, 3)], 1), ([(3, 4)], 1)]
    assert steps(overlapping(start_worker(tiny, async_scheduling=None)), 1)[0] == ([(0, 3)], 0)


@pytest.mark.parametrize("seed", [*range(9), *map(full, range(9, 150))])
def test_random_traffic(models, monkeypatch, seed):
    """Requests come, share prefixes, stop, are preempted and are aborted, also in a pipeline."""
    monkeypatch.setattr(snapshots, "PROMPT_STRIDE", 32)
    chance, folder = random.Random(seed), models / FAMILIES[seed % 3]
    traffic = RandomRequests(chance, start_worker(folder, enable_prefix_caching=False))
    worker = start_worker(
        folder,
        max_num_batched_tokens=chance.choice([1, 7, 40, 512]),
        max_num_seqs=chance.choice([1, 3, 12, 12]),
        enable_prefix_caching=chance.random() < 0.8,
    )
    worker.scheduler.cache.pools[0].size = chance.choice([16, 24, 400])
    keep_in_flight(worker, chance.choice([1, 1, 2, 3]))
    if seed % 4 == 3:  # so the overlap stops and starts again
        worker.scheduler.lanes.by_request = {3: 1, 8: 2}
    traffic.check(overlapping(worker))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_next_turn_resumes_from_the_reply(models, family):
    """Its pages and snapshots were computed before their last tokens were known."""
    plain, worker = start_worker(models / family), overlapping(start_worker(models / family))
    want = Replies(plain)
    assert Replies(worker).bits == want.bits
    turns = [old + reply + [7] * 20 for old, reply in zip(PROMPTS, want.tokens, strict=True)]
    want, got = Replies(plain, turns), Replies(worker, turns)
    assert got.bits == want.bits and got.cached == want.cached
    assert all(cached > len(old) + 30 for cached, old in zip(got.cached, PROMPTS, strict=True))


def test_more_requests_than_a_slice_of_logits_each_with_its_own_scores(tiny):
    wishes = [{"logprobs": None}, {}, {}, {"logprobs": 0}, {"logprob_token_ids": [4, 9]}]
    prompts = [random.Random(n).choices(range(250), k=1 + n % 5) for n in range(70)]
    params = [replace(PARAMS[n % 4], max_tokens=3 + n % 7, **wishes[n // 2 % 5]) for n in range(70)]
    alone = Replies(start_worker(tiny, max_num_seqs=1), prompts, params)
    assert Replies(overlapping(start_worker(tiny)), prompts, params).bits == alone.bits


def test_a_failure_to_score_several_requests_ends_only_the_one_to_blame(tiny, monkeypatch):
    worker, params = start_worker(tiny), [replace(PARAMS[0], max_tokens=1)] * 4
    want, score = Replies(worker, params=params), worker.ops.score
    (unlucky,) = want.tokens[2]

    def fail(logits, tokens, best):
        return Mock(side_effect=MemoryError)() if unlucky in tokens else score(logits, tokens, best)

    monkeypatch.setattr(worker.ops, "score", fail)
    assert Replies(worker, params=params).scores == [*want.scores[:2], [], want.scores[3]]


@pytest.mark.parametrize("family, text", [("qwen", "tp=2"), ("glm", "tp=4 ep dcp=2")])
def test_every_rank_gets_the_drawn_tokens_and_saves_its_state(models, family, text):
    results = []
    for prepare in (lambda worker: worker, overlapping):
        with ranks_in_threads(models / family, **parallel_settings(text)) as (worker, *_):
            first = Replies(prepare(worker))
            turns = [a + b + [7] * 20 for a, b in zip(PROMPTS, first.tokens, strict=True)]
            second = Replies(worker, turns)
        results.append((first.bits, second.bits, second.cached))
    assert results[0] == results[1] and all(second.cached)


@pytest.mark.full
@pytest.mark.parametrize("text", ["pp=2", "tp=2 pp=2"])
def test_in_a_real_pipeline(models, monkeypatch, tmp_path, text):
    prompts, params = PROMPTS * 2, [replace(each, seed=1) for each in PARAMS * 2]
    settings = parallel_settings(text) | {"kv_cache_memory_bytes": 24 * 16 * 64}
    want, _ = generate_and_count(models / "qwen", prompts, params, **settings)
    overlap_in_new_processes(monkeypatch, tmp_path)
    got, counts = generate_and_count(models / "qwen", prompts, params, **settings)
    assert got == want and counts.preemptions


def test_with_grammars_stop_strings_and_images(models, monkeypatch, tmp_path):
    base = replace(PARAMS[2], seed=1, logit_bias=dict.fromkeys(range(258, 263), -100))
    params = [
        replace(base, structured_outputs={"regex": "[a-z]{9}(, [a-z]{4})+"}),
        replace(base, structured_outputs={"regex": "(abc){9}d"}, stop=["cd"]),
        replace(base, allowed_token_ids=[97, 98, 99], bad_words=["abc"], stop=["aab"], n=3),
        replace(base, prompt_logprobs=1),
    ]
    prompts = ["north", "abcabc", "abcabc", image_prompt(IMAGE_MARKERS, noise_image(0, 60, 60))]
    want, _ = generate_and_count(models / "glm", prompts, params)
    overlap_in_new_processes(monkeypatch, tmp_path)
    assert generate_and_count(models / "glm", prompts, params)[0] == want


def test_the_next_step_reads_the_token_that_replaces_an_end_of_thought(tiny, monkeypatch, tmp_path):
    folder = copy_model(tiny, tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", additional_special_tokens=["<think>", "</think>"])
    params = SamplingParams(
        temperature=0, logprobs=1, logit_bias={END: 100}, structured_outputs={"choice": ["owed"]}
    )
    want, _ = generate_and_count(folder, "<think>", params, reasoning_parser="glm45")
    assert want[0][0].text.startswith("</think>")
    overlap_in_new_processes(monkeypatch, tmp_path)
    assert generate_and_count(folder, "<think>", params, reasoning_parser="glm45")[0] == want


def test_faults_with_two_steps_in_flight(tiny, tmp_path):
    Faults(tmp_path).at_start(actions.behave_like_a_gpu)
    usual = {"max_tokens": 12, "temperature": 0, "logprobs": 1, "allowed_token_ids": [*range(90)]}
    bodies = [usual | {"prompt": [n, 2, 3]} for n in range(4)]
    with serve_faulty(tiny, tmp_path) as server:
        want = [complete(server, body) for body in bodies]

        spoil = partial(actions.replace_next_sampled_token, token=-1)
        server.faults.on_step(
            spoil, when=partial(conditions.decoding_exactly, num_sequences=3), once=True
        )
        replies = complete_together(server, bodies[:1] * 3)
        assert replies.count(want[0]) == 2 and 500 in [each.get("code") for each in replies]
        assert not restarts(server)

        server.faults.on_step(
            actions.segfault, when=partial(conditions.decoding_at, position=6), once=True
        )
        assert complete(server, bodies[1]) == want[1] and restarts(server) == 1
        assert "step: 2 token(s) of 1 request(s)" in server.log

        # Only one request can draw this token.
        server.faults.on_step(actions.segfault, when=partial(conditions.has_token, token=200))
        poison = bodies[0] | {"allowed_token_ids": [200]}
        *replies, error = complete_together(server, [*bodies, poison])
        assert replies == want and error["code"] == 500


@pytest.mark.parametrize("position", [3, full(70)])
def test_a_late_fault_in_a_long_prompt_is_not_blamed_on_its_neighbours(tiny, tmp_path, position):
    Faults(tmp_path).at_start(actions.behave_like_a_gpu)
    usual = {"max_tokens": 30, "temperature": 0, "allowed_token_ids": [*range(90)]}
    prompts = [[1, 2, 3], [4, 2, 3], [5] * position + [200] + [5] * (150 - position)]
    with serve_faulty(tiny, tmp_path, "--max-num-batched-tokens", "16") as server:
        server.faults.on_step(actions.break_the_gpu, when=partial(conditions.has_token, token=200))
        with ThreadPoolExecutor(3) as pool, server.faults.held():
            replies = []
            for tokens in prompts:
                replies.append(pool.submit(complete, server, usual | {"prompt": tokens}))
                wait_for(lambda: in_flight(server) == len(replies))
        assert [each.result().get("code") for each in replies] == [None, None, 500]
        assert restarts(server) == 3


def test_a_fault_on_another_ranks_gpu_is_found_while_rank_0_waits_for_it(tiny, tmp_path):
    body = {"prompt": [1, 2, 3], "max_tokens": 5, "temperature": 0, "ignore_eos": True}
    Faults(tmp_path).at_start(actions.behave_like_a_gpu)
    with serve_faulty(tiny, tmp_path, "-tp", "2", "--step-timeout", "30") as server:
        want, ranks = complete(server, body), children(server.process.pid)
        action = partial(actions.break_one_gpu_and_hang_in_sampling, broken_pid=ranks[1])
        server.faults.on_step(action, when=conditions.decoding, pids=ranks)
        assert complete(server, body) == want
        assert "rank 1 failed: RuntimeError: illegal memory access" in server.log


@pytest.mark.parametrize("interruption", ["abort", "preemption"])
def test_a_failed_step_leaves_nothing_cached_whatever_comes_before_it_is_read(
    models, monkeypatch, interruption
):
    worker = overlapping(start_worker(models / "glm"))
    scheduler = worker.scheduler
    with monkeypatch.context() as patch:
        patch.setattr(worker.ops, "score", Mock(side_effect=MemoryError))
        params = SamplingParams(max_tokens=5, prompt_logprobs=0)
        worker.handle(Submit(Request(0, [9] * 96, 96, params, 0, [])))
        worker.run(plan := worker.schedule())
    (failed,) = scheduler.running.values()
    keys = failed.page_keys(6)
    (pool,), states = scheduler.cache.pools, scheduler.cache.policies[-1]
    assert plan.copies_out and pool.has(keys[0])
    if interruption == "abort":
        worker.handle(Abort([0]))
    else:
        scheduler._preempt(StepPlan())
    worker.run(StepPlan())
    assert worker.is_idle
    assert not any(map(pool.has, keys)) and not any(map(states.has, keys))
