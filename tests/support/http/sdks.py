"""The official SDKs, set to refuse any reply that does not fit their own types."""

import json

import anthropic
import openai
import pydantic


def openai_client(server):
    return openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key="none",
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    )


def anthropic_client(server):
    return anthropic.Anthropic(
        base_url=server.url,
        api_key="none",
        max_retries=0,
        timeout=300,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    )


_TYPES = {
    "/v1/chat/completions": (
        openai.types.chat.ChatCompletion,
        openai.types.chat.ChatCompletionChunk,
    ),
    "/v1/responses": (openai.types.responses.Response, openai.types.responses.ResponseStreamEvent),
    "/v1/messages": (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
}
_ADAPTERS = {path: list(map(pydantic.TypeAdapter, kinds)) for path, kinds in _TYPES.items()}


def whole(server, path, **body):
    """The reply as JSON, once it has validated with no coercion."""
    reply = server.post(path, **body)
    _ADAPTERS[path][0].validate_python(reply, strict=True)
    return reply


def streamed(server, path, **body):
    reply = server.http.post(path, json=body | {"stream": True})
    assert reply.status_code == 200, reply.text
    events = read_events(reply.text)
    assert ("[DONE]" in reply.text) == (path == "/v1/chat/completions")
    return [_ADAPTERS[path][1].validate_python(each, strict=True) and each for each in events]


def read_events(text):
    events = []
    for block in text.split("\n\n"):
        fields = dict(line.split(": ", 1) for line in block.split("\n") if line)
        if fields.get("data", "[DONE]") != "[DONE]":
            events.append(json.loads(fields["data"]))
            assert fields.get("event") == events[-1].get("type")
    return [event for event in events if event.get("type") != "ping"]
