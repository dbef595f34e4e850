"""Steps that only decode skip the planning, and change nothing that a client or the cache sees."""

import itertools
import socket

import pytest
from msgspec.structs import replace

from stoker import LLM, SamplingParams
from stoker.contract.messages import Request, Submit
from stoker.schedule.cache import snapshots
from stoker.worker import steady
from stoker.worker.step.model_runner import LOGIT_ROWS
from support.checkpoints.tiny import write_hybrid, write_model
from support.marks import full
from support.worker.in_process import PROMPTS, start_worker
from support.worker.ranks import DIVISIBLE_QWEN, parallel_settings, ranks_in_threads

PLAIN = [
    SamplingParams(max_tokens=75, temperature=0),
    SamplingParams(max_tokens=60, temperature=0.9, top_p=0.95),
    SamplingParams(max_tokens=90, top_k=20, min_tokens=5),
    SamplingParams(max_tokens=41),
]


@pytest.fixture(autouse=True)
def no_step_is_too_slow_to_repeat(monkeypatch):
    monkeypatch.setattr(steady, "REPORT_SECONDS", 999)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("steady")
    write_model(root / "dense")
    write_model(root / "window", "mistral", sliding_window=24)
    write_hybrid(root / "hybrid", "tiny-qwen3-next", **DIVISIBLE_QWEN)
    write_hybrid(root / "glm", "tiny-glm5-next")
    return root


def submit(worker, prompts, params, stop_tokens=(), **fields):
    for index, (tokens, own) in enumerate(zip(prompts, params, strict=False)):
        request = Request(index, tokens, len(tokens), own, index, list(stop_tokens), **fields)
        worker.handle(Submit(request))


def steady_reports(worker, note=lambda shape, front: None):
    """`note` is also given the front's end of the worker's socket."""
    front, own = socket.socketpair()
    with front, own:
        return list(worker.steady.run(own.fileno(), lambda shape: note(shape, front)))


def count_repeats(worker, monkeypatch):
    """Returns a list that gains the number of steps of each loop in the backend."""
    counts = []
    repeat_decode = worker.ops.repeat_decode

    def repeat_and_count(*arguments):
        steps = repeat_decode(*arguments)
        counts.append(len(steps))
        return steps

    monkeypatch.setattr(worker.ops, "repeat_decode", repeat_and_count)
    return counts


def run_to_end(worker, *, is_steady):
    """Returns each request's tokens and finish reason, some totals, and the steady steps."""
    reports = []
    num_steady = 0
    while not worker.is_idle:
        reports.append(worker.run(worker.schedule()))
        for report in steady_reports(worker) if is_steady else ():
            reports.append(report)
            num_steady += report.steps
    replies = {}
    for output in itertools.chain.from_iterable(report.outputs for report in reports):
        tokens, _ = replies.get(output.id, ([], None))
        replies[output.id] = tokens + output.tokens, output.finish_reason
    totals = {
        name: sum(getattr(report, name) for report in reports)
        for name in ("steps", "tokens", "preemptions")
    }
    return replies, totals, num_steady


@pytest.mark.parametrize(
    ("family", "num_pages"),
    [("dense", None), ("dense", 16), ("window", None), ("hybrid", None), ("glm", None)],
)
def test_replies_and_later_cache_hits_are_those_of_planned_steps(
    models, monkeypatch, family, num_pages
):
    monkeypatch.setattr(snapshots, "REPLY_STRIDE", 32)
    settings = {}
    if num_pages:
        layout = start_worker(models / family).declaration.cache_layout
        settings["kv_cache_memory_bytes"] = layout.nbytes((num_pages,))
    results = []
    for is_steady in (False, True):
        worker = start_worker(models / family, **settings)
        repeats = count_repeats(worker, monkeypatch)
        submit(worker, PROMPTS, PLAIN, is_streamed=False)
        replies, totals, num_steady = run_to_end(worker, is_steady=is_steady)
        assert (num_steady > sum(repeats) > 30) == is_steady
        assert bool(totals["preemptions"]) == bool(num_pages)
        submit(worker, [prompt + replies[i][0] for i, prompt in enumerate(PROMPTS)], PLAIN[3:] * 4)
        next_turn = run_to_end(worker, is_steady=False)
        results.append((replies, totals, next_turn))
    assert results[0] == results[1]


@pytest.mark.parametrize(("family", "ranks"), [("hybrid", "tp=2 dcp=2"), full("dense", "tp=2")])
def test_several_ranks_decode_steadily_with_python_between_the_steps(models, family, ranks):
    results = []
    for is_steady in (False, True):
        with ranks_in_threads(models / family, **parallel_settings(ranks)) as (worker, *_):
            submit(worker, PROMPTS, PLAIN[3:] * 2, is_streamed=False)
            *result, num_steady = run_to_end(worker, is_steady=is_steady)
        assert (num_steady > 30) == is_steady
        results.append(result)
    assert results[0] == results[1]


