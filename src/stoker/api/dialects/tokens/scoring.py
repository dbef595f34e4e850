"""POST /generative_scoring: how likely a label is to follow a query and an item."""

import math
import time
import uuid

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from stoker.api.dialects.openai.endpoint import usage
from stoker.api.dialects.tokens.pairs import Pairs
from stoker.api.generate.job import Job
from stoker.api.generate.logprobs import finite
from stoker.api.generate.sampling import refuse_long_ids
from stoker.api.web.http import Json, convert, json_response, read_object
from stoker.api.web.intake import prepare
from stoker.api.web.service import Service
from stoker.contract.errors import RequestError
from stoker.contract.params import MAX_CHOICES, MAX_LOGPROB_TOKEN_IDS, SamplingParams
from stoker.engine.prepare.prompts import Prompt

# The engine holds every prompt in full and hashes it between two steps, so a long query's items go
# to it a few at a time. The prefix cache keeps the query from one job to the next.
JOB_TOKENS = 1 << 16


class ScoringRequest(msgspec.Struct, kw_only=True):
    model: str | None = None
    query: str | list[int]
    items: list[str | list[int]]
    label_token_ids: list[int]
    apply_softmax: bool = True
    item_first: bool = False
    add_special_tokens: bool = True
    cache_salt: str = ""
    priority: int = 0


async def score(service: Service, http: Request) -> Response:
    fields = await read_object(http)
    service.check_room()
    body, pairs = await prepare(_prepare, service, fields)
    fields.clear()
    name = f"generative-scoring-{uuid.uuid4().hex}"
    service.check_room(len(pairs.rows), prepared=True)
    data, cached = list[Json](), 0
    while len(data) < len(pairs.rows):
        prompts = await prepare(_next_prompts, service, body, pairs, len(data))
        job = Job(service, http, name, prompts, (), body.cache_salt, admitted=True)
        await job.finish()
        for choice in job.choices:
            logprobs = [finite(logprob) for _, logprob in choice.scores[0].best]
            peak = max(logprobs) if body.apply_softmax else 0
            shares = [math.exp(logprob - peak) for logprob in logprobs]
            value = shares[0] / sum(shares) if body.apply_softmax else shares[0]
            data.append({"index": len(data), "object": "score", "score": value})
            cached += choice.cached_tokens
    counts = usage(sum(row.length for row in pairs.rows), len(data), cached)
    return json_response(
        {"id": name, "object": "list", "created": int(time.time()), "model": service.names[0]}
        | {"data": data, "usage": counts}
    )


def _prepare(service: Service, fields: Json) -> tuple[ScoringRequest, Pairs]:
    checker = service.engine.prompts
    refuse_long_ids(service.engine, fields.get("query"))
    body = convert(fields, ScoringRequest)
    service.check_model(body.model)
    for name, most in (("items", MAX_CHOICES), ("label_token_ids", MAX_LOGPROB_TOKEN_IDS)):
        if not 0 < len(getattr(body, name)) <= most:
            raise RequestError(f"{name} must have from 1 to {most} entries.", name)
    checker.check_ids("label_token_ids", body.label_token_ids)
    pairs = Pairs(
        checker,
        body.query,
        body.items,
        item_first=body.item_first,
        add_special_tokens=body.add_special_tokens,
    )
    return msgspec.structs.replace(body, query="", items=[]), pairs


def _next_prompts(service: Service, body: ScoringRequest, pairs: Pairs, first: int) -> list[Prompt]:
    """The prompts of one job, from the item `first` on."""
    params = SamplingParams(max_tokens=1, temperature=0, logprob_token_ids=body.label_token_ids)
    prompts, room = list[Prompt](), JOB_TOKENS
    for row in pairs.rows[first:]:
        room -= row.length
        if room < 0 and prompts:
            break
        tokens = pairs.tokens(row)
        prompts.append(service.engine.prompts.check(tokens, params, priority=body.priority))
    return prompts
