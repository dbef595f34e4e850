"""Prints the log-probabilities of one text under each of some settings, as JSON.

It needs only NumPy and msgspec, so that an emulator can run it. The argument is a JSON list of
settings. Each is run in one step and in steps of several sizes, which must give the same bits.
"""

import json
import random
import sys
from pathlib import Path

from stoker.contract.messages import Request, Submit
from stoker.contract.params import SamplingParams
from stoker.contract.settings import Settings
from stoker.worker.loop import Worker

TOKENS = random.Random(0).choices(range(3, 256), k=45)


def logprobs(settings, step):
    sized = Settings(**settings, max_num_batched_tokens=step, max_num_seqs=1, max_model_len=64)
    worker = Worker.alone(sized, Path(sized.model))
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    worker.handle(Submit(Request(0, TOKENS, len(TOKENS), params, 0, [])))
    scores = []
    while not worker.is_idle:
        for output in worker.run(worker.schedule()).outputs:
            scores += output.prompt_scores
    return worker.ops.description, [score.logprob for score in scores]


if __name__ == "__main__":
    cases = json.loads(sys.argv[1])
    print(json.dumps([[logprobs(case, step) for step in (64, 1, 2, 5, 7)] for case in cases]))
