"""Runs a few requests on a module of kernels that the tests have compiled, and counts the tokens.

Usage: python -m support.programs.run_with_library LIBRARY MODEL [QUANTIZATION]
"""

import random
import sys
from pathlib import Path

from stoker.contract.messages import Request, Submit
from stoker.contract.params import SamplingParams
from stoker.contract.settings import Settings
from stoker.worker.loop import Worker
from support.kernels.emulation.offering import offer

PROMPT_LENGTHS = (300, 9, 1)  # The first has two segments of attention.


def count_tokens(model, quantization=None):
    settings = Settings(model=model, quantization=quantization, max_model_len=320, max_num_seqs=4)
    worker = Worker.alone(settings, Path(model))
    params = SamplingParams(max_tokens=3, logprobs=2, ignore_eos=True, temperature=0)
    for index, length in enumerate(PROMPT_LENGTHS):
        tokens = random.Random(length).choices(range(3, 256), k=length)
        worker.handle(Submit(Request(index, tokens, length, params, index, [])))
    count = 0
    while not worker.is_idle:
        count += sum(len(output.tokens) for output in worker.run(worker.schedule()).outputs)
    return count


if __name__ == "__main__":
    offer(Path(sys.argv[1]))
    print(count_tokens(*sys.argv[2:]))
