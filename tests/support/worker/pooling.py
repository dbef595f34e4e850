"""Runs pooling requests on a worker in the test's own process."""

import random

import numpy as np

from stoker.contract.messages import Request, Submit
from stoker.contract.params import SamplingParams
from stoker.contract.pooling import PoolingSpec
from stoker.contract.settings import Settings
from stoker.worker.loop import Worker

# No input holds the tokens 0 and 1, which some families take for padding.
INPUTS = [random.Random(n).choices(range(2, 250), k=n) for n in (37, 1, 128, 5, 16, 70)]


def start_pooling(folder, **settings):
    usual = {"dtype": "float32", "kv_cache_memory_bytes": 2**22}
    return Worker.alone(Settings(model="", **usual | settings), folder)


class PooledResults:
    """`arrays` has each input's result. `spec` is one `PoolingSpec`, or one for each input."""

    def __init__(self, worker, inputs=INPUTS, spec=None):
        spec = spec or PoolingSpec(worker.declaration.model.config.pooling.task)
        specs = spec if isinstance(spec, list) else [spec] * len(inputs)
        params = SamplingParams(max_tokens=0)
        for index, (tokens, own) in enumerate(zip(inputs, specs, strict=True)):
            worker.handle(Submit(Request(index, tokens, len(tokens), params, 0, [], pooling=own)))
        self.outputs = [None] * len(inputs)
        self.step_tokens = []
        self.cached = [0] * len(inputs)
        while not worker.is_idle:
            report = worker.run(worker.schedule())
            self.step_tokens += [report.tokens] if report.tokens else []
            for index, num_tokens in report.admitted:
                self.cached[index] = num_tokens
            for output in report.outputs:
                self.outputs[output.id] = output

    @property
    def arrays(self):
        results = [output.pooled for output in self.outputs]
        return [np.frombuffer(each.data, np.float32).reshape(each.shape) for each in results]

    @property
    def bits(self):
        return [output.pooled.data for output in self.outputs]


def assert_close(arrays, tensors, tolerance=1e-4):
    for array, tensor in zip(arrays, tensors, strict=True):
        assert array.shape == tuple(tensor.shape)
        np.testing.assert_allclose(array, tensor.numpy(), rtol=0, atol=tolerance)
