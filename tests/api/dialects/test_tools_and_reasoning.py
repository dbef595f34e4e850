"""Tools and reasoning in the three dialects, through a model that recites set replies."""

import itertools
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.checkpoints.scripted import PATCH, REPLIES, write_scripted
from support.http.bodies import (
    ASK,
    CHAT,
    CODEX_TOOLS,
    MESSAGES,
    RESPONSES,
    TALK,
    TOOLS,
    without_ids,
)
from support.http.sdks import anthropic_client, openai_client, read_events, streamed, whole
from support.http.server import serve
from support.processes import children, wait_for
from support.text.format_templates import HARMONY

LIMIT = {CHAT: "max_tokens", RESPONSES: "max_output_tokens", MESSAGES: "max_tokens"}
CALLS = [("weather", {"city": "Oslo", "days": 3}), ("now", {})]


def chat_reply(server, **body):
    (choice,) = whole(server, CHAT, **body)["choices"]
    message, deltas = choice["message"], [e["choices"][0] for e in streamed(server, CHAT, **body)]
    for field in ("content", "reasoning", "reasoning_content"):
        assert "".join(d["delta"].get(field) or "" for d in deltas) == (message.get(field) or "")
    calls = []
    for part in (part for d in deltas for part in d["delta"].get("tool_calls", [])):
        if "id" in part:
            calls.append({"name": part["function"]["name"], "arguments": ""})
        assert part["index"] == len(calls) - 1
        calls[-1]["arguments"] += part["function"]["arguments"]
    assert calls == [call["function"] for call in message.get("tool_calls", [])]
    assert [d["finish_reason"] for d in deltas if d["finish_reason"]] == [choice["finish_reason"]]
    pairs = [(call["name"], call["arguments"]) for call in calls]
    return message.get("reasoning", ""), message["content"] or "", pairs, choice["finish_reason"]


def response_of(server, **body):
    reply, events = whole(server, RESPONSES, **body), streamed(server, RESPONSES, **body)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    final, items, texts = events[-1]["response"], [], []
    assert (
        events[-1]["type"] == f"response.{reply['status']}"
        and events[0]["response"]["output"] == []
    )
    for event in events[2:-1]:
        if event["type"] == "response.output_item.added":
            items.append(event["item"])
            texts.append("")
        assert event["output_index"] == len(items) - 1
        assert event.get("item_id", event.get("item", {}).get("id")) == items[-1]["id"]
        texts[-1] += event.get("delta", "")
    for announced, text, item in zip(items, texts, final["output"], strict=True):
        assert [announced.get(k) for k in ("id", "call_id")] == [item["id"], item.get("call_id")]
        said = item["content"][0]["text"] if "content" in item else item.get("arguments")
        assert text == (said or item.get("input", ""))
    assert without_ids(final["output"]) == without_ids(reply["output"])
    return reply


def responses_reply(server, **body):
    reply = response_of(server, **body)
    texts = {i["type"]: i["content"][0]["text"] for i in reply["output"] if "content" in i}
    calls = [(i["name"], i["arguments"]) for i in reply["output"] if i["type"] == "function_call"]
    ending = "length" if reply["status"] == "incomplete" else "tool_calls" if calls else "stop"
    return texts.get("reasoning", ""), texts.get("message", ""), calls, ending


def messages_reply(server, **body):
    reply, events = whole(server, MESSAGES, **body), streamed(server, MESSAGES, **body)
    blocks, texts = [], []
    for event in events[1:-2]:
        if event["type"] == "content_block_start":
            blocks.append(event["content_block"])
            texts.append("")
        assert event["index"] == len(blocks) - 1
        delta = event.get("delta", {})
        texts[-1] += delta.get("text") or delta.get("thinking") or delta.get("partial_json", "")
    assert sum(event["type"] == "content_block_stop" for event in events) == len(blocks)
    assert events[-2]["delta"]["stop_reason"] == reply["stop_reason"]
    found, calls = {}, []
    for block, text, want in zip(blocks, texts, reply["content"], strict=True):
        if block["type"] == "tool_use":
            calls.append((block["name"], text))
            assert reply["stop_reason"] != "tool_use" or json.loads(text) == want["input"]
        else:
            found[block["type"]] = text
            assert text == want[block["type"]]
    ending = {"max_tokens": "length", "tool_use": "tool_calls"}.get(reply["stop_reason"], "stop")
    return found.get("thinking", ""), found.get("text", ""), calls, ending