@pytest.mark.parametrize("settings", [{"enable_step_profile": True}, {"backend": "torch"}])
def test_steps_that_need_python_are_not_readied_for_repeats(models, monkeypatch, settings):
    worker = start_worker(models / "dense", **settings)
    monkeypatch.setattr(worker.executor.runner, "decode_loop", None)
    submit(worker, PROMPTS[:1], [SamplingParams(max_tokens=6)], is_streamed=False)
    replies, _, num_steady = run_to_end(worker, is_steady=True)
    assert (len(replies[0][0]), num_steady) == (6, 5)


@pytest.mark.parametrize("num_sequences", [LOGIT_ROWS, LOGIT_ROWS + 8])
def test_stop_tokens_in_a_batch_that_fills_the_head_or_outgrows_it(models, num_sequences):
    prompts = [[3 + index] for index in range(num_sequences)]
    params = [SamplingParams(max_tokens=12)] * len(prompts)
    results = []
    for is_steady in (False, True):
        worker = start_worker(models / "dense")
        submit(worker, prompts, params, stop_tokens=[7, 8, 9], is_streamed=False)
        *result, num_steady = run_to_end(worker, is_steady=is_steady)
        results.append(result)
    assert results[0] == results[1] and num_steady
    assert {reason for _, reason in results[1][0].values()} == {"stop", "length"}


@pytest.mark.parametrize(
    "change",
    [
        {"logprobs": 0},
        {"repetition_penalty": 1.1},
        {"frequency_penalty": 0.1},
        {"presence_penalty": 0.1},
        {"logit_bias": {5: 1}},
        {"allowed_token_ids": [5, 6]},
        {"min_tokens": 9},
    ],
)
def test_a_request_that_needs_more_than_a_draw_keeps_the_steps_planned(models, change):
    worker = start_worker(models / "dense")
    submit(worker, PROMPTS, [PLAIN[0], replace(PLAIN[0], **change)])
    worker.run(worker.schedule())
    assert not steady_reports(worker)
    worker.scheduler.finish(1)
    assert steady_reports(worker)


@pytest.mark.parametrize(
    ("is_streamed", "report_seconds", "steps", "chunks"),
    [
        (True, 999, [1, 1, 1, 1], [(70, 1), (71, 1), (72, 1), (73, 1)]),
        (False, 0, [1, 1, 1, 1], [(70, 1), (71, 1), (72, 1), (73, 1)]),
        (False, 999, [11], [(70, 1), (71, 9), (80, 1), (81, 15)]),
    ],
)
def test_reports_and_notes_until_a_message_comes(
    models, monkeypatch, is_streamed, report_seconds, steps, chunks
):
    monkeypatch.setattr(steady, "REPORT_SECONDS", report_seconds)
    worker = start_worker(models / "dense")
    submit(worker, PROMPTS[:1], PLAIN, is_streamed=is_streamed)
    worker.run(worker.schedule())
    notes = []

    def note(shape, front):
        notes.append(shape)
        if len(notes) == 4:
            front.send(b"x")

    reports = steady_reports(worker, note)
    assert [report.steps for report in reports] == steps
    assert [len(report.outputs[0].tokens) for report in reports] == steps
    assert notes == [*([(0, *chunk)] for chunk in chunks), []]


@pytest.mark.parametrize("is_streamed", [True, False])
def test_broken_logits_fail_only_their_request(models, is_streamed):
    worker = start_worker(models / "dense")
    submit(worker, PROMPTS[:2], PLAIN, is_streamed=is_streamed)
    worker.run(worker.schedule())

    def spoil_a_page_after_one_step(shape, front):
        if shape and shape[0][1] == len(PROMPTS[0]) + 1:
            page = worker.scheduler.running[0].page_tables[0][0]
            for buffer in worker.declaration.model.snapshot_buffers:
                buffer[page] = 255

    report = steady_reports(worker, spoil_a_page_after_one_step)[-1]
    assert [output.finish_reason for output in report.outputs] == ["error", None]
    assert [each.num_output_tokens for each in worker.scheduler.running.values()] == [3]


def test_metrics_count_each_step_of_a_shared_report(models):
    with LLM(models / "dense", disable_log_stats=False) as llm:
        llm.generate([[5] * 9], SamplingParams(max_tokens=50, ignore_eos=True), use_tqdm=False)
        metrics = {each.name: each for each in llm.get_metrics()}
    assert metrics["vllm:inter_token_latency_seconds"].count == 49
    steps = metrics["vllm:iteration_tokens_total"]
    assert (steps.count, steps.sum) == (50, 9 + 49)
