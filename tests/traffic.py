"""Requests for a worker in this process, and all that it says of them."""

import random
from collections import defaultdict, deque
from types import SimpleNamespace

from msgspec.structs import replace

from stoker import LLM, SamplingParams
from stoker.contract.messages import Abort, Request, Submit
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


def start(folder, config=None, **settings):
    settings = Settings(model="", speculative_config=config or {}, max_model_len=256, **settings)
    return Worker(settings, folder, lambda message: None)


class Replies:
    def __init__(self, worker, prompts=PROMPTS, params=PARAMS, stops=()):
        self.tokens, self.scores = [[] for _ in prompts], [[] for _ in prompts]
        self.drafted = self.accepted = self.preemptions = 0
        self.cached = []
        for index, (tokens, own) in enumerate(zip(prompts, params, strict=False)):
            worker.handle(Submit(Request(index, tokens, len(tokens), own, index, list(stops))))
        while not worker.idle:
            report = worker.run(worker.scheduler.plan())
            assert report.tokens <= worker._settings.token_budget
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
    worker.stage._ring = SimpleNamespace(
        send=lambda x: under_way.append(x.copy()),
        receive=lambda out: out.__setitem__(slice(None), under_way.popleft()),
    )
    worker.scheduler._settings = replace(worker.scheduler._settings, pipeline_parallel_size=steps)


def random_request(chance, index, earlier):
    """It may go on from an earlier text, and run to the context's end."""
    known = chance.choice(earlier)[: chance.choice([0, 20, 64, 200])]
    tokens = known + chance.choices(range(3, 250), k=chance.choice([1, 2, 14, 31, 55]))
    most = min(256 - len(tokens), chance.choice([0, 1, 2, 9, 40, 70]))
    params = replace(
        chance.choice(PARAMS),
        max_tokens=most,
        min_tokens=chance.choice([0, most // 2]),
        prompt_logprobs=chance.choice([None, None, 1]),
        allowed_token_ids=chance.choice([None, list(range(3, 12))]),
    )
    stops = chance.choice([[], [], [3], list(range(9, 30))])
    return Request(index, tokens, len(tokens), params, index, stops, bad_words=[[4, 5]])


def advance(worker, heard):
    for output in worker.run(worker.scheduler.plan()).outputs:
        heard[output.id] += [*output.prompt_scores, *zip(output.tokens, output.scores, strict=True)]
        heard[output.id] += [output.finish_reason] * bool(output.finish_reason)


class Traffic:
    """Random requests, with what each gets from `plain` when it is alone there."""

    def __init__(self, chance, plain):
        self._chance, self._want, texts = chance, defaultdict(list), [[]]
        self.requests, self.replies = [], []
        for index in range(12):
            self.requests.append(request := random_request(chance, index, texts))
            plain.handle(Submit(request))
            while not plain.idle:
                advance(plain, self._want)
            self.replies.append([each[0] for each in self._want[index] if isinstance(each, tuple)])
            texts.append(request.tokens + self.replies[-1])

    def check(self, worker):
        """They come at random times, and some are aborted."""
        chance, got, aborted = self._chance, defaultdict(list), {}
        for request in self.requests:
            worker.handle(Submit(request))
            for _ in range(chance.choice([0, 0, 3, 20])):
                advance(worker, got)
            if chance.random() < 0.2:
                victim = chance.choice([*worker.scheduler.running, request.id])
                worker.handle(Abort([victim]))
                aborted[victim] = len(got[victim])
        while not worker.idle:
            advance(worker, got)
        for index, whole in self._want.items():
            assert got[index] == whole[: aborted.get(index)]
        worker.scheduler.pool.check_idle()


class Counts(Observer):
    drafted = accepted = preemptions = 0

    def stepped(self, report):
        self.preemptions += report.preemptions
        self.drafted += sum(output.drafted for output in report.outputs)
        self.accepted += sum(len(output.tokens[1:]) for output in report.outputs)


def generated(folder, prompts, params, **settings):
    with LLM(folder, **settings) as llm:
        llm._engine.observer = counts = Counts()
        return [each.outputs for each in llm.generate(prompts, params, use_tqdm=False)], counts