def reply_to(server, path, script=None, **more):
    """Reasoning, text, calls and ending, once the stream is seen to agree with the whole."""
    read = {CHAT: chat_reply, RESPONSES: responses_reply, MESSAGES: messages_reply}[path]
    reasoning, text, calls, ending = read(server, **ASK[path] | server.says.get(script, {}) | more)
    if ending != "length":
        calls = [(name, json.loads(arguments)) for name, arguments in calls]
    return reasoning, text, calls, ending


def test_the_parsers_are_picked_from_the_template(scripted):
    assert "tool calls hermes (from the chat template), reasoning deepseek_r1 (" in scripted.log


@pytest.mark.parametrize("path", ASK)
def test_reasoning_text_and_parallel_calls(scripted, path):
    got = reply_to(scripted, path, "calls", tools=TOOLS[path])
    assert got == ("Two tools.", "Looking.", CALLS, "tool_calls")
    assert reply_to(scripted, path, "plain", tools=TOOLS[path]) == (
        "",
        REPLIES["plain"],
        [],
        "stop",
    )
    assert reply_to(scripted, path, "thought") == ("Let me see. Yes.", "It is four.", [], "stop")


@pytest.mark.parametrize("path", ASK)
def test_tool_choice(scripted, path):
    def calls(script, openai, anthropic, **more):
        choice = anthropic if path == MESSAGES else openai
        return reply_to(scripted, path, script, tools=TOOLS[path], tool_choice=choice, **more)[2]

    assert calls("calls", "none", {"type": "none"}) == []
    one = {"type": "auto", "disable_parallel_tool_use": True}
    assert calls("calls", "auto", one, parallel_tool_calls=False) == CALLS[:1]
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert calls("plain", "required", {"type": "any"}, **off)[0][0] in ("weather", "now")
    named = {"type": "function"} | (
        {"function": {"name": "now"}} if path == CHAT else {"name": "now"}
    )
    assert calls("thought", named, {"type": "tool", "name": "now"}) == [("now", {})]


@pytest.mark.parametrize("path", ASK)
def test_a_call_that_is_cut_off_ends_with_length_and_is_taken_back(scripted, path):
    seen = set()
    for limit in range(9, 34, 2):
        fields = {"tools": TOOLS[path], LIMIT[path]: limit}
        _, text, calls, ending = reply_to(scripted, path, "calls", **fields)
        assert ending == "length" and "Looking.".startswith(text.rstrip("<\n"))
        seen |= {arguments for _, arguments in calls}
    cut = next(each for each in seen if len(each) > 2 and not each.endswith("}"))
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": cut}}
    history = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": ""},
        {"role": "assistant", "content": "", "tool_calls": []},
    ]
    assert reply_to(scripted, CHAT, "plain", messages=TALK + history + TALK)[3] == "stop"


@pytest.mark.parametrize("path", ASK)
def test_reasoning_that_the_template_opens_or_turns_off(scripted, path):
    on, off = ({"chat_template_kwargs": {"enable_thinking": each}} for each in (True, False))
    assert reply_to(scripted, path, "inside", **on)[:2] == ("Already thinking here", "Done now")
    choice = {"structured_outputs": {"choice": ["yes"]}}
    assert reply_to(scripted, path, "thought", **off, **choice)[:2] == ("", "yes")
    assert reply_to(scripted, path, "thought", **choice)[:2] == ("Let me see. Yes.", "yes")
    reasoning, text, _, _ = reply_to(
        scripted, path, "inside", thinking_token_budget=2, **on, **choice
    )
    assert text == "yes" and 6 <= len(reasoning) < 10 and REPLIES["inside"].startswith(reasoning)


