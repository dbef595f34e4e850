"""Bad requests in the three dialects."""

import json

import pytest

from support.http.bodies import ASK, CHAT, MESSAGES, TALK, TOOLS


@pytest.mark.parametrize("path", ASK)
@pytest.mark.parametrize(
    "fields, status, cause",
    [
        ({"model": "other"}, 404, "other"),
        ({"temperature": -1}, 400, "temperature"),
        ({"structured_outputs": {"regex": "(ab"}}, 400, "unclosed group"),
        ({"guided_regex": "(ab"}, 400, "unclosed group"),
        ({"truncate_prompt_tokens": -5}, 400, "truncate_prompt_tokens"),
        ({"kv_transfer_params": {"do_remote_decode": True}}, 400, "kv_transfer_params"),
        ({"chat_template": "{{ 1 }}"}, 400, "--trust-request-chat-template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "--trust-request-chat"),
        ({"messages": [{"role": 5}] * 5000, "input": [{"role": 5}] * 5000}, 400, "role"),
        (
            {"messages": TALK * 900, "input": TALK * 900},
            400,
            "context length is 8192",
        ),
        ({"metadata": json.loads("[" * 101 + "]" * 101)}, 400, "nested over 100"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_errors_are_short_early_and_in_the_dialects_shape(scripted, path, fields, status, cause):
    reply = scripted.http.post(path, json=ASK[path] | fields | {"stream": True})
    error = reply.json()["error"]
    assert reply.status_code == status and cause in error["message"] and len(reply.text) < 500
    if path == MESSAGES:
        kind = "not_found_error" if status == 404 else "invalid_request_error"
        assert (reply.json()["type"], error["type"], len(error)) == ("error", kind, 2)
    else:
        assert error["code"] == status


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS[CHAT], "tool_choice": {"function": {"name": "x"}}}, "'x', which is not"),
        ({"tools": TOOLS[CHAT], "tool_choice": "always"}, "tool_choice must be"),
        ({"tools": [{"function": {"name": "a<b"}}]}, "cannot be a tool's name"),
        (
            {
                "tools": [{"function": {"name": "f", "parameters": {"properties": {"age": 7}}}}],
                "tool_choice": "required",
            },
            "'f.properties.age' must be a schema",
        ),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "cannot be combined"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_tools(scripted, fields, cause):
    reply = scripted.http.post(CHAT, json=ASK[CHAT] | fields)
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]


@pytest.mark.parametrize("field, value", [("stream", True), ("n", 2), ("tools", TOOLS[CHAT])])
def test_a_batch_refuses_what_it_cannot_do(scripted, field, value):
    reply = scripted.http.post(CHAT + "/batch", json={"messages": [TALK], field: value})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)
