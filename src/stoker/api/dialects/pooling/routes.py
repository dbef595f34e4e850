"""The paths of the pooling routes, and the choice among them for SageMaker's one path."""

from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import Response

from stoker.api.dialects.pooling import cohere, embeddings, scores
from stoker.api.web.http import Json, read_fields
from stoker.api.web.service import Service
from stoker.contract.pooling import PoolingModel

PoolingHandler = Callable[[Service, Request, Json], Awaitable[Response]]

HANDLERS: dict[str, PoolingHandler] = {
    "/v1/embeddings": embeddings.create_embeddings,
    "/v2/embed": cohere.embed,
    "/pooling": embeddings.pool,
    "/classify": embeddings.classify,
    "/score": scores.score,
    "/v1/score": scores.score,
    "/rerank": scores.rerank,
    "/v1/rerank": scores.rerank,
    "/v2/rerank": scores.rerank,
}


async def handle(path: str, service: Service, request: Request) -> Response:
    return await HANDLERS[path](service, request, await read_fields(request))


def handler_for(model: PoolingModel | None, fields: Json) -> PoolingHandler | None:
    """Chooses by the body's fields and the model's task. None means that it asks for text."""
    if "messages" not in fields and "prompt" not in fields:
        if "query" in fields:
            return scores.rerank
        if any(query_param in fields for query_param, _ in scores.SCORE_FIELDS):
            return scores.score
    elif model is None or "prompt" in fields:
        return None
    if model is None:  # For `input`, the route says why this model gives no embeddings.
        return embeddings.pool if "input" in fields else None
    by_task: dict[str, PoolingHandler] = {
        "embed": embeddings.create_embeddings,
        "classify": embeddings.classify,
    }
    return embeddings.pool if "task" in fields else by_task.get(model.task, embeddings.pool)