def test_stop_strings_beside_the_closing_tag(scripted):
    got = reply_to(scripted, CHAT, "thought", stop=["</thinking>", "think>\n\nIt was", "four"])
    assert got == ("Let me see. Yes.", "It is ", [], "stop")
    assert reply_to(scripted, CHAT, "thought", include_reasoning=False)[:2] == ("", "It is four.")


def test_a_format_or_else_calls(scripted):
    fields = {"tools": TOOLS[CHAT], "structured_outputs": {"regex": "Just.*"}}
    assert reply_to(scripted, CHAT, "plain", **fields)[1:3] == (REPLIES["plain"], [])
    tools = [{"type": "function", "function": {"name": "files__read"}}]
    got = reply_to(scripted, CHAT, "namespaced", **fields | {"tools": tools})
    assert got[1:3] == ("", [("files__read", {"path": "a"})])


def test_the_servers_rule_on_white_space_binds_a_format_beside_tools(scripted):
    (space,) = scripted.post("/tokenize", prompt=" ", add_special_tokens=False)["tokens"]
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    fields = {"tools": TOOLS[CHAT], "temperature": 0, "max_tokens": 8}
    fields["response_format"] = {
        "type": "json_schema",
        "json_schema": {"name": "a", "schema": schema},
    }
    fields["chat_template_kwargs"] = {"enable_thinking": False}
    (bracket,) = scripted.post("/tokenize", prompt="[", add_special_tokens=False)["tokens"]
    fields["logit_bias"] = {str(space): 30, str(bracket): 40}
    assert reply_to(scripted, CHAT, **fields)[1].startswith("[ ")
    rule = json.dumps({"disable_any_whitespace": True})
    with serve(scripted.folder, "--structured-outputs-config", rule) as tight:
        tight.says = {}
        assert reply_to(tight, CHAT, **fields)[1] == "[1, 1]"


def test_a_strict_tool_fits_its_schema_though_the_model_chooses_to_call(scripted):
    schema = {"properties": {"city": {"const": "Rome"}}, "required": ["city"]}
    tools = [
        {"type": "function", "function": {"name": "weather", "parameters": schema, "strict": True}}
    ]
    got = reply_to(scripted, CHAT, "calls", tools=tools)
    assert got == ("Two tools.", "Looking.", [("weather", {"city": "Rome"})], "tool_calls")
    assert reply_to(scripted, CHAT, "plain", tools=tools)[1] == REPLIES["plain"]


HARMONY_TOKENS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"]
HARMONY_REPLIES = {
    "call": [
        *("<|channel|>", "analysis", "<|message|>", "One tool.", "<|end|>", "<|start|>"),
        "assistant<|channel|>commentary to=functions.weather ",
        *("<|constrain|>", 'json<|message|>{"city": "Oslo", "days": 3}', "<|call|>"),
        "<|start|>assistant<|channel|>final<|message|>This comes after the stop token.",
    ],
    "preamble": [
        "<|channel|>analysis<|message|>A plan.<|end|>",
        "<|start|>assistant<|channel|>commentary<|message|>Looking.<|end|>",
        "<|start|>assistant to=functions.now<|channel|>commentary json<|message|>{}",
    ],
    "answer": [
        "<|channel|>analysis<|message|>Let me see.<|end|>",
        "<|start|>assistant<|channel|>final<|message|>It is four.",
    ],
}


@pytest.fixture(scope="module")
def harmony(tmp_path_factory):
    """A server with no parser flags, whose model writes harmony with special tokens."""
    folder = tmp_path_factory.mktemp("harmony")
    says = write_scripted(folder, HARMONY_REPLIES, HARMONY, HARMONY_TOKENS)
    with serve(folder, "--max-model-len", 1024) as running:
        running.says = says
        yield running


@pytest.mark.parametrize("path", ASK)
def test_harmonys_channels_and_stop_token(harmony, path):
    called = ("One tool.", "", CALLS[:1], "tool_calls")
    assert reply_to(harmony, path, "call", tools=TOOLS[path]) == called
    assert reply_to(harmony, path, "answer") == ("Let me see.", "It is four.", [], "stop")
    with_preamble = ("A plan.", "Looking.", CALLS[1:], "tool_calls")
    assert reply_to(harmony, path, "preamble", tools=TOOLS[path]) == with_preamble
    cut_short = reply_to(harmony, path, "call", tools=TOOLS[path], thinking_token_budget=1)
    assert cut_short == ("One", *called[1:])


