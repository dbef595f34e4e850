"""Random requests, which must get the same bits in any company as they get alone."""

from collections import defaultdict

from msgspec.structs import replace

from stoker.contract.messages import Abort, Request, Submit
from support.worker.in_process import PARAMS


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
    for output in worker.run(worker.schedule()).outputs:
        heard[output.id] += [*output.prompt_scores, *zip(output.tokens, output.scores, strict=True)]
        if output.finish_reason:
            heard[output.id].append(output.finish_reason)


class RandomRequests:
    """Random requests, with what each gets from `plain` when it is alone there."""

    def __init__(self, chance, plain):
        self._chance, self._want, texts = chance, defaultdict(list), [[]]
        self.requests, self.replies = [], []
        for index in range(12):
            self.requests.append(request := random_request(chance, index, texts))
            plain.handle(Submit(request))
            while not plain.is_idle:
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
        while not worker.is_idle:
            advance(worker, got)
        for index, whole in self._want.items():
            assert got[index] == whole[: aborted.get(index)]
        worker.scheduler.cache.check_idle()
