"""What each recast makes of a conversation, and how efforts and deferred tools reach a template."""

import json

import pytest

from stoker.contract.errors import RequestError
from support.checkpoints.editing import edit_json
from support.checkpoints.tiny import write_tokenizer
from support.files import outside_file
from support.http.bodies import CHAT, MESSAGES, RESPONSES
from support.text import small_templates as small
from support.text.conversations import prompt_text
from support.text.templates import template_of

GLM = "reference/configs/glm-5.3-flash.chat_template.jinja"
QUESTION = {"role": "user", "content": "Q"}
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.fixture
def prompt(tmp_path):
    write_tokenizer(tmp_path)

    def render(source, dialect=CHAT, **fields):
        return prompt_text(template_of(tmp_path, source), dialect, fields)

    return render


def said(role, content):
    return {"role": role, "content": content}


def calling(*names, text=None):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in names]
    return said("assistant", text) | {"tool_calls": calls}


def result(name):
    return said("tool", name.upper()) | {"tool_call_id": name}


def turns(text):
    """The turns of a small template's prompt, with each call cut down to `<its name>`."""
    text = text.replace('<tool_call>{"name": "', "<").replace('", "arguments": {}}', ">")
    return text.removeprefix(f"[tool]{json.dumps(TOOL)}").split("[end]")[:-1]


def test_a_template_for_tools_is_probed_with_tools(tmp_path):
    write_tokenizer(tmp_path)
    source = "{% for tool in tools %}{% endfor %}" + small.LENIENT
    named = [{"name": "default", "template": "{{ 1 }}"}, {"name": "tool_use", "template": source}]
    edit_json(tmp_path / "tokenizer_config.json", chat_template=named)
    text = template_of(tmp_path).render([QUESTION, calling("a"), result("a")], tools=[TOOL]).text
    assert turns(text) == ["[user]Q", "[assistant]<a>", "[tool]A"]


def test_parallel_calls_are_split_and_each_gets_its_own_result(prompt):
    talk = [QUESTION, calling("a", "b", text="Both."), result("b"), result("a")]
    assert turns(prompt(small.ONE_CALL, messages=talk)) == [
        "[user]Q",
        "[assistant]Both.<a>",
        "[tool]A",
        "[assistant]<b>",
        "[tool]B",
    ]


def test_a_call_that_opens_the_conversation_is_not_taken_for_a_question(prompt):
    text = prompt(small.ONE_CALL, messages=[calling("a"), result("a")], tools=[TOOL])
    assert turns(text) == ["[user]", "[assistant]<a>", "[tool]A"]


@pytest.mark.parametrize(
    "talk, want",
    [
        ([QUESTION, said("user", "R")], ["[user]Q\n\nR"]),
        (
            [QUESTION, said("assistant", "A"), said("assistant", "B"), QUESTION],
            ["[user]Q", "[assistant]A\n\nB", "[user]Q"],
        ),
        ([QUESTION, said("assistant", ""), said("user", "R")], ["[user]Q\n\nR"]),
        (
            [said("system", "S"), said("assistant", "Hi"), QUESTION],
            ["[system]S", "[user]", "[assistant]Hi", "[user]Q"],
        ),
        (
            [QUESTION, calling("a"), result("a"), said("user", "R")],
            ["[user]Q", "[assistant]<a>", "[tool]A\n\nR"],
        ),
        (
            [QUESTION, said("assistant", "So"), calling("a"), result("a")],
            ["[user]Q", "[assistant]So", "[assistant]<a>", "[tool]A"],
        ),
    ],
)
def test_turns_are_put_in_the_order_that_a_strict_template_wants(prompt, talk, want):
    assert turns(prompt(small.IN_TURN, messages=talk)) == want


def test_a_conversation_without_a_question_gets_an_empty_one(prompt):
    text = prompt(small.NEEDS_QUESTION, messages=[said("system", "S")])
    assert turns(text) == ["[system]S", "[user]"]


