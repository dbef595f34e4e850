"""The routes that run no model: /v1/models, /tokenize and /detokenize."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from stoker.api.generate.chat_request import chat_tokens
from stoker.api.generate.sampling import keep_unless_small
from stoker.api.generate.schema import (
    DetokenizeRequest,
    TokenizeRequest,
    refuse_unsupported,
)
from stoker.api.web.http import convert, json_response, read_object
from stoker.api.web.intake import prepare
from stoker.api.web.lazy_json import id_list, long_list
from stoker.api.web.service import Service


async def models(service: Service, http: Request) -> Response:
    card = {
        "object": "model",
        "created": service.created,
        "owned_by": "stoker",
        "root": service.engine.settings.model,
        "parent": None,
        "max_model_len": service.engine.capacity.max_model_len,
    }
    return json_response(
        {"object": "list", "data": [{"id": name} | card for name in service.names]}
    )


async def tokenize(service: Service, http: Request) -> Response:
    return json_response(await prepare(_tokenize, service, await read_object(http)))


async def detokenize(service: Service, http: Request) -> Response:
    return json_response(await prepare(_detokenize, service, await read_object(http)))


def _tokenize(service: Service, fields: dict[str, Any]) -> dict[str, Any]:
    engine, body = service.engine, convert(fields, TokenizeRequest)
    service.check_model(body.model)
    refuse_unsupported(fields)
    special = body.add_special_tokens
    if body.prompt is None:
        tokens = chat_tokens(service, fields, add_special_tokens=bool(special))
    else:
        tokens = engine.prompts.encode(body.prompt, add_special_tokens=special is not False)

    def pieces(span: slice) -> list[str]:
        return list(map(engine.tokenizer.piece, tokens[span]))

    keep_unless_small(8 * len(tokens), "tokens", "prompt")
    return {
        "count": len(tokens),
        "max_model_len": engine.capacity.max_model_len,
        "tokens": id_list(tokens),
        "token_strs": long_list(len(tokens), pieces) if body.return_token_strs else None,
    }


def _detokenize(service: Service, fields: dict[str, Any]) -> dict[str, Any]:
    body = convert(fields, DetokenizeRequest)
    service.check_model(body.model)
    service.engine.prompts.check_ids("tokens", body.tokens)
    return {"prompt": service.engine.prompts.windows.decode(body.tokens)}
