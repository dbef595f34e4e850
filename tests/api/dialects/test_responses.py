"""The Responses dialect's replies against the Open Responses schema, and its store."""

import json
import os
import tracemalloc
from pathlib import Path

import jsonschema
import pytest

from stoker.api.dialects.responses.items import ReferenceResolver
from stoker.api.dialects.responses.store import ResponseStore, StoredResponse
from stoker.api.web.upload import MAX_BODY_BYTES
from stoker.contract.errors import RequestError
from support.http.bodies import RESPONSES, TALK, TOOLS
from support.http.sdks import openai_client, streamed, whole

SCHEMA_VARIABLE = "STOKER_TEST_OPEN_RESPONSES"  # It names the specification's openapi.json.
# OpenAI's SDKs and vLLM have the first names, and so does Stoker. The schema has the second.
EVENT_NAMES = {
    "response.reasoning_text.delta": "response.reasoning.delta",
    "response.reasoning_text.done": "response.reasoning.done",
}
ALLOWED = {"type": "allowed_tools", "tools": [{"type": "function", "name": "now"}]}
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "input_text", "text": "When?"}]},
    {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}], "summary": []},
    {"type": "function_call", "call_id": "a", "name": "now", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "a", "output": "Noon"},
    {"role": "assistant", "content": "At noon.", "id": "msg_mine"},
    *TALK,
]


@pytest.fixture(scope="module")
def validate():
    """A function that checks a value against a schema, given its name or its event's type."""
    if not os.environ.get(SCHEMA_VARIABLE):
        pytest.skip(f"{SCHEMA_VARIABLE} does not name the openapi.json of Open Responses")
    components = json.loads(Path(os.environ[SCHEMA_VARIABLE]).read_text())["components"]
    events = {
        schema["properties"]["type"]["enum"][0]: name
        for name, schema in components["schemas"].items()
        if name.endswith("StreamingEvent")
    }

    def check(value, name):
        schema = {"$ref": f"#/components/schemas/{events.get(name, name)}"}
        jsonschema.Draft202012Validator(schema | {"components": components}).validate(value)

    return check


@pytest.mark.parametrize(
    "script, fields",
    [
        ("plain", {"top_logprobs": 2, "text": {"format": None, "verbosity": "low"}}),
        ("thought", {"reasoning": {"summary": "auto"}, "instructions": "Hm."}),
        ("calls", {"tools": [{"type": "function", "name": name} for name in ("weather", "now")]}),
        ("calls", {"tools": TOOLS[RESPONSES], "tool_choice": ALLOWED, "max_output_tokens": 20}),
        ("plain", {"text": {"format": {"type": "json_object"}}, "max_output_tokens": 3}),
    ],
)
def test_replies_and_events_pass_the_schema(scripted, validate, script, fields):
    fields = fields | {"input": HISTORY} | scripted.says[script]
    validate(whole(scripted, RESPONSES, **fields), "ResponseResource")
    for event in streamed(scripted, RESPONSES, background=True, **fields):
        kind = EVENT_NAMES.get(event["type"], event["type"])
        validate(event | {"type": kind}, kind)


def test_listed_items_pass_the_schema(scripted, validate):
    made = whole(scripted, RESPONSES, input=HISTORY, max_output_tokens=1)
    items = scripted.http.get(f"{RESPONSES}/{made['id']}/input_items").json()["data"]
    assert len(items) == len(HISTORY)
    for item in items:
        validate(item, "ItemField")


def test_a_reply_repeats_the_request_with_its_defaults(scripted):
    fields = {"input": "a", "max_output_tokens": 1, "tools": [{"type": "function", "name": "f"}]}
    defaults = {
        **dict.fromkeys(("max_tool_calls", "safety_identifier", "prompt_cache_key")),
        **{"presence_penalty": 0, "frequency_penalty": 0, "service_tier": "default"},
        "tools": [fields["tools"][0] | dict.fromkeys(("description", "parameters", "strict"))],
    }
    assert defaults.items() <= whole(scripted, RESPONSES, **fields).items()
    stated = {"presence_penalty": 0.5, "frequency_penalty": -0.5, "max_tool_calls": 2}
    stated |= {"safety_identifier": "someone", "prompt_cache_key": "key"}
    assert stated.items() <= streamed(scripted, RESPONSES, **fields | stated)[0]["response"].items()
    wanted = {"type": "json_schema", "name": "n", "schema": {"const": 1}}
    reply = whole(scripted, RESPONSES, **fields, text={"format": wanted})
    assert reply["text"] == {"format": wanted | {"description": None, "strict": False}}


