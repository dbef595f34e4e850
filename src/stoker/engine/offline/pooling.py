"""The methods of `LLM` and `AsyncLLM` for embeddings, scores and classes."""

from stoker.engine.offline.client import Client


class PoolingMethods(Client):
    pass


class AsyncPoolingMethods(Client):
    pass
