"""The steps that every pooling route takes: prepare the prompts, run them, and count the usage."""

import asyncio
import time
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from starlette.requests import Request

from stoker.api.dialects.openai.answer import choose_request_id
from stoker.api.dialects.openai.writer import usage_counts
from stoker.api.dialects.pooling.schema import PoolingRouteRequest
from stoker.api.generate.generation import Generation
from stoker.api.generate.schema import refuse_unsupported
from stoker.api.web.http import Json, convert
from stoker.api.web.request_context import run_on_thread
from stoker.api.web.service import Service
from stoker.contract.errors import RequestError
from stoker.contract.params import MAX_CHOICES
from stoker.contract.pooling import Pooled
from stoker.engine.pooling.chunking import merge_pieces, split_into_pieces
from stoker.engine.pooling.results import results_of
from stoker.engine.prepare.prompts import Prompt

Body = TypeVar("Body", bound=PoolingRouteRequest)
T = TypeVar("T")


class Answer(NamedTuple):
    """What the engine made of a request's prompts."""

    id: str
    model_name: str
    results: list[Pooled]  # one for each prompt
    usage: Json

    def listing(self, rows: object) -> Json:
        """Returns the reply that most routes give, which has a row for each input."""
        return {
            "id": self.id,
            "object": "list",
            "created": int(time.time()),
            "model": self.model_name,
            "data": rows,
            "usage": self.usage,
        }


class PoolingCall(Generic[Body]):
    """One HTTP request to a pooling route. Making it checks the fields, and empties `fields`."""

    def __init__(
        self, service: Service, request: Request, fields: Json, schema: type[Body]
    ) -> None:
        self.model = service.engine.pooling_checker.model  # This refuses a model that generates.
        _refuse_unsupported(fields)
        self.body = convert(fields, schema)
        fields.clear()
        self._adapter = service.check_model(self.body.model)
        service.check_load()
        self._service = service
        self._request_id = choose_request_id(request, self.body.request_id)

    async def prepare(self, prepare: Callable[[Service, Body], T]) -> T:
        """Tokenises on a thread. `prepare` takes the inputs out of the body, to free them."""
        return await run_on_thread(prepare, self._service, self.body)

    async def run(self, prompts: list[Prompt], id_prefix: str) -> Answer:
        """Waits for every result. If the client leaves or one input fails, the rest are aborted."""
        if self._adapter:
            prompts = [prompt._replace(adapter=self._adapter) for prompt in prompts]
        context = self._service.engine.capacity.max_model_len
        all_fit = all(len(prompt.tokens) <= context for prompt in prompts)
        pieces = prompts if all_fit else split_into_pieces(prompts, context)
        generation = Generation(
            self._service, pieces, request_id=self._request_id, cache_salt=self.body.cache_salt
        )
        await generation.wait_until_finished()
        results = results_of(generation.choices)
        if not all_fit:
            results = await asyncio.to_thread(merge_pieces, prompts, context, results)
        usage = usage_counts(
            prompt_tokens=sum(len(prompt.tokens) for prompt in prompts),
            completion_tokens=0,
            cached_tokens=sum(state.cached_tokens for state in generation.choices),
        )
        return Answer(
            id=f"{id_prefix}-{self._request_id}",
            model_name=self._service.name_of(self._adapter),
            results=results,
            usage=usage,
        )


def check_count(items: object, param: str) -> None:
    """Refuses a list that is empty or too long. Any other value is one item."""
    if isinstance(items, list) and not 0 < len(items) <= MAX_CHOICES:
        raise RequestError(
            f"{param} must have from 1 to {MAX_CHOICES} entries, not {len(items)}.", param
        )


def _refuse_unsupported(fields: Json) -> None:
    refuse_unsupported(fields)
    if "normalize" in fields:
        raise RequestError("normalize is now called use_activation.", "normalize")
    if fields.get("padding", "do_not_pad") != "do_not_pad":
        raise RequestError("padding is not supported: inputs are packed without it.", "padding")
    if "late_chunking_params" in fields:
        raise RequestError("late_chunking_params is not supported.", "late_chunking_params")