@pytest.mark.parametrize("path", ASK)
def test_harmonys_headers_under_a_grammar(harmony, path):
    called = ("One tool.", "", CALLS[:1], "tool_calls")
    required = {"type": "any"} if path == MESSAGES else "required"
    assert reply_to(harmony, path, "call", tools=TOOLS[path], tool_choice=required) == called
    choice = {"structured_outputs": {"choice": ["yes"]}}
    assert reply_to(harmony, path, "call", **choice) == ("One tool.", "yes", [], "stop")
    assert reply_to(harmony, path, "call", tools=TOOLS[path], **choice) == called
    answer = {"structured_outputs": {"regex": "It is .*"}}
    assert reply_to(harmony, path, "answer", tools=TOOLS[path], **answer)[1] == "It is four."


def test_harmony_with_a_strict_tool_and_with_a_continued_answer(harmony):
    schema = {"properties": {"city": {"const": "Rome"}}, "required": ["city"]}
    function = {"name": "weather", "parameters": schema, "strict": True}
    tools = [{"type": "function", "function": function}]
    assert reply_to(harmony, CHAT, "call", tools=tools)[2] == [("weather", {"city": "Rome"})]
    begun = {"messages": [*TALK, {"role": "assistant", "content": "I say"}]}
    begun |= {"continue_final_message": True, "temperature": 0}
    choice = {"structured_outputs": {"choice": [" yes"]}}
    assert reply_to(harmony, CHAT, **begun, **choice) == ("", " yes", [], "stop")
    assert reply_to(harmony, CHAT, **begun, tools=tools, tool_choice="required")[1:3] == (
        "",
        [("weather", {"city": "Rome"})],
    )


def prompt_of(server, path, **body):
    """The prompt's length and its cached part, which stream and whole reply must agree on."""
    counts = []
    for salt, stream in itertools.product([body.pop("cache_salt")], [False, True]):
        fields = body | {"cache_salt": f"{salt}{stream}"}
        if path == MESSAGES:
            usage = (
                streamed(server, path, **fields)[0]["message"]
                if stream
                else whole(server, path, **fields)
            )["usage"]
            cached = usage["cache_read_input_tokens"] + usage["cache_creation_input_tokens"]
            counts.append((usage["input_tokens"] + cached, cached))
        elif path == RESPONSES:
            usage = (
                streamed(server, path, **fields)[-1]["response"]
                if stream
                else whole(server, path, **fields)
            )["usage"]
            counts.append((usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]))
        else:
            fields["stream_options"] = {"include_usage": True}
            usage = (
                streamed(server, path, **fields)[-1] if stream else whole(server, path, **fields)
            )["usage"]
            counts.append((usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]))
    assert counts[0] == counts[1]
    return counts[0]


def test_usage_agrees_across_dialects_cold_and_warm(scripted):
    length = scripted.post("/tokenize", messages=TALK, tools=TOOLS[CHAT])["count"]
    counted = scripted.post(MESSAGES + "/count_tokens", messages=TALK, tools=TOOLS[MESSAGES])
    assert counted == {"input_tokens": length}
    for path, body in ASK.items():
        tools = [{k: v for k, v in tool.items() if k != "strict"} for tool in TOOLS[path]]
        fields = body | {"tools": tools, "cache_salt": path} | scripted.says["plain"]
        assert prompt_of(scripted, path, **fields) == (length, 0)
        assert prompt_of(scripted, path, **fields) == (length, (length - 1) // 16 * 16)


def test_claude_codes_turns_render_and_stay_cached(scripted):
    def system(number):
        return [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={number};"},
            {"type": "text", "text": "You write code.", "cache_control": {"type": "ephemeral"}},
        ]

    hosted = {"type": "web_search_20250305", "name": "web_search"}
    fields = {"max_tokens": 300, "tools": [*TOOLS[MESSAGES], hosted], "metadata": {"user_id": "u"}}
    fields |= {"cache_salt": "claude code", **scripted.says["calls"]}
    first, _ = prompt_of(scripted, MESSAGES, messages=TALK, system=system(1), **fields)
    blocks = whole(scripted, MESSAGES, messages=TALK, **fields | {"cache_salt": ""})["content"]
    results = [
        {"type": "tool_result", "tool_use_id": block["id"], "content": content}
        for block, content in zip(
            blocks[2:], ["Cold", [{"type": "text", "text": "Noon"}]], strict=True
        )
    ]
    later = [
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, *blocks]},
        {"role": "user", "content": results},
        {"role": "system", "content": "A reminder."},
    ]
    _, cached = prompt_of(scripted, MESSAGES, messages=TALK + later, system=system(2), **fields)
    assert cached >= first // 16 * 16


