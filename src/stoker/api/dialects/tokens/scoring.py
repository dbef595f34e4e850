"""POST /generative_scoring: how likely a label is to follow a query and an item."""

import math
import time
import uuid
from typing import TYPE_CHECKING

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from stoker.api.dialects.openai.writer import usage_counts
from stoker.api.dialects.tokens.pairs import Pairs
from stoker.api.generate.generation import Generation
from stoker.api.generate.logprobs import finite_logprob
from stoker.api.generate.prompts import refuse_long_ids
from stoker.api.web.http import Json, convert, json_response, read_fields
from stoker.api.web.request_context import run_on_thread
from stoker.api.web.service import Service
from stoker.contract.errors import RequestError
from stoker.contract.params import MAX_CHOICES, MAX_LOGPROB_TOKEN_IDS, SamplingParams
from stoker.engine.prepare.prompts import Prompt
from stoker.engine.request_state import RequestState

if TYPE_CHECKING:
    from stoker.lora.adapter import Adapter

# The engine holds every prompt in full and hashes it between two steps, so a long query's items go
# to it in groups of this many tokens. The prefix cache keeps the query from one group to the next.
MAX_GROUP_TOKENS = 1 << 16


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


async def generative_scoring(service: Service, request: Request) -> Response:
    fields = await read_fields(request)
    service.check_load()
    body, pairs, adapter = await run_on_thread(_prepare, service, fields)
    fields.clear()  # This frees the parsed body, since the reply may take long.
    request_id = f"generative-scoring-{uuid.uuid4().hex}"
    service.check_load(len(pairs.prompts), is_prepared=True)

    results: list[Json] = []
    num_cached_tokens = 0
    while len(results) < len(pairs.prompts):
        prompts = await run_on_thread(_next_group, service, body, pairs, first=len(results))
        prompts = [prompt._replace(adapter=adapter) for prompt in prompts]
        generation = Generation(
            service, prompts, request_id=request_id, cache_salt=body.cache_salt, is_admitted=True
        )
        await generation.wait_until_finished()
        for choice in generation.choices:
            score = _first_label_probability(choice, among_labels=body.apply_softmax)
            results.append({"index": len(results), "object": "score", "score": score})
            num_cached_tokens += choice.cached_tokens

    usage = usage_counts(
        prompt_tokens=sum(prompt.length for prompt in pairs.prompts),
        completion_tokens=len(results),
        cached_tokens=num_cached_tokens,
    )
    return json_response(
        {
            "id": request_id,
            "object": "list",
            "created": int(time.time()),
            "model": service.name_of(adapter),
            "data": results,
            "usage": usage,
        }
    )


def _first_label_probability(choice: RequestState, *, among_labels: bool) -> float:
    """Returns the first label's probability, among the labels or in the whole vocabulary."""
    logprobs = [finite_logprob(logprob) for _, logprob in choice.scores[0].best]
    if not among_labels:
        return math.exp(logprobs[0])
    highest = max(logprobs)
    weights = [math.exp(logprob - highest) for logprob in logprobs]
    return weights[0] / sum(weights)


def _prepare(service: Service, fields: Json) -> tuple[ScoringRequest, Pairs, "Adapter | None"]:
    """Returns the body, emptied of its query and items, the prompts and the adapter."""
    checker = service.engine.prompt_checker
    refuse_long_ids(service.engine, fields.get("query"))
    body = convert(fields, ScoringRequest)
    adapter = service.check_model(body.model)
    for name, limit in (("items", MAX_CHOICES), ("label_token_ids", MAX_LOGPROB_TOKEN_IDS)):
        if not 0 < len(getattr(body, name)) <= limit:
            raise RequestError(f"{name} must have from 1 to {limit} entries.", name)
    checker.check_ids("label_token_ids", body.label_token_ids)
    pairs = Pairs(
        checker,
        body.query,
        body.items,
        item_first=body.item_first,
        add_special_tokens=body.add_special_tokens,
    )
    return msgspec.structs.replace(body, query="", items=[]), pairs, adapter


def _next_group(service: Service, body: ScoringRequest, pairs: Pairs, first: int) -> list[Prompt]:
    """Returns the prompts from item `first` on that fit in `MAX_GROUP_TOKENS`, and at least one."""
    params = SamplingParams(max_tokens=1, temperature=0, logprob_token_ids=body.label_token_ids)
    prompts: list[Prompt] = []
    num_tokens = 0
    for pair in pairs.prompts[first:]:
        num_tokens += pair.length
        if num_tokens > MAX_GROUP_TOKENS and prompts:
            break
        tokens = pairs.tokens(pair)
        prompt = service.engine.prompt_checker.check(tokens, params, priority=body.priority)
        prompts.append(prompt._replace(needs_raw_logprobs=True))
    return prompts
