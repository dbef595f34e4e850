"""What the routes with choices share: the way in, the envelope, usage, and streaming."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Any, ClassVar, Generic, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from stoker.api.generate.job import Job, Reader, Update
from stoker.api.generate.logprobs import prompt_tables
from stoker.api.generate.sampling import keep_prompts
from stoker.api.generate.schema import GenerationRequest, StreamOptions, refuse_unsupported
from stoker.api.web.http import Json, error_body, event_stream, json_response, read_object
from stoker.api.web.intake import prepare
from stoker.api.web.lazy_json import id_list
from stoker.api.web.service import Service
from stoker.contract.errors import EngineError, RequestError
from stoker.engine.prepare.prompts import Prompt
from stoker.engine.request_state import RequestState
from stoker.engine.scores import ScoreList
from stoker.text.replies.parser import ReplyShape

Body = TypeVar("Body", bound=GenerationRequest)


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
        self.shapes: list[ReplyShape] = []  # of each prompt's reply, unless all are plain text
        self._tables: dict[ScoreList, Any] = {}

    @abstractmethod
    def prepare(self, fields: Json) -> list[Prompt]:
        """Sets `body` and checks the request. It runs off the event loop, since it tokenises."""

    @abstractmethod
    def choice(self, update: Update) -> Json:
        """The dialect's own part of a choice, for a whole reply or for a chunk."""

    def opening(self, prompts: list[Prompt]) -> list[Json]:
        """Chunks that open a stream."""
        return []

    def extras(self, update: Update) -> Json:
        """Fields for the top level of the reply or chunk that begins with this update."""
        return {}

    def usage_details(self, readers: list[Reader]) -> Json:
        """What the dialect adds to `usage`, about the tokens that `readers` have read."""
        return {}

    @classmethod
    async def serve(cls, service: Service, http: Request) -> Response:
        return await cls(service).answer(http, await read_object(http))

    async def answer(self, http: Request, fields: Json) -> Response:
        refuse_unsupported(fields)
        self.service.check_room()
        prompts = await prepare(self._prepare_to_run, fields)
        fields.clear()  # the reply may take long, and needs none of them
        name = self.request_name(http)
        envelope = self.envelope(name)
        job = Job(self.service, http, name, prompts, self.shapes, self.body.cache_salt)
        if self.body.stream:
            return event_stream(self._chunks(job, envelope, prompts), last=b"[DONE]")
        await job.finish()
        # A reply with many logprobs takes long enough to build that streams would notice.
        reply = await asyncio.to_thread(lambda: self.reply([each.read() for each in job.readers]))
        return json_response(envelope | reply | {"usage": self._usage(job)})

    def _prepare_to_run(self, fields: Json) -> list[Prompt]:
        prompts = self.prepare(fields)
        keep_prompts(prompts, echo=self.body.echo and not self.shapes)
        return prompts

    def request_name(self, http: Request) -> str:
        return (http.headers.get("x-request-id") or self.body.request_id or uuid.uuid4().hex)[:200]

    def envelope(self, name: str) -> Json:
        return {
            "id": f"{self.id_prefix}-{name}",
            "object": self.chunk_object if self.body.stream else self.whole_object,
            "created": int(time.time()),
            "model": self.service.names[0],
        }

    def prompt_fields(self, update: Update) -> Json:
        """What a choice's first update says about its prompt."""
        with_ids = update.first and self.body.return_token_ids
        with_tables = update.first and self.body.prompt_logprobs is not None
        return {
            "prompt_token_ids": id_list(update.choice.prompt.tokens) if with_ids else None,
            "prompt_logprobs": self._prompt_tables(update.choice) if with_tables else None,
        }

    def _prompt_tables(self, choice: RequestState) -> Any:
        """The choices of one prompt share their scores, and so their tables."""
        if choice.prompt_scores not in self._tables:
            self._tables[choice.prompt_scores] = prompt_tables(self.tokenizer, choice)
        return self._tables[choice.prompt_scores]

    def reply(self, updates: list[Update]) -> Json:
        choices = [
            {
                "index": update.reader.number,
                "finish_reason": update.finish_reason,
                **self.choice(update),
                "stop_reason": update.choice.stop_reason if update.finish_reason else None,
                "token_ids": update.choice.tokens[update.span]
                if self.body.return_token_ids
                else None,
            }
            for update in updates
        ]
        return {"choices": choices, **(self.extras(updates[0]) if updates else {})}

    def _usage(self, job: Job) -> Json:
        return _usage(job.choices) | self.usage_details(job.readers)

    async def _chunks(
        self, job: Job, envelope: Json, prompts: list[Prompt]
    ) -> AsyncIterator[list[Json]]:
        options = self.body.stream_options or StreamOptions()
        with_usage = options.include_usage or self.service.options.enable_force_include_usage

        def wrap(chunks: list[Json]) -> list[Json]:
            running = with_usage and options.continuous_usage_stats
            usage = {"usage": self._usage(job) if running else None} if with_usage else {}
            return [envelope | chunk | usage for chunk in chunks]

        # As in vLLM, the opening waits for the first token: clients time that by the first chunk.
        opening = self.opening(prompts)
        try:
            async for updates in job.updates():
                chunks = [self.reply([update]) for update in updates]
                if chunks:
                    chunks, opening = opening + chunks, []
                yield wrap(chunks)
        except (EngineError, RequestError) as error:
            yield [error_body(error)[0]]
            return
        if with_usage:
            yield [envelope | {"choices": [], "usage": self._usage(job)}]


def usage(prompt_tokens: int, completion_tokens: int, cached_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }


def _usage(choices: list[RequestState]) -> Json:
    """A prompt counts once, however many choices it has."""
    firsts = choices[:: choices[0].prompt.params.n]
    return usage(
        sum(len(choice.prompt.tokens) for choice in firsts),
        sum(len(choice.tokens) for choice in choices),
        sum(choice.cached_tokens for choice in firsts),
    )