def test_a_final_assistant_turn_is_continued(scripted):
    begun = [*TALK, {"role": "assistant", "content": "<think>So"}]
    got = reply_to(scripted, MESSAGES, "inside", messages=begun)
    assert got[:2] == ("Already thinking here", "Done now")


def test_anthropics_thinking_field(scripted):
    on = {"type": "enabled", "budget_tokens": 1024}
    assert reply_to(scripted, MESSAGES, "inside", thinking=on)[0] == "Already thinking here"
    assert reply_to(scripted, MESSAGES, "plain", thinking={"type": "disabled"})[0] == ""
    wanted = {"format": {"type": "json_schema", "schema": {"const": [1]}}}
    assert json.loads(
        reply_to(
            scripted, MESSAGES, output_config=wanted, temperature=0, thinking={"type": "disabled"}
        )[1]
    ) == [1]


@pytest.mark.parametrize(
    "script, want",
    [
        ("custom", {"type": "custom_tool_call", "name": "patch", "input": PATCH}),
        ("namespaced", {"type": "function_call", "name": "read", "namespace": "files"}),
        (
            "shell",
            {"type": "local_shell_call", "action": {"type": "exec", "command": ["ls"], "env": {}}},
        ),
    ],
)
def test_codexs_tools_keep_their_types_and_come_back_as_history(scripted, script, want):
    fields = {"tools": CODEX_TOOLS, "store": False, "include": ["reasoning.encrypted_content"]}
    (item,) = response_of(scripted, input=TALK, **fields, **scripted.says[script])["output"]
    assert want.items() <= item.items()
    items = [
        *TALK,
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "opaque"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"type": "web_search_call", "status": "completed"},
        item,
        {"type": item["type"] + "_output", "call_id": item["call_id"], "output": "Ok"},
        {
            "type": "message",
            "role": "developer",
            "content": [{"type": "input_text", "text": "Hurry"}],
        },
    ]
    name, arguments = json.loads(REPLIES[script].split("\n")[1]).values()
    call = {"function": {"name": name, "arguments": arguments}}
    talk = [
        {"role": "assistant", "reasoning": "Hm", "tool_calls": [call]},
        {"role": "tool", "content": "Ok\n\nHurry"},
    ]
    tokens = whole(scripted, RESPONSES, input=items, max_output_tokens=1)["usage"]["input_tokens"]
    assert tokens == scripted.post("/tokenize", messages=TALK + talk)["count"]


def test_stored_responses_chain_and_can_be_referred_to(scripted):
    def tokens(**body):
        return whole(scripted, RESPONSES, max_output_tokens=1, **body)["usage"]["input_tokens"]

    first = streamed(scripted, RESPONSES, input=TALK, **scripted.says["thought"])[-1]["response"]
    assert (
        0
        < first["usage"]["output_tokens_details"]["reasoning_tokens"]
        < first["usage"]["output_tokens"]
    )
    assert scripted.http.get(f"{RESPONSES}/{first['id']}").json() == first
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    want = tokens(input=TALK + first["output"] + TALK)
    assert tokens(input=TALK, previous_response_id=first["id"]) == want
    assert tokens(input=TALK + references + TALK) == want
    assert scripted.http.post(f"{RESPONSES}/{first['id']}/cancel").status_code == 400
    assert scripted.http.delete(f"{RESPONSES}/{first['id']}").json()["deleted"]
    error = scripted.http.get(f"{RESPONSES}/{first['id']}").json()["error"]
    assert (error["code"], error["type"], error["param"]) == (
        404,
        "invalid_request_error",
        "response_id",
    )


