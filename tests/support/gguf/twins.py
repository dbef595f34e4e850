"""Compares a GGUF with the safetensors checkpoint that it was made from, in this process."""

import random

import numpy as np

from stoker import SamplingParams
from stoker.contract.messages import Request, Submit
from support.worker.in_process import start_worker

# It is longer than the windows and the indexers' budgets of the tiny checkpoints.
PROMPT = random.Random(0).choices(range(3, 250), k=90)
_PARAMS = SamplingParams(temperature=0, max_tokens=4, logprobs=0, prompt_logprobs=0)


def logprobs_of(worker):
    """Returns the log-probability of each token of `PROMPT`, and of a few greedy ones."""
    worker.handle(Submit(Request(0, PROMPT, len(PROMPT), _PARAMS, 0, [])))
    scores = []
    while not worker.is_idle:
        for output in worker.run(worker.schedule()).outputs:
            scores += output.prompt_scores + output.scores
    return np.array([each.logprob for each in scores])


def logprobs(model, **settings):
    """`model` is the path of a file or a folder."""
    return logprobs_of(start_worker(model, **{"dtype": "float32"} | settings))


def assert_twins(gguf_path, folder, tolerance=2e-4, **settings):
    """`tolerance` is in nats, for every token."""
    found, expected = (logprobs(model, **settings) for model in (gguf_path, folder))
    assert len(expected) > len(PROMPT)
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=0)
