"""/openapi.json describes every route and field, and real requests and replies fit it."""

import json

import pytest

from stoker.api.dialects.pooling.routes import HANDLERS as POOLING_PATHS
from support.http.bodies import ASK, CHAT, CODEX_TOOLS, MESSAGES, RESPONSES, TALK, TOOLS
from support.http.described import Described

COMPLETIONS, GENERATE = "/v1/completions", "/inference/v1/generate"
NULL = {"type": "null"}
STORED = "/v1/responses/{response_id}"


@pytest.fixture(scope="module")
def api(scripted):
    return Described(scripted)


def operations(schema):
    for path, methods in schema["paths"].items():
        for method, operation in methods.items():
            yield method.upper(), path, operation


def test_every_route_and_field_has_words(api):
    """A constant, or a field whose type is an object with words of its own, needs none."""
    objects = api.schema["components"]["schemas"]

    def speaks_for_itself(field):
        named = [each.get("items", each) for each in field.get("anyOf", [field])]
        return all(
            each.keys() & {"$ref", "enum", "discriminator"} for each in named if each != NULL
        )

    silent = [path for _, path, each in operations(api.schema) if not each["description"]]
    silent += [
        f"{owner}.{name}"
        for owner, each in objects.items()
        for name, field in each["properties"].items()
        if not (field.get("description") or speaks_for_itself(field))
    ]
    referring = json.dumps(objects)
    silent += [
        name
        for name, each in objects.items()
        if f'/{name}"' in referring and not each["description"]
    ]
    assert not silent, "api/reference/descriptions.toml has no words for these"


def test_the_reply_to_each_routes_example_is_as_described(api):
    for method, path, operation in operations(api.schema):
        if "{" not in path:
            content = operation.get("requestBody", {}).get("content", {})
            example = content.get("application/json", {}).get("example")
            # This model generates. The pooling routes' own tests send their examples to others.
            api.call(method, path, example, status=400 if path in POOLING_PATHS else 200)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("script", ["thought", "calls"])
@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_reasoning_calls_and_logprobs_are_as_described(api, path, script, stream):
    extras = {
        CHAT: {"logprobs": True, "top_logprobs": 1, "prompt_logprobs": 0, "return_token_ids": True}
        | {"stream_options": {"include_usage": True}},
        RESPONSES: {"top_logprobs": 1},
        MESSAGES: {},
    }
    body = ASK[path] | extras[path] | api.server.says[script]
    api.post(path, tools=TOOLS[path], stream=stream, **body)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("script", ["custom", "namespaced", "shell"])
def test_the_other_kinds_of_call_are_as_described(api, script, stream):
    tools = [tool for tool in CODEX_TOOLS if tool["type"] != "web_search"]
    api.post(RESPONSES, input="Go on.", tools=tools, stream=stream, **api.server.says[script])


def test_a_reply_can_be_sent_back_with_results_in_the_described_shapes(api):
    says = api.server.says["calls"]
    replies = {path: api.post(path, tools=TOOLS[path], **ASK[path], **says) for path in ASK}

    message = replies[CHAT]["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Rain"}
    api.post(CHAT, messages=[*TALK, message, result])

    items = replies[RESPONSES]["output"]
    result = {"type": "function_call_output", "call_id": items[-1]["call_id"], "output": "Rain"}
    api.post(RESPONSES, input=[*TALK, *items, result])

    blocks = replies[MESSAGES]["content"]
    result = {"type": "tool_result", "tool_use_id": blocks[-1]["id"], "content": "Rain"}
    turns = [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    api.post(MESSAGES, messages=[*TALK, *turns], max_tokens=1)


def test_the_routes_of_a_stored_response_are_as_described(api):
    name = api.post(RESPONSES, input="Go on.", background=True, ignore_eos=True)["id"]
    api.call("POST", STORED + "/cancel", response_id=name)
    api.call("GET", STORED, response_id=name)
    api.call("GET", STORED, query={"stream": "true", "starting_after": 0}, response_id=name)
    page = api.call("GET", STORED + "/input_items", query={"limit": 1}, response_id=name)
    assert page["data"]
    api.call("DELETE", STORED, response_id=name)
    api.call("GET", STORED, status=404, response_id=name)


@pytest.mark.parametrize("stream", [False, True])
def test_completions_and_their_three_steps_are_as_described(api, stream):
    request = {"prompt": "ab", "logprobs": 1, "prompt_logprobs": 1, "echo": True, "stream": stream}
    request |= api.server.says["plain"]
    api.post(COMPLETIONS, return_token_ids=True, **request)
    (job,) = api.post(COMPLETIONS + "/render", **request)
    made = api.post(GENERATE, **job | {"output_mode": "text"})
    given = {"generate_chunk": made[0]} if stream else {"generate_responses": [made]}
    api.post(COMPLETIONS + "/derender", completion_request=request, stream=stream, **given)


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_an_error_is_as_described(api, path):
    api.call("POST", path, ASK[path] | {"top_p": 2}, status=400)