def test_a_background_stream_can_be_rejoined(scripted):
    events = streamed(scripted, RESPONSES, input="a", background=True, **scripted.says["thought"])
    path = f"{RESPONSES}/{events[0]['response']['id']}"
    assert (events[0]["response"]["status"], events[-1]["type"]) == ("queued", "response.completed")
    again = scripted.http.get(path, params={"stream": "true", "starting_after": 4})
    assert read_events(again.text) == events[5:]


def test_responses_logprobs_cover_the_text(scripted):
    reply = response_of(scripted, input="a", top_logprobs=2, **scripted.says["plain"])
    (part,) = reply["output"][0]["content"]
    assert "".join(entry["token"] for entry in part["logprobs"]) == part["text"]
    assert {len(entry["top_logprobs"]) for entry in part["logprobs"]} == {2}


def test_the_sdks_own_accumulators_read_the_streams(scripted):
    extra = {"extra_body": scripted.says["calls"], "model": "m"}
    client = openai_client(scripted)
    with client.responses.stream(input="a", tools=TOOLS[RESPONSES], **extra) as stream:
        kinds = [item.type for item in stream.get_final_response().output]
    assert kinds == ["reasoning", "message", "function_call", "function_call"]
    messages = anthropic_client(scripted).messages
    with messages.stream(**ASK[MESSAGES], tools=TOOLS[MESSAGES], **extra) as stream:
        thinking, text, *calls = stream.get_final_message().content
    assert (thinking.thinking, text.text) == ("Two tools.", "Looking.")
    assert [(call.name, call.input) for call in calls] == CALLS


def test_silent_streams_are_kept_alive_and_a_waiting_response_can_be_cancelled(scripted):
    bodies = ASK | {"/v1/completions": {"prompt": "a"}}
    bodies["/inference/v1/generate"] = {"token_ids": [1], "sampling_params": {}}

    def first_filler(path):
        with scripted.http.stream("POST", path, json=bodies[path] | {"stream": True}) as reply:
            lines = reply.iter_lines()
            if path != RESPONSES:  # clients take the first chunk's time for the first token's
                return next(lines)
            return next(line for line in lines if line == ": keep-alive")

    worker = children(scripted.process.pid)[0]
    os.kill(worker, signal.SIGSTOP)
    try:
        with ThreadPoolExecutor(len(bodies)) as pool:
            fillers = pool.map(first_filler, bodies)
            made = whole(scripted, RESPONSES, input="a", background=True)
            wait_for(lambda: scripted.http.get("/load").json() == {"server_load": len(bodies) + 1})
            assert scripted.post(f"{RESPONSES}/{made['id']}/cancel")["status"] == "cancelled"
            assert [*fillers] == [
                "event: ping" if p == MESSAGES else ": keep-alive" for p in bodies
            ]
        wait_for(lambda: scripted.http.get("/load").json() == {"server_load": 0})
    finally:
        os.kill(worker, signal.SIGCONT)


def test_reasoning_may_come_back_as_a_thinking_part(scripted):
    def tokens(**turn):
        return scripted.post("/tokenize", messages=[*TALK, {"role": "assistant", **turn}])["tokens"]

    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes."}]
    assert (
        tokens(content=parts) == tokens(content="Yes.", reasoning="Hm.") != tokens(content="Yes.")
    )


