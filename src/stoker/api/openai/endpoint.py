"""What chat and completions share: the way in, the envelope, usage, and streaming."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from stoker.api.http import event_stream, json_response, read_object
from stoker.api.job import Job, Update
from stoker.api.openai.schema import (
    GenerationRequest,
    SamplingFields,
    StreamOptions,
    refuse_unsupported,
)
from stoker.api.service import Service
from stoker.contract.params import SamplingParams
from stoker.engine.outputs import prompt_logprobs
from stoker.engine.prompts import Prompt
from stoker.text.images import Photo

Body = TypeVar("Body", bound=GenerationRequest)
Json = dict[str, Any]


def finite(logprob: float) -> float:
    """JSON has no infinity."""
    return max(logprob, -9999.0)


class Endpoint(ABC, Generic[Body]):
    """An instance serves one request."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    body: Body

    def __init__(self, service: Service) -> None:
        self.service = service
        self.engine = service.engine
        self.tokenizer = service.engine.tokenizer

    @abstractmethod
    def prepare(self, fields: Json) -> list[Prompt]:
        """Sets `body` and checks the request. It runs off the event loop, since it tokenises."""

    @abstractmethod
    def choice(self, update: Update) -> Json:
        """The dialect's own part of a choice, for a whole reply or for a chunk."""

    def opening(self, job: Job) -> list[Json]:
        """Chunks that open a stream."""
        return []

    def extras(self, update: Update) -> Json:
        """Fields for the top level of the reply or chunk that begins with this update."""
        return {}

    @classmethod
    async def serve(cls, service: Service, http: Request) -> Response:
        endpoint, fields = cls(service), await read_object(http)
        refuse_unsupported(fields)
        prompts = await asyncio.to_thread(endpoint.prepare, fields)
        body = endpoint.body
        name = http.headers.get("x-request-id") or body.request_id or uuid.uuid4().hex
        envelope = {
            "id": f"{cls.id_prefix}-{name[:200]}",
            "object": cls.chunk_object if body.stream else cls.whole_object,
            "created": int(time.time()),
            "model": service.names[0],
        }
        job = Job(service.engine, http, prompts, body.cache_salt)
        if body.stream:
            return event_stream(endpoint._chunks(job, envelope))
        updates = await job.whole()
        # A reply with many logprobs takes long enough to build that streams would notice.
        reply = await asyncio.to_thread(endpoint._reply, updates)
        return json_response(envelope | reply | {"usage": _usage(job)})

    def sampling_params(self, default_length: int | None, **overrides: Any) -> SamplingParams:
        """The request's values, and the model's defaults for the rest."""
        given = {name: getattr(self.body, name) for name in SamplingFields.__struct_fields__}
        stated = {
            name: value for name, value in (*given.items(), *overrides.items()) if value is not None
        }
        length = default_length and max(default_length, stated.get("min_tokens", 0))
        values: Json = self.engine.sampling_defaults | {"max_tokens": length} | stated
        return SamplingParams(**values)

    def check(
        self,
        source: Any,
        params: SamplingParams,
        photos: Sequence[Photo] = (),
        *,
        add_special_tokens: bool,
    ) -> Prompt:
        stated = self.body.add_special_tokens
        return self.engine.prompts.check(
            source,
            params,
            photos,
            add_special_tokens=add_special_tokens if stated is None else stated,
            truncate_to=self.body.truncate_prompt_tokens,
            truncation_side=self.body.truncation_side,
        )

    def label(self, token: int) -> str:
        as_id = self.body.return_tokens_as_token_ids
        return f"token_id:{token}" if as_id else self.tokenizer.token_text(token)

    def prompt_fields(self, update: Update) -> Json:
        """What a choice's first update says about its prompt."""
        with_ids = update.first and self.body.return_token_ids
        tables = None
        if update.first and self.body.prompt_logprobs is not None:
            tables = prompt_logprobs(self.tokenizer, update.choice)
            for entry in (entry for table in tables if table for entry in table.values()):
                entry.logprob = finite(entry.logprob)
        return {
            "prompt_token_ids": update.choice.prompt.tokens if with_ids else None,
            "prompt_logprobs": tables,
        }

    def _reply(self, updates: list[Update]) -> Json:
        choices = [
            {
                "index": update.number,
                **self.choice(update),
                "finish_reason": update.finish_reason,
                "stop_reason": update.choice.stop_reason if update.finish_reason else None,
                "token_ids": update.choice.tokens[update.span]
                if self.body.return_token_ids
                else None,
            }
            for update in updates
        ]
        return {"choices": choices, **self.extras(updates[0])}

    async def _chunks(self, job: Job, envelope: Json) -> AsyncIterator[list[Json]]:
        options = self.body.stream_options or StreamOptions()

        def wrap(chunks: list[Json]) -> list[Json]:
            running = options.include_usage and options.continuous_usage_stats
            usage = {"usage": _usage(job) if running else None} if options.include_usage else {}
            return [envelope | chunk | usage for chunk in chunks]

        yield wrap(self.opening(job))
        async for updates in job.updates():
            yield wrap([self._reply([update]) for update in updates])
        if options.include_usage:
            yield [envelope | {"choices": [], "usage": _usage(job)}]


def _usage(job: Job) -> Json:
    """A prompt counts once, however many choices it has."""
    firsts = job.choices[:: job.choices[0].prompt.params.n]
    prompt_tokens = sum(len(choice.prompt.tokens) for choice in firsts)
    completion_tokens = sum(len(choice.tokens) for choice in job.choices)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in firsts)},
    }
