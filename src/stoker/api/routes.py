"""The table of routes, from which the router, the key check and the API's pages are all made."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from stoker.api import playground
from stoker.api.dialects.anthropic import routes as anthropic
from stoker.api.dialects.anthropic.request import CountTokensRequest, MessagesRequest
from stoker.api.dialects.openai import info
from stoker.api.dialects.openai.chat import Chat, ChatBatch, Conversations
from stoker.api.dialects.openai.completions import Completions
from stoker.api.dialects.responses.request import ResponsesRequest
from stoker.api.dialects.responses.routes import Responses
from stoker.api.dialects.tokens.derender import (
    ChatDerenderRequest,
    CompletionDerenderRequest,
    derender_chat,
    derender_completions,
)
from stoker.api.dialects.tokens.generate import (
    Generate,
    GenerateRequest,
    render_chat,
    render_completions,
)
from stoker.api.dialects.tokens.scoring import ScoringRequest, score
from stoker.api.generate import schema
from stoker.api.observe import operations
from stoker.api.web.http import Json
from stoker.api.web.service import Service

Handler = Callable[[Service, Request], Awaitable[Response]]

# These need no API key. They run no model, and say nothing of any request's content.
OPEN_PATHS = (
    *("/", "/health", "/ping", "/metrics"),
    *("/openapi.json", "/docs", "/docs/oauth2-redirect", "/redoc"),
)


class Body(NamedTuple):
    example: Json
    schemas: tuple[type, ...]  # it has the fields of them all


_NO_BODY = Body({}, ())


class Route(NamedTuple):
    method: str
    path: str
    handler: Handler
    summary: str
    body: Body = _NO_BODY


_TALK = [{"role": "user", "content": "Hello"}]
_ASK = {"messages": _TALK, "max_tokens": 32}
_MADE = {"choices": [{"index": 0, "token_ids": [72, 105], "finish_reason": "length"}]}

_CHAT = Body(_ASK, (schema.Conversation, schema.ChatRequest))
_BATCH = Body(_ASK | {"messages": [_TALK, _TALK]}, (Conversations, schema.ChatRequest))
_COMPLETION = Body({"prompt": "Hello", "max_tokens": 16}, (schema.CompletionRequest,))
_EITHER = Body(_ASK, (schema.GenerationRequest,))
_RESPONSE = Body({"input": "Hello", "max_output_tokens": 32}, (ResponsesRequest,))
_INPUT = Body({"input": "Hello"}, (ResponsesRequest,))
_MESSAGE = Body(_ASK, (MessagesRequest,))
_COUNT = Body({"messages": _TALK}, (CountTokensRequest,))
_TEXT = Body({"prompt": "Hello"}, (schema.TokenizeRequest,))
_TOKENS = Body({"tokens": [72, 105]}, (schema.DetokenizeRequest,))
_JOB = Body({"token_ids": [72], "sampling_params": {"max_tokens": 16}}, (GenerateRequest,))
_CHAT_IDS = Body({"generate_response": _MADE, "chat_request": _ASK}, (ChatDerenderRequest,))
_TEXT_IDS = Body({"generate_responses": [_MADE]}, (CompletionDerenderRequest,))
_SCORING = Body({"query": "2 > ", "items": ["1? "], "label_token_ids": [89, 78]}, (ScoringRequest,))
_SCALE = Body({"new_data_parallel_size": 1}, (operations.ScaleRequest,))


def route_table(metrics: Handler) -> list[Route]:
    responses, response = Responses(), "/v1/responses/{response_id}"
    get = partial(Route, "GET")

    def post(path: str, handler: Handler, summary: str, body: Body = _NO_BODY) -> Route:
        """A request that may have a body draws on the server's budgets."""

        async def visit(service: Service, http: Request) -> Response:
            return await service.intake.serve(partial(handler, service, http))

        return Route("POST", path, visit, summary, body)

    return [
        post("/v1/chat/completions", Chat.serve, "Answer a conversation", _CHAT),
        post("/v1/chat/completions/batch", ChatBatch.serve, "Answer many conversations", _BATCH),
        post("/v1/completions", Completions.serve, "Continue a text", _COMPLETION),
        post("/v1/responses", responses.create, "Create a response", _RESPONSE),
        post("/v1/responses/input_tokens", responses.count, "Count an input's tokens", _INPUT),
        get(response, responses.retrieve, "Get a stored response, or rejoin its stream"),
        get(f"{response}/input_items", responses.input_items, "List a stored response's input"),
        Route("DELETE", response, responses.delete, "Delete a stored response"),
        post(f"{response}/cancel", responses.cancel, "Cancel a background response"),
        post("/v1/messages", anthropic.messages, "Answer in Anthropic's dialect", _MESSAGE),
        post("/v1/messages/count_tokens", anthropic.count, "Count a prompt's tokens", _COUNT),
        get("/v1/models", info.models, "List the served names"),
        post("/tokenize", info.tokenize, "Tokenise a prompt, or chat messages", _TEXT),
        post("/detokenize", info.detokenize, "Decode token ids", _TOKENS),
        post("/v1/chat/completions/render", render_chat, "Make a job of token ids", _CHAT),
        post("/v1/completions/render", render_completions, "Make a job per prompt", _COMPLETION),
        post("/inference/v1/generate", Generate.serve, "Run a job", _JOB),
        post("/v1/chat/completions/derender", derender_chat, "Make a reply from ids", _CHAT_IDS),
        post("/v1/completions/derender", derender_completions, "Make a text from ids", _TEXT_IDS),
        post("/generative_scoring", score, "Score a label after each item", _SCORING),
        post("/invocations", operations.invocations, "Chat or completion, for SageMaker", _EITHER),
        get("/", playground.page, "A page to chat in, with live charts"),
        get("/health", operations.health, "200 while the engine lives"),
        get("/ping", operations.health, "The same as /health"),
        post("/ping", operations.health, "The same as /health"),
        get("/load", operations.load, "Count the requests in flight"),
        get("/version", operations.version, "Stoker's version"),
        get("/metrics", metrics, "Prometheus metrics"),
        post("/is_scaling_elastic_ep", operations.is_scaling, "Whether replicas are changing"),
        post("/scale_elastic_ep", operations.scale, "Add or drain replicas", _SCALE),
    ]