def test_a_custom_tool_in_chat_takes_free_text_and_comes_back_as_history(scripted):
    tools = [{"type": "custom", "custom": {"name": "patch", "description": "Edits."}}]
    fields = {"messages": TALK, "tools": tools, **scripted.says["custom"]}
    named = {"type": "custom", "custom": {"name": "patch"}}
    cut = whole(scripted, CHAT, **fields, tool_choice=named, max_tokens=18)["choices"][0]["message"]
    begun = cut["tool_calls"][0]["custom"]["input"]
    assert begun and PATCH.startswith(begun)
    message = whole(scripted, CHAT, **fields)["choices"][0]["message"]
    (call,) = without_ids(message["tool_calls"])
    assert call == {"type": "custom", "custom": {"name": "patch", "input": PATCH}}
    chunks = scripted.events(CHAT, **fields)
    parts = [part for c in chunks for part in c["choices"][0]["delta"].get("tool_calls", [])]
    assert (parts[0]["type"], parts[0]["custom"]["name"]) == ("custom", "patch")
    assert "".join(part["custom"]["input"] for part in parts) == PATCH
    tokens = scripted.post("/tokenize", messages=[*TALK, message], tools=tools)["tokens"]
    prompt = scripted.post("/detokenize", tokens=tokens)["prompt"]
    assert '"required": ["input"]' in prompt
    assert (
        json.dumps({"name": "patch", "arguments": {"input": PATCH}}, ensure_ascii=False) in prompt
    )


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_allowed_tools_cannot_be_nested(scripted, path):
    def allowing(entry):
        listed = {"mode": "auto", "tools": [entry]}
        return {"type": "allowed_tools"} | ({"allowed_tools": listed} if path == CHAT else listed)

    fields = ASK[path] | {"tools": TOOLS[path], LIMIT[path]: 1}
    whole(scripted, path, **fields, tool_choice=allowing(TOOLS[path][0]))
    nested = allowing(allowing(TOOLS[path][0]))
    error = scripted.http.post(path, json=fields | {"tool_choice": nested}).json()["error"]
    assert (error["code"], error["param"]) == (400, "tool_choice")


def test_every_dialect_counts_the_tokens_of_reasoning(scripted):
    def chat_count(reply):
        return reply["usage"]["completion_tokens_details"]["reasoning_tokens"]

    fields = ASK[CHAT] | scripted.says["thought"]
    reply = whole(scripted, CHAT, **fields, logprobs=True)
    texts = [entry["token"] for entry in reply["choices"][0]["logprobs"]["content"]]
    ends = list(itertools.accumulate(texts))
    # The count runs from the token that completes one marker to the one that completes the other.
    want = sum("<think>" in end for end in ends) - sum("</think>" in end for end in ends) + 1
    assert chat_count(reply) == want > 1
    chunks = streamed(scripted, CHAT, **fields, n=2, stream_options={"include_usage": True})
    assert chat_count(chunks[-1]) == 2 * want
    made = scripted.post("/inference/v1/generate", **scripted.post(CHAT + "/render", **fields))
    derendered = scripted.post(CHAT + "/derender", generate_response=made, chat_request=fields)
    assert chat_count(derendered) == want
    assert chat_count(whole(scripted, CHAT, **ASK[CHAT] | scripted.says["plain"])) == 0
    usage = whole(scripted, RESPONSES, **ASK[RESPONSES] | scripted.says["thought"])["usage"]
    assert usage["output_tokens_details"] == {"reasoning_tokens": want}
    usage = whole(scripted, MESSAGES, **ASK[MESSAGES] | scripted.says["thought"])["usage"]
    assert usage["output_tokens_details"] == {"thinking_tokens": want}


@pytest.mark.parametrize(
    "limit, want", [(4, "max_tokens"), (5, "max_tokens"), (6, "model_context_window_exceeded")]
)
def test_messages_tells_a_full_context_from_max_tokens(server, limit, want):
    """The prompt leaves room for five tokens."""
    frame = server.post("/tokenize", messages=[{"role": "user", "content": ""}])["count"]
    messages = [{"role": "user", "content": "a" * (512 - 5 - frame)}]
    fields = {"messages": messages, "max_tokens": limit, "ignore_eos": True}
    reply = whole(server, MESSAGES, **fields)
    assert (reply["stop_reason"], reply["usage"]["output_tokens"]) == (want, min(limit, 5))
    assert streamed(server, MESSAGES, **fields)[-2]["delta"]["stop_reason"] == want
