"""Runs a worker in the test's own process, and collects all that it says of its requests."""

import random
from collections import deque
from types import SimpleNamespace

import pytest

from stoker import LLM, SamplingParams
from stoker.contract.messages import Request, Submit
from stoker.contract.settings import Settings
from stoker.engine.engine import Observer
from stoker.worker.loop import Worker

PROMPTS = [random.Random(n).choices(range(3, 250), k=n) for n in (70, 1, 15, 32)]
COMMON = {"max_tokens": 75, "logprobs": 2, "logit_bias": dict.fromkeys(range(256, 263), -100)}
PARAMS = [
    SamplingParams(**COMMON, **sampling)
    for sampling in (
        {"temperature": 0},
        {"temperature": 0.9, "top_p": 0.95, "repetition_penalty": 1.1, "frequency_penalty": 0.2},
        {"top_k": 20},
        {"temperature": 0, "presence_penalty": 1},
    )
]


def start_worker(folder, config=None, **settings):
    settings = {"speculative_config": config or {}, "max_model_len": 256} | settings
    return Worker.alone(Settings(model="", **settings), folder)


class Replies:
    def __init__(self, worker, prompts=PROMPTS, params=PARAMS, stops=()):
        self.tokens, self.scores = [[] for _ in prompts], [[] for _ in prompts]
        self.drafted = self.accepted = self.preemptions = 0
        self.cached = []
        for index, (tokens, own) in enumerate(zip(prompts, params, strict=False)):
            worker.handle(Submit(Request(index, tokens, len(tokens), own, index, list(stops))))
        while not worker.is_idle:
            report = worker.run(worker.schedule())
            assert report.tokens <= worker.settings.token_budget
            self.preemptions += report.preemptions
            self.cached += [tokens for _, tokens in report.admitted]
            for output in report.outputs:
                self.tokens[output.id] += output.tokens
                self.scores[output.id] += output.scores
                self.drafted += output.drafted
                self.accepted += len(output.tokens[1:])

    @property
    def bits(self):
        return self.tokens, self.scores


def keep_in_flight(worker, steps):
    """One rank schedules as a pipeline does, and hands its hidden states round to itself."""
    under_way = deque()
    worker.executor.runner.ring = SimpleNamespace(
        send=lambda x: under_way.append(x.copy()),
        receive=lambda out: out.__setitem__(slice(None), under_way.popleft()),
    )
    worker.scheduler.pipeline_depth = steps


class StepCounts(Observer):
    drafted = accepted = preemptions = 0

    def stepped(self, report):
        self.preemptions += report.preemptions
        self.drafted += sum(output.drafted for output in report.outputs)
        self.accepted += sum(len(output.tokens[1:]) for output in report.outputs)


def generate_and_count(folder, prompts, params, **settings):
    with LLM(folder, **settings) as llm:
        llm._engine.observer = counts = StepCounts()
        return [each.outputs for each in llm.generate(prompts, params, use_tqdm=False)], counts


def reply_scores(folder, prompts, **settings):
    """Without a second process, as there are many of these."""
    worker = Worker.alone(Settings(model="", **settings), folder)
    params, scores = SamplingParams(max_tokens=6, logprobs=2), {}
    for group in prompts:
        for index, prompt in enumerate(group):
            worker.handle(Submit(Request(index, prompt, len(prompt), params, 0, [])))
        scores = {index: [] for index in range(len(group))}
        while not worker.scheduler.is_idle:
            for output in worker.run(worker.schedule()).outputs:
                scores[output.id] += output.scores
    return scores[0]


def prompt_logprobs(worker, length=50):
    """Returns the log-probability of each token of one fixed prompt, after the first."""
    prompt = random.Random(0).choices(range(3, 250), k=length)
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    worker.handle(Submit(Request(0, prompt, length, params, 0, [])))
    scores = []
    while not worker.is_idle:
        for output in worker.run(worker.schedule()).outputs:
            scores += output.prompt_scores
    assert len(scores) == length - 1
    return [score.logprob for score in scores]


def assert_same_logprobs(worker, twin, tolerance=2e-4):
    """`twin` is a folder with the same weights as floats."""
    want = prompt_logprobs(start_worker(twin, dtype="float32"))
    assert prompt_logprobs(worker) == pytest.approx(want, abs=tolerance)
