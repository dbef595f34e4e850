"""Runs a worker on the Triton backend in the test's own process."""

import torch

from stoker import SamplingParams
from stoker.contract.messages import Request
from stoker.contract.settings import Settings
from stoker.schedule.sequence import Sequence
from stoker.worker.loop import Worker

HYBRIDS = ["tiny-qwen3-next", "tiny-glm5-next"]


def start_on_triton(folder, **changes):
    usual = {"backend": "triton", "dtype": "float32", "max_model_len": 64, "max_num_seqs": 3}
    usual["skip_kernel_check"] = True
    messages = []
    return Worker.alone(Settings(model="", **usual | changes), folder, messages.append), messages[0]


def generate(worker, requests):
    """Each request's tokens and their log-probabilities. One request joins at each step."""
    made, waiting = {request.id: [] for request in requests}, list(requests)
    while waiting or not worker.is_idle:
        if waiting:
            worker.scheduler.add(Sequence(waiting.pop(0)))
        for output in worker.run(worker.schedule()).outputs:
            scores = [score.logprob for score in output.scores]
            made[output.id] += zip(output.tokens, scores, strict=True)
    return torch.tensor([pair for pairs in made.values() for pair in pairs])


def requests(*lengths, tokens):
    params = SamplingParams(max_tokens=tokens, logprobs=0, top_k=20, repetition_penalty=1.1)
    return [Request(n, [*range(n, 2 * n)], n, params, n, []) for n in lengths]