def test_a_refusal_that_no_recast_mends_keeps_the_templates_words(prompt):
    with pytest.raises(RequestError, match="refused these messages: 'Closed'"):
        prompt("{{ raise_exception('Closed') }}", messages=[QUESTION])


def test_a_schema_that_the_template_cannot_print_moves_into_the_description(prompt):
    nullable = {"type": ["integer", "null"]}
    function = {"name": "g", "parameters": {"properties": {"n": nullable}, "minProperties": 1}}
    text = prompt(
        small.SIGNATURES, messages=[QUESTION], tools=[TOOL, TOOL | {"function": function}]
    )
    assert text.startswith('f: ;g: Schema: {"minProperties": 1} n is integer;[user]Q')


def test_templates_that_count_on_llama_cpps_helpers(prompt):
    fields = {"messages": [QUESTION], "tools": [TOOL]}
    assert prompt("{{ tools | map(attribute='function') | tojson }}", **fields) == '[{"name": "f"}]'
    source = "{% set today = 'On ' + datetime %}{{ '' + functions }}"
    assert json.loads(prompt(source, **fields)) == [TOOL]
    assert prompt("{{ datetime }}{{ functions }}.", **fields) == "."


def effort_fields(effort):
    return {
        CHAT: {"messages": [QUESTION], "reasoning_effort": effort},
        RESPONSES: {"input": "Q", "reasoning": {"effort": effort}},
        MESSAGES: {"messages": [QUESTION], "output_config": {"effort": effort}},
    }


LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
THREE_LEVELS = """{% set level = reasoning_effort | default('xhigh') %}
{%- if level not in ('low', 'medium', 'xhigh') %}{{ raise_exception('No') }}{% endif %}
{{- level }}"""
FALLING_BACK = "{{ reasoning_effort if reasoning_effort in ('low', 'high') else 'max' }}"


@pytest.mark.parametrize(
    "source, want",
    [
        (THREE_LEVELS, "low low low medium xhigh xhigh xhigh"),
        (FALLING_BACK, "low low low high high max max"),
        ("{{ reasoning_effort }}", " ".join(LEVELS)),
    ],
)
@pytest.mark.parametrize("dialect", [CHAT, RESPONSES, MESSAGES])
def test_an_effort_is_rounded_to_a_level_that_the_template_knows(prompt, source, want, dialect):
    got = [prompt(source, dialect, **effort_fields(level)[dialect]) for level in LEVELS]
    assert got == want.split()


def test_glms_efforts(prompt):
    source = outside_file(GLM).read_text()
    prompts = [prompt(source, **effort_fields(level)[CHAT]) for level in LEVELS]
    got = [text.partition("Reasoning Effort: ")[2].partition("<")[0] for text in prompts]
    assert got == ["Low", "Low", "Low", "High", "High", "Max", "Max"]


def test_a_templates_own_variable_is_not_rounded(prompt):
    fields = {"messages": [QUESTION], "chat_template_kwargs": {"reasoning_effort": "medium"}}
    assert prompt(FALLING_BACK, reasoning_effort="low", **fields) == "max"


@pytest.mark.parametrize(
    "kind, want",
    [("disabled", "False low"), ("between_tools", "False low"), ("adaptive", "True max")],
)
def test_thinking_only_between_tools_counts_as_disabled(prompt, kind, want):
    source = "{{ enable_thinking }} " + FALLING_BACK
    assert prompt(source, MESSAGES, messages=[QUESTION], thinking={"type": kind}) == want


