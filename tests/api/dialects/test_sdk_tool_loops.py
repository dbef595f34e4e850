"""The official SDKs run a tool loop on real weights: a call, its result, and an answer."""

import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from support.files import GRANITE, downloaded
from support.http.sdks import anthropic_client, openai_client
from support.http.server import serve

pytestmark = [pytest.mark.full, pytest.mark.parametrize("stream", [False, True])]

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "Get the current weather in a city."}
QUESTION = [{"role": "user", "content": "What is the weather in Paris now?"}]
RESULT = '{"temperature_celsius": 17, "sky": "sunny"}'


@pytest.fixture(scope="module")
def granite():
    with serve(downloaded(GRANITE), "--max-model-len", "2048") as running:
        assert "tool calls granite" in running.log
        yield running


@pytest.fixture
def common(request):
    return {"model": "m", "extra_body": {"temperature": 0, "cache_salt": request.node.name}}


def check(name, arguments, answer, first_turn_tokens, cached):
    assert (name, arguments) == ("get_weather", {"city": "Paris"})
    assert "17" in answer
    assert cached >= first_turn_tokens // 16 * 16


def test_chat_completions(granite, common, stream):
    completions = openai_client(granite).chat.completions
    common |= {"tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]}

    def ask(messages):
        if not stream:
            return completions.create(messages=messages, max_tokens=80, **common)
        state, usage = ChatCompletionStreamState(), {"include_usage": True}
        for chunk in completions.create(
            messages=messages, max_tokens=80, stream=True, stream_options=usage, **common
        ):
            state.handle_chunk(chunk)
        return state.get_final_completion()

    first = ask(QUESTION)
    (call,) = first.choices[0].message.tool_calls
    assert first.choices[0].finish_reason == "tool_calls"
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    second = ask([*QUESTION, first.choices[0].message, result])
    check(
        call.function.name,
        json.loads(call.function.arguments),
        answer=second.choices[0].message.content,
        first_turn_tokens=first.usage.prompt_tokens,
        cached=second.usage.prompt_tokens_details.cached_tokens,
    )


def test_responses(granite, common, stream):
    responses = openai_client(granite).responses
    common |= {"tools": [{"type": "function", **TOOL, "parameters": SCHEMA}]}

    def ask(**fields):
        if not stream:
            return responses.create(max_output_tokens=80, **fields, **common)
        with responses.stream(max_output_tokens=80, **fields, **common) as events:
            return events.get_final_response()

    first = ask(input=QUESTION)
    (call,) = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    second = ask(input=[result], previous_response_id=first.id)
    cached = second.usage.input_tokens_details.cached_tokens
    check(
        call.name, json.loads(call.arguments), second.output_text, first.usage.input_tokens, cached
    )


def test_messages(granite, common, stream):
    messages = anthropic_client(granite).messages
    common |= {"tools": [TOOL | {"input_schema": SCHEMA}], "max_tokens": 80}

    def ask(turns):
        if not stream:
            return messages.create(messages=turns, **common)
        with messages.stream(messages=turns, **common) as events:
            return events.get_final_message()

    first = ask(QUESTION)
    (call,) = first.content
    assert first.stop_reason == "tool_use"
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = ask(QUESTION + turns)
    cached = second.usage.cache_read_input_tokens
    check(call.name, call.input, second.content[0].text, first.usage.input_tokens, cached)
