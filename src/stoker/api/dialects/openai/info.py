"""The routes that run no model: /v1/models, /tokenize and /detokenize."""

from starlette.requests import Request
from starlette.responses import Response

from stoker.api.generate.chat_request import tokenize_chat
from stoker.api.generate.memory import BYTES_PER_LISTED_ID, reserve_memory
from stoker.api.generate.schema import (
    DetokenizeRequest,
    TokenizeRequest,
    refuse_unsupported,
)
from stoker.api.web.http import Json, convert, json_response, read_fields
from stoker.api.web.lazy_json import id_list, long_list
from stoker.api.web.request_context import run_on_thread
from stoker.api.web.service import Service


async def list_models(service: Service, request: Request) -> Response:
    adapters = service.engine.adapters
    model_fields = {
        "object": "model",
        "created": service.created,
        "owned_by": "stoker",
        "root": adapters.as_model.path if adapters.as_model else service.engine.settings.model,
        "parent": None,
        "max_model_len": service.engine.capacity.max_model_len,
    }
    if pooling := service.engine.pooling:
        model_fields["pooling_task"] = pooling.task
    models = [{"id": name} | model_fields for name in service.model_names]
    parent = service.engine.settings.model if adapters.as_model else service.model_name
    models += [
        {"id": name} | model_fields | {"root": each.path, "parent": parent, "max_model_len": None}
        for name, each in adapters.by_name.items()
    ]
    return json_response({"object": "list", "data": models})


async def tokenize(service: Service, request: Request) -> Response:
    return json_response(await run_on_thread(_tokenize, service, await read_fields(request)))


async def detokenize(service: Service, request: Request) -> Response:
    return json_response(await run_on_thread(_detokenize, service, await read_fields(request)))


def _tokenize(service: Service, fields: Json) -> Json:
    engine = service.engine
    body = convert(fields, TokenizeRequest)
    service.check_model(body.model)
    refuse_unsupported(fields)
    # By default, a text gets special tokens and a conversation does not.
    special = body.add_special_tokens
    if body.prompt is None:
        tokens = tokenize_chat(service, fields, add_special_tokens=bool(special))
    else:
        tokens = engine.prompt_checker.encode(body.prompt, add_special_tokens=special is not False)

    def token_strings(span: slice) -> list[str]:
        return list(map(engine.tokenizer.piece, tokens[span]))

    reserve_memory(BYTES_PER_LISTED_ID * len(tokens), what="tokens", param="prompt")
    return {
        "count": len(tokens),
        "max_model_len": engine.capacity.max_model_len,
        "tokens": id_list(tokens),
        "token_strs": long_list(len(tokens), token_strings) if body.return_token_strs else None,
    }


def _detokenize(service: Service, fields: Json) -> Json:
    body = convert(fields, DetokenizeRequest)
    service.check_model(body.model)
    service.engine.prompt_checker.check_ids("tokens", body.tokens)
    return {"prompt": service.engine.prompt_checker.windows.decode(body.tokens)}
