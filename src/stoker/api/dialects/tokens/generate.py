"""The first two stages: a request rendered to a job of token ids, and that job run."""

import base64
from typing import Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from stoker.api.dialects.openai.chat import Chat
from stoker.api.dialects.openai.completions import Completions
from stoker.api.dialects.openai.endpoint import Endpoint
from stoker.api.generate.job import Update
from stoker.api.generate.logprobs import finite, span_list
from stoker.api.generate.sampling import (
    check_prompt,
    keep_unless_small,
    refuse_long_ids,
    sampling_params,
)
from stoker.api.generate.schema import (
    GenerationRequest,
    SamplingFields,
    StreamOptions,
    refuse_unsupported,
)
from stoker.api.web.http import Json, convert, json_response, read_object
from stoker.api.web.intake import prepare
from stoker.api.web.lazy_json import id_list
from stoker.api.web.service import Service
from stoker.contract.messages import Score
from stoker.engine.outputs import logprob_table
from stoker.engine.prepare.prompts import Prompt
from stoker.text.formats import ReasoningPhase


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
    # This is where the reply begins, if it is going to be parsed.
    reasoning_stage: ReasoningPhase | None = None
    output_mode: Literal["tokens", "text"] = "tokens"


class Generate(Endpoint[GenerationRequest]):
    def prepare(self, fields: Json) -> list[Prompt]:
        refuse_long_ids(self.engine, fields.get("token_ids"))
        self._job = job = convert(fields, GenerateRequest)
        self.service.check_model(job.model)
        refuse_unsupported(fields["sampling_params"])
        shared = ("request_id", "stream", "stream_options", "cache_salt", "priority")
        self.body = GenerationRequest(
            **{
                name: getattr(job.sampling_params, name)
                for name in SamplingFields.__struct_fields__
            },
            **{name: getattr(job, name) for name in shared},
            return_token_ids=True,
        )
        params, field = sampling_params(
            self.engine,
            self.body,
            self.engine.sampling_defaults.get("max_tokens"),
            logprobs=job.sampling_params.logprobs,
        )
        photos = self.engine.vision.open(job.features.images if job.features else [])
        stage = job.reasoning_stage
        return [check_prompt(self.engine, self.body, job.token_ids, params, field, photos, stage)]

    def envelope(self, name: str) -> Json:
        return {"request_id": name}

    def choice(self, update: Update) -> Json:
        choice = update.choice

        def entries(span: slice) -> list[Json]:
            return list(map(self._entry, choice.tokens[span], choice.scores[span]))

        scored = choice.prompt.params.logprobs is not None
        text = {"text": update.text} if self._job.output_mode == "text" else {}
        logprobs = {"content": span_list(choice, update.span, entries)} if scored else None
        return {"logprobs": logprobs} | text

    def _entry(self, token: int, score: Score) -> Json:
        table = logprob_table(self.tokenizer, token, score)
        own, *best = (
            {"token_id": each, "logprob": finite(table[each].logprob), "rank": table[each].rank}
            for each in (token, *(other for other, _ in score.best))
        )
        return own | {"top_logprobs": best}

    def extras(self, update: Update) -> Json:
        return {"prompt_logprobs": self.prompt_fields(update)["prompt_logprobs"]}


async def render_chat(service: Service, http: Request) -> Response:
    (job,) = await prepare(_render, Chat(service), http, await read_object(http))
    return json_response(job)


async def render_completions(service: Service, http: Request) -> Response:
    endpoint, fields = Completions(service), await read_object(http)
    return json_response(await prepare(_render, endpoint, http, fields))


def _render(endpoint: Chat | Completions, http: Request, fields: Json) -> list[Json]:
    refuse_unsupported(fields)
    prompts, body = endpoint.prepare(fields), endpoint.body
    # Each further job repeats the parameters, and the reply's JSON is copied twice on its way out.
    repeated = (len(prompts) - 1) * len(msgspec.json.encode(prompts[0].params))
    keep_unless_small(3 * repeated, "prompts times sampling parameters", "prompt")
    name, jobs = endpoint.envelope(endpoint.request_name(http))["id"], []
    for index, prompt in enumerate(prompts):
        files = [photo.source for photo in prompt.images if isinstance(photo.source, bytes)]
        images = ["data:;base64," + base64.b64encode(file).decode() for file in files]
        jobs.append(
            {
                "request_id": name if len(prompts) == 1 else f"{name}-{index}",
                "token_ids": id_list(prompt.tokens),
                # Every field is spelt out, so that the next server's defaults do not matter.
                "sampling_params": msgspec.structs.asdict(prompt.params),
                "model": endpoint.service.names[0],
                "stream": body.stream,
                "stream_options": body.stream_options,
                "cache_salt": body.cache_salt or None,
                "priority": body.priority,
                "features": {"images": images} if images else None,
                "reasoning_stage": endpoint.shapes[0].phase if endpoint.shapes else None,
            }
        )
    return jobs