def search_fields(dialect):
    """A request that offers a deferred tool, and the turns of a search that finds it."""
    hidden = {"name": "hidden", "description": "Rarely needed."}
    deferred = {"defer_loading": True}
    if dialect == CHAT:
        tools = [{"function": {"name": "tool_search"}}, {"function": hidden} | deferred]
        found = result("tool_search") | {"content": [{"type": "tool_reference", "name": "hidden"}]}
        return {"messages": [QUESTION], "tools": tools}, [calling("tool_search"), found]
    if dialect == MESSAGES:
        call = {"type": "tool_use", "id": "a", "name": "tool_search", "input": {}}
        reference = {"type": "tool_reference", "tool_name": "hidden"}
        found = {"type": "tool_result", "tool_use_id": "a", "content": [reference]}
        fields = {"messages": [QUESTION], "tools": [{"name": "tool_search"}, hidden | deferred]}
        return fields, [said("assistant", [call]), said("user", [found])]
    hidden |= {"type": "function"} | deferred
    call = {"type": "tool_search_call", "call_id": "a", "execution": "client", "arguments": {}}
    found = {"type": "tool_search_output", "call_id": "a", "tools": [hidden]}
    tools = [{"type": "tool_search", "execution": "client"}, hidden]
    return {"input": [QUESTION], "tools": tools}, [call, found]


def before_and_after_a_search(prompt, source, dialect):
    fields, search = search_fields(dialect)
    name = "input" if dialect == RESPONSES else "messages"
    after = fields | {name: fields[name] + search}
    return prompt(source, dialect, **fields), prompt(source, dialect, **after)


@pytest.mark.parametrize("real", [False, True])
@pytest.mark.parametrize("dialect", [CHAT, RESPONSES, MESSAGES])
def test_a_deferred_tool_is_shown_only_where_a_search_finds_it(prompt, dialect, real):
    source = outside_file(GLM).read_text() if real else small.DEFERRING
    before, after = before_and_after_a_search(prompt, source, dialect)
    assert "tool_search" in before and "hidden" not in before
    assert after.startswith(before) and after.count("Rarely needed.") == 1


@pytest.mark.parametrize("dialect", [CHAT, RESPONSES, MESSAGES])
def test_a_template_that_cannot_defer_lists_the_tool_and_shows_its_name(prompt, dialect):
    before, after = before_and_after_a_search(prompt, small.LENIENT, dialect)
    assert "Rarely needed." in before and "defer_loading" not in after
    assert after.startswith(before) and after.endswith("[tool]hidden[end][assistant]")


@pytest.mark.parametrize(
    "dialect, search",
    [(MESSAGES, {"type": "tool_search_tool_regex_20251119"}), (RESPONSES, {"type": "tool_search"})],
)
def test_no_tool_waits_for_a_hosted_search(prompt, dialect, search):
    fields, _ = search_fields(dialect)
    fields["tools"][0] = search
    assert prompt(small.DEFERRING, dialect, **fields).startswith("[tool]hidden[user]")


def test_text_beside_a_reference_is_kept(prompt):
    fields, (call, found) = search_fields(CHAT)
    found["content"].append({"type": "text", "text": "One match."})
    text = prompt(small.DEFERRING, **fields | {"messages": [QUESTION, call, found]})
    assert turns(text)[-2:] == ["[tool][found]hidden: Rarely needed.", "[tool]One match."]


def test_messages_may_add_and_remove_tools_on_the_way(prompt):
    added = {"type": "tool_definition", "definition": {"name": "new", "input_schema": {}}}
    changes = [
        {"type": "tool_addition", "tool": added},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
    ]
    fields = {"messages": [QUESTION, said("system", changes)], "tools": [{"name": "old"}]}
    assert prompt(small.DEFERRING, MESSAGES, **fields) == "[tool]new[user]Q[end][assistant]"
    with pytest.raises(RequestError, match="must define a tool or name a declared one"):
        prompt(small.DEFERRING, MESSAGES, **fields | {"tools": []})


def test_items_between_a_call_and_its_output_stay_in_the_calls_turn(prompt):
    items = [
        QUESTION,
        {"type": "function_call", "call_id": "a", "name": "a", "arguments": "{}"},
        said("assistant", "One"),
        said("assistant", "Two"),
        {"type": "function_call_output", "call_id": "a", "output": "A"},
    ]
    text = prompt(small.LENIENT, RESPONSES, input=items)
    assert turns(text) == ["[user]Q", "[assistant]One\nTwo<a>", "[tool]A"]
