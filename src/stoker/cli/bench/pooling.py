"""Words and times a request for an embedder or a reranker, whose reply comes all at once."""

import math
import time
from typing import NamedTuple

from stoker.cli.bench.load import Timing
from stoker.cli.bench.prompts import Turn
from stoker.cli.client.event_loop import run_async
from stoker.cli.client.http import Client, Json, ServerError

RERANK_BACKEND = "vllm-rerank"
# vLLM's names for `--backend`, each with its usual route.
POOLING_BACKENDS = {
    "openai-embeddings": "/v1/embeddings",
    "openai-embeddings-chat": "/v1/embeddings",
    "infinity-embeddings": "/embeddings",
    "vllm-pooling": "/pooling",
    RERANK_BACKEND: "/v1/rerank",
}
_BACKEND_BY_ROUTE_END = {
    "embeddings": "openai-embeddings",
    "pooling": "vllm-pooling",
    "classify": "vllm-pooling",
    "rerank": RERANK_BACKEND,
}


class PoolingEndpoint(NamedTuple):
    client: Client
    backend: str
    route: str
    request_fields: Json  # added to every request

    def for_model(self, model: str) -> "PoolingEndpoint":
        return self._replace(request_fields=self.request_fields | {"model": model})

    def count_prompt_tokens(self, prompt: str) -> int | None:
        """Returns the tokens of the prompt as one input, or as a document for a one-word query."""
        is_rerank = self.backend == RERANK_BACKEND
        turn = Turn("a", more_texts=(prompt,)) if is_rerank else Turn(prompt)
        return run_async(self.send(turn, history=[])).num_prompt_tokens

    async def send(self, turn: Turn, history: list[Json]) -> Timing:
        inputs, num_inputs = self._input_fields(turn)
        # As in vLLM, an input that is longer than the model's context is cut, and does not fail.
        body = inputs | {"truncate_prompt_tokens": -1} | self.request_fields
        start_time = math.nan

        def start_clock() -> None:
            nonlocal start_time
            start_time = time.perf_counter()

        reply = await self.client.post_or_raise(self.route, body, on_send=start_clock)
        elapsed = time.perf_counter() - start_time
        usage = (reply.get("usage") if isinstance(reply, dict) else None) or {}
        return Timing(
            chunk_times=[elapsed],
            num_prompt_tokens=usage.get("prompt_tokens"),
            num_cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
            num_output_tokens=0,
            text="",
            num_inputs=num_inputs,
        )

    def _input_fields(self, turn: Turn) -> tuple[Json, int]:
        """Returns the fields that hold the turn's texts, and the number of results to expect."""
        if self.backend == RERANK_BACKEND:
            if not turn.more_texts:
                raise ServerError("a line to rerank needs `query` and `documents`")
            return {"query": turn.content, "documents": turn.more_texts}, len(turn.more_texts)
        if not isinstance(turn.content, str):
            return {"messages": turn.content}, 1
        texts = [turn.content, *turn.more_texts]
        if self.backend == "openai-embeddings-chat":
            conversations = [Turn(text).messages() for text in texts]
            return {"messages": conversations if turn.more_texts else conversations[0]}, len(texts)
        return {"input": texts if turn.more_texts else turn.content}, len(texts)


def choose_pooling_backend(backend: str | None, route: str | None, dataset: str) -> str | None:
    """Chooses by `--backend`, then by the route, then by the dataset. None means generation."""
    if backend:
        return backend if backend in POOLING_BACKENDS else None
    if route and (found := _BACKEND_BY_ROUTE_END.get(route.rstrip("/").rpartition("/")[2])):
        return found
    return RERANK_BACKEND if dataset == "random-rerank" else None
