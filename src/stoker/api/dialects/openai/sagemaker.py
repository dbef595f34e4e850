"""POST /invocations, which is SageMaker's one path for every kind of request."""

from starlette.requests import Request
from starlette.responses import Response

from stoker.api.dialects.openai.answer import answer
from stoker.api.dialects.openai.chat import prepare_chat_completion
from stoker.api.dialects.openai.completions import prepare_completion
from stoker.api.web.http import read_fields
from stoker.api.web.service import Service


async def invocations(service: Service, request: Request) -> Response:
    from stoker.api.dialects.pooling.routes import handler_for  # A start imports no pooling.

    fields = await read_fields(request)
    if adapter := request.headers.get("x-amzn-sagemaker-adapter-identifier"):
        fields["model"] = adapter
    if pooling_handler := handler_for(service.engine.pooling, fields):
        return await pooling_handler(service, request, fields)
    prepare = prepare_chat_completion if "messages" in fields else prepare_completion
    return await answer(service, request, fields, prepare)
