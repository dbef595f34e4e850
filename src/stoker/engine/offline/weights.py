"""The methods of `LLM` and `AsyncLLM` for replacing the model's weights."""

from stoker.engine.offline.client import Client


class WeightMethods(Client):
    pass


class AsyncWeightMethods(Client):
    pass
