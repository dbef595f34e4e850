"""POST /generative_scoring: how likely a label is to follow a query and an item."""

import asyncio
import math
import time
import uuid

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from stoker.api.http import Json, convert, json_response, read_object
from stoker.api.job import Job
from stoker.api.logprobs import finite
from stoker.api.openai.endpoint import usage
from stoker.api.service import Service
from stoker.contract.errors import RequestError
from stoker.contract.params import MAX_CHOICES, MAX_LOGPROB_TOKEN_IDS, SamplingParams
from stoker.engine.prompts import Prompt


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
    service.check_room()
    body, prompts = await asyncio.to_thread(_prepare, service, await read_object(http))
    name = f"generative-scoring-{uuid.uuid4().hex}"
    job = Job(service, http, name, prompts, (), body.cache_salt)
    await job.finish()
    data = []
    for index, choice in enumerate(job.choices):
        logprobs = [finite(logprob) for _, logprob in choice.scores[0].best]
        peak = max(logprobs) if body.apply_softmax else 0
        shares = [math.exp(logprob - peak) for logprob in logprobs]
        value = shares[0] / sum(shares) if body.apply_softmax else shares[0]
        data.append({"index": index, "object": "score", "score": value})
    cached = sum(choice.cached_tokens for choice in job.choices)
    return json_response(
        {"id": name, "object": "list", "created": int(time.time()), "model": service.names[0]}
        | {"data": data, "usage": usage(sum(len(p.tokens) for p in prompts), len(prompts), cached)}
    )


def _prepare(service: Service, fields: Json) -> tuple[ScoringRequest, list[Prompt]]:
    body, checker = convert(fields, ScoringRequest), service.engine.prompts
    service.check_model(body.model)
    for name, most in (("items", MAX_CHOICES), ("label_token_ids", MAX_LOGPROB_TOKEN_IDS)):
        if not 0 < len(getattr(body, name)) <= most:
            raise RequestError(f"{name} must have from 1 to {most} entries.", name)
    checker.check_ids("label_token_ids", body.label_token_ids)
    params = SamplingParams(max_tokens=1, temperature=0, logprob_token_ids=body.label_token_ids)

    def tokens(part: str | list[int], *, leads: bool) -> list[int]:
        special = leads and body.add_special_tokens
        return checker.encode(part, add_special_tokens=special) if isinstance(part, str) else part

    def joined(first: str | list[int], second: str | list[int]) -> str | list[int]:
        if isinstance(first, str) and isinstance(second, str):
            return first + second  # a token may span the two
        return tokens(first, leads=True) + tokens(second, leads=False)

    pairs = ((each, body.query) if body.item_first else (body.query, each) for each in body.items)
    return body, [
        checker.check(
            joined(*pair),
            params,
            add_special_tokens=body.add_special_tokens,
            priority=body.priority,
        )
        for pair in pairs
    ]
