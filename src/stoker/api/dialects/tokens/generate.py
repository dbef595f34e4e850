"""POST /inference/v1/generate, which runs a job of token ids and replies with token ids."""

from functools import partial
from typing import Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from stoker.api.dialects.openai.answer import PreparedRequest, answer
from stoker.api.dialects.openai.writer import ReplyWriter
from stoker.api.generate.logprobs import finite_logprob, scored_token_list
from stoker.api.generate.prompts import build_prompt, refuse_long_ids
from stoker.api.generate.reader import ChoiceUpdate
from stoker.api.generate.sampling import build_sampling_params
from stoker.api.generate.schema import (
    GenerationRequest,
    SamplingFields,
    StreamOptions,
    refuse_unsupported,
)
from stoker.api.web.http import Json, convert, read_fields
from stoker.api.web.service import Service
from stoker.engine.outputs import Logprob, logprob_table
from stoker.engine.request_state import RequestState
from stoker.text.format_types import ReasoningPhase


class JobSampling(SamplingFields, kw_only=True):
    logprobs: int | None = None


class Features(msgspec.Struct, forbid_unknown_fields=True):
    images: list[str] = []  # URLs, in the order of their placeholders


class GenerateRequest(msgspec.Struct, kw_only=True):
    token_ids: list[int]
    sampling_params: JobSampling
    request_id: str | None = None
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    cache_salt: str = ""
    priority: int = 0
    features: Features | None = None
    # This is the reasoning phase in which the reply begins, if it is going to be parsed.
    reasoning_stage: ReasoningPhase | None = None
    output_mode: Literal["tokens", "text"] = "tokens"


async def generate(service: Service, request: Request) -> Response:
    return await answer(service, request, await read_fields(request), _prepare_job)


def _prepare_job(service: Service, fields: Json) -> PreparedRequest:
    engine = service.engine
    refuse_long_ids(engine, fields.get("token_ids"))
    job = convert(fields, GenerateRequest)
    adapter = service.check_model(job.model)
    refuse_unsupported(fields["sampling_params"])
    sampling = {
        name: getattr(job.sampling_params, name) for name in SamplingFields.__struct_fields__
    }
    body = GenerationRequest(
        **sampling,
        request_id=job.request_id,
        stream=job.stream,
        stream_options=job.stream_options,
        cache_salt=job.cache_salt,
        priority=job.priority,
        return_token_ids=True,
    )
    params, grammar_field = build_sampling_params(
        engine,
        body,
        default_max_tokens=engine.sampling_defaults.get("max_tokens"),
        logprobs=job.sampling_params.logprobs,
    )
    prompt = build_prompt(
        engine,
        body,
        job.token_ids,
        params,
        grammar_field=grammar_field,
        images=engine.image_processor.open(job.features.images if job.features else []),
        reasoning_phase=job.reasoning_stage,
    )
    writer = TokenWriter(service, body, include_text=job.output_mode == "text")
    return PreparedRequest(body=body, prompts=[prompt._replace(adapter=adapter)], writer=writer)


class TokenWriter(ReplyWriter[GenerationRequest]):
    def __init__(self, service: Service, body: GenerationRequest, *, include_text: bool) -> None:
        super().__init__(service, body)
        self._include_text = include_text

    def envelope(self, request_id: str, model: str) -> Json:
        return {"request_id": request_id}

    def choice_fields(self, update: ChoiceUpdate) -> Json:
        choice = update.choice
        fields: Json = {"logprobs": None}
        if choice.prompt.params.logprobs is not None:
            entries = scored_token_list(choice, update.span, partial(self._logprob_entries, choice))
            fields["logprobs"] = {"content": entries}
        if self._include_text:
            fields["text"] = update.text
        return fields

    def top_level_fields(self, update: ChoiceUpdate) -> Json:
        return {"prompt_logprobs": self.prompt_logprobs(update)}

    def _logprob_entries(self, choice: RequestState, span: slice) -> list[Json]:
        entries = []
        for token, score in zip(choice.tokens[span], choice.scores[span], strict=False):
            table = logprob_table(self.tokenizer.token_text, token, score)
            alternatives = [_entry(other, table[other]) for other, _ in score.best]
            entries.append(_entry(token, table[token]) | {"top_logprobs": alternatives})
        return entries


def _entry(token: int, logprob: Logprob) -> Json:
    return {"token_id": token, "logprob": finite_logprob(logprob.logprob), "rank": logprob.rank}
