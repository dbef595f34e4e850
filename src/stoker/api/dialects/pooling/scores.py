"""POST /score and /rerank, which say how well documents answer a query."""

from starlette.requests import Request
from starlette.responses import Response

from stoker.api.dialects.pooling.answer import PoolingCall, check_count
from stoker.api.dialects.pooling.schema import PairsRequest, RerankRequest, ScoreRequest
from stoker.api.generate.memory import reserve_memory
from stoker.api.web.http import Json, json_response
from stoker.api.web.service import Service
from stoker.contract.errors import RequestError
from stoker.contract.pooling import PoolingParams
from stoker.engine.pooling.scoring import (
    ScoreJob,
    ScoreOptions,
    compute_scores,
    prepare_scores,
    score_texts,
)

# These are the pairs of fields that may hold the queries and the documents.
SCORE_FIELDS = (
    ("queries", "documents"),
    ("queries", "items"),
    ("data_1", "data_2"),
    ("text_1", "text_2"),
)


async def score(service: Service, request: Request, fields: Json) -> Response:
    call = PoolingCall(service, request, fields, ScoreRequest)
    job = await call.prepare(_prepare_score)
    answer = await call.run(job.prompts, id_prefix="score")
    scores = await compute_scores(service.engine, job, answer.results)
    rows = [{"index": index, "object": "score", "score": each} for index, each in enumerate(scores)]
    return json_response(answer.listing(rows))


async def rerank(service: Service, request: Request, fields: Json) -> Response:
    call = PoolingCall(service, request, fields, RerankRequest)
    job, documents = await call.prepare(_prepare_rerank)
    answer = await call.run(job.prompts, id_prefix="score")
    scores = await compute_scores(service.engine, job, answer.results)
    best_first = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
    results = []
    for index in best_first[: call.body.top_n or None]:
        document = {"document": {"text": documents[index]}} if documents else {}
        results.append({"index": index, **document, "relevance_score": scores[index]})
    usage = {name: answer.usage[name] for name in ("prompt_tokens", "total_tokens")}
    return json_response(
        {"id": answer.id, "model": answer.model_name, "usage": usage, "results": results}
    )


def _prepare_score(service: Service, body: ScoreRequest) -> ScoreJob:
    for query_param, document_param in SCORE_FIELDS:
        if getattr(body, query_param) is not None and getattr(body, document_param) is not None:
            job, _ = _prepare(service, body, query_param, document_param)
            return job
    forms = "; ".join(" and ".join(pair) for pair in SCORE_FIELDS)
    raise RequestError(f"The request needs one of these pairs of fields: {forms}.", "queries")


def _prepare_rerank(service: Service, body: RerankRequest) -> tuple[ScoreJob, list[str]]:
    """Returns the documents too, if the reply is to repeat them."""
    if isinstance(body.query, list):
        raise RequestError("query must be one text. /score takes several.", "query")
    job, documents = _prepare(service, body, "query", "documents")
    if not body.return_documents:
        return job, []
    # The reply's JSON is a second copy.
    reserve_memory(2 * sum(map(len, documents)), what="documents to return", param="documents")
    return job, documents


def _prepare(
    service: Service, body: PairsRequest, query_param: str, document_param: str
) -> tuple[ScoreJob, list[str]]:
    queries, documents = (_take_texts(body, param) for param in (query_param, document_param))
    variables: Json = {} if body.instruction is None else {"instruction": body.instruction}
    scoring = ScoreOptions(
        max_tokens_per_query=body.max_tokens_per_query,
        max_tokens_per_doc=body.max_tokens_per_doc,
        template_variables=variables | body.chat_template_kwargs,
        query_param=query_param,
        document_param=document_param,
    )
    params = PoolingParams(use_activation=body.use_activation)
    job = prepare_scores(service.engine, queries, documents, params, body.input_options(), scoring)
    return job, documents


def _take_texts(body: PairsRequest, param: str) -> list[str]:
    given = getattr(body, param)
    setattr(body, param, None)
    check_count(given, param)
    return score_texts(given, param)