def test_input_is_optional_beside_a_previous_response_and_can_be_counted(scripted):
    client, fields = openai_client(scripted).responses, {"max_output_tokens": 1}
    first = whole(scripted, RESPONSES, input=TALK, **scripted.says["plain"])
    again = whole(scripted, RESPONSES, input=TALK + first["output"], **fields)
    second = whole(scripted, RESPONSES, previous_response_id=first["id"], **fields)
    counted = client.input_tokens.count(previous_response_id=first["id"]).input_tokens
    assert counted == second["usage"]["input_tokens"] == again["usage"]["input_tokens"]
    with_tools = {"input": HISTORY, "tools": TOOLS[RESPONSES], "instructions": "Hm."}
    used = whole(scripted, RESPONSES, **with_tools, **fields)["usage"]["input_tokens"]
    assert client.input_tokens.count(**with_tools).input_tokens == used
    for path in (RESPONSES, f"{RESPONSES}/input_tokens"):
        error = scripted.http.post(path, json={}).json()["error"]
        assert (error["code"], error["param"]) == (400, "input")


def test_input_items_are_listed_in_pages_and_outlive_earlier_responses(scripted):
    first = whole(scripted, RESPONSES, input=HISTORY, **scripted.says["plain"])
    fields = {"input": "More.", "previous_response_id": first["id"], "max_output_tokens": 1}
    second = whole(scripted, RESPONSES, **fields)
    scripted.http.delete(f"{RESPONSES}/{first['id']}")
    listing = openai_client(scripted).responses.input_items
    items = list(listing.list(second["id"], order="asc", limit=2))
    assert [item.type for item in items] == [
        *(item.get("type", "message") for item in HISTORY),
        "message",
        "message",
    ]
    assert (items[5].id, items[7].id) == ("msg_mine", first["output"][0]["id"])
    assert items[-1].content[0].text == "More."
    newest = listing.list(second["id"], limit=3)
    assert newest.data == items[:-4:-1] and newest.has_more

    referring = [{"type": "item_reference", "id": items[-1].id}]
    counts = [
        scripted.post(f"{RESPONSES}/input_tokens", input=each) for each in (referring, "More.")
    ]
    assert counts[0] == counts[1]
    path = f"{RESPONSES}/{second['id']}/input_items"
    for query, status in {"limit=0": 400, "order=up": 400, "after=none": 404}.items():
        assert scripted.http.get(f"{path}?{query}").status_code == status
    assert scripted.http.get(f"{RESPONSES}/{first['id']}/input_items").status_code == 404


def test_references_may_not_multiply_an_item_past_the_size_of_a_body():
    item = {"content": "x" * (MAX_BODY_BYTES // 10)}
    references = ReferenceResolver(
        lambda name: [], lambda name: [item] if name == "resp_a_b" else []
    )
    for unknown in ("msg_a_b_1", "msg_a_b_in0", "msg_c_0", "other"):
        with pytest.raises(RequestError, match="There is no item"):
            references.resolve({"id": unknown})
    assert all(references.resolve({"id": "msg_a_b_0"}) == item for _ in range(9))
    with pytest.raises(RequestError, match="over the limit"):
        references.resolve({"id": "msg_a_b_0"})


def item_of(text, size):
    return json.dumps({"content": str(text).ljust(size)}).encode()


def test_the_store_keeps_within_its_bound():
    store = ResponseStore(max_bytes=35_000)
    for name in "abcd":
        store.put(StoredResponse({"id": name}), [item_of(name, 10_000)])
        store.get("a")
    store.put(StoredResponse({"id": "huge"}), [item_of("huge", 40_000)])
    assert [store.get(name).response["id"] for name in "acd"] == list("acd")
    for name in ("b", "huge"):
        with pytest.raises(RequestError, match="not found"):
            store.get(name)


@pytest.mark.parametrize("sent_again", [False, True])
def test_a_stored_conversation_takes_room_in_proportion_to_its_length(sent_again):
    turns, size, store, items = 400, 4096, ResponseStore(), []
    tracemalloc.start()
    for turn in range(turns):
        earlier = [bytes(bytearray(item)) for item in items] if sent_again else items
        store.put(StoredResponse({"id": str(turn)}), [*earlier, item_of(turn, size)])
        items = store.items(str(turn))
    del earlier
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert turns * size < held < store.used_bytes < 1.2 * turns * size
    assert store.items("1") == [item_of(0, size), item_of(1, size)]
    for turn in range(turns - 1):
        store.discard(str(turn))
    assert store.items(str(turns - 1)) == [item_of(turn, size) for turn in range(turns)]
    store.discard(str(turns - 1))
    assert store.used_bytes == 0
