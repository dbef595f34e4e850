"""The /render routes, which prepare a request and return a job for each prompt, without running."""

import base64

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from stoker.api.dialects.openai.answer import Prepare, choose_request_id
from stoker.api.dialects.openai.chat import prepare_chat_completion
from stoker.api.dialects.openai.completions import prepare_completion
from stoker.api.generate.memory import reserve_memory
from stoker.api.generate.schema import refuse_unsupported
from stoker.api.web.http import Json, json_response, read_fields
from stoker.api.web.lazy_json import id_list
from stoker.api.web.request_context import run_on_thread
from stoker.api.web.service import Service
from stoker.engine.prepare.prompts import Prompt

_REPLY_COPIES = 3  # The reply's JSON is copied twice on its way out.


async def render_chat(service: Service, request: Request) -> Response:
    fields = await read_fields(request)
    (job,) = await run_on_thread(_render, service, request, fields, prepare_chat_completion)
    return json_response(job)


async def render_completions(service: Service, request: Request) -> Response:
    fields = await read_fields(request)
    return json_response(await run_on_thread(_render, service, request, fields, prepare_completion))


def _render(service: Service, request: Request, fields: Json, prepare: Prepare) -> list[Json]:
    refuse_unsupported(fields)
    prepared = prepare(service, fields)
    body = prepared.body
    prompts = prepared.prompts
    # Each job after the first repeats the sampling parameters.
    repeated_bytes = (len(prompts) - 1) * len(msgspec.json.encode(prompts[0].params))
    reserve_memory(
        _REPLY_COPIES * repeated_bytes, what="prompts times sampling parameters", param="prompt"
    )
    request_id = f"{prepared.writer.id_prefix}-{choose_request_id(request, body.request_id)}"
    return [
        {
            "request_id": request_id if len(prompts) == 1 else f"{request_id}-{index}",
            "token_ids": id_list(prompt.tokens),
            # Every field is spelt out, so that the next server's defaults do not matter.
            "sampling_params": msgspec.structs.asdict(prompt.params),
            "model": service.name_of(prompt.adapter),
            "stream": body.stream,
            "stream_options": body.stream_options,
            "cache_salt": body.cache_salt or None,
            "priority": body.priority,
            "features": _features(prompt),
            "reasoning_stage": prepared.shapes[0].phase if prepared.shapes else None,
        }
        for index, prompt in enumerate(prompts)
    ]


def _features(prompt: Prompt) -> Json | None:
    """Returns the prompt's images as data URLs, so that the next server need not fetch them."""
    files = [image.source for image in prompt.images if isinstance(image.source, bytes)]
    urls = ["data:;base64," + base64.b64encode(file).decode() for file in files]
    return {"images": urls} if urls else None
