"""Chat templates: published ones against transformers, poorer ones, and their flags and files."""

import copy
import json

import pytest
import transformers

from stoker.contract.errors import RequestError, StartupError
from stoker.text.replies.parser import ReplyShape
from support.checkpoints.editing import edit_json
from support.checkpoints.tiny import write_tokenizer
from support.files import outside_file
from support.text.parsing import ARGUMENTS, CALLS, SCHEMA, TOOLS, parsed
from support.text.templates import PUBLISHED_TEMPLATES, template_of

OFFERED = [
    {"type": "function", "function": {"name": "edit", "description": "<é>", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now", "parameters": {}}},
]
ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Edit it."}]
CALLING = {
    "role": "assistant",
    "content": "On it.",
    "reasoning_content": "Hm, 1 < 2.",
    "tool_calls": [
        {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}
        for name, arguments in CALLS
    ],
}
RESULTS = [
    {"role": "tool", "tool_call_id": name, "content": f"{name} ✓"} for name in ("now", "edit")
]
ANSWERED = [
    {"role": "assistant", "content": "Done.", "reasoning_content": "Both worked."},
    {"role": "user", "content": "Thanks."},
]
TALK = [
    {"role": "system", "content": "Be <brief> & kind."},
    {"role": "user", "content": "Héllo"},
    {"role": "assistant", "content": "Hi, "},
]


def real(folder, name):
    source = outside_file(f"reference/configs/{name}.chat_template.jinja").read_text()
    return template_of(folder, source)


def as_clients_send(messages):
    messages = copy.deepcopy(messages)
    for message in messages:
        message["reasoning"] = message.pop("reasoning_content", None)
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return messages


@pytest.mark.parametrize("name", PUBLISHED_TEMPLATES)
def test_a_tool_loop_renders_as_in_transformers(folder, name):
    template, oracle = (
        real(folder, name),
        transformers.PreTrainedTokenizerFast.from_pretrained(folder),
    )
    parts = [{"role": "user", "content": [{"type": "text", "text": t} for t in ("One", "two")]}]
    talks = [ASKED, [*ASKED, CALLING, *RESULTS], [*ASKED, CALLING, *RESULTS, *ANSWERED]]
    for talk in talks + ([parts] if name.startswith(("glm", "qwen3.5")) else []):
        for variables in ({}, {"enable_thinking": False}, {"enable_thinking": True}):
            got = template.render(as_clients_send(talk), tools=OFFERED, variables=variables)
            assert got.text == oracle.apply_chat_template(
                talk, tools=OFFERED, tokenize=False, add_generation_prompt=True, **variables
            )


@pytest.mark.parametrize("name", PUBLISHED_TEMPLATES)
def test_a_templates_own_rendering_of_a_call_parses_back(folder, name):
    (tools, reasoning, end), template = PUBLISHED_TEMPLATES[name], real(folder, name)
    formats, options = template.formats, {"tools": OFFERED, "variables": {"enable_thinking": True}}
    assert f"tool calls {tools} " in formats.summary
    assert f"reasoning {reasoning or 'none'} " in formats.summary
    prompt = template.render(ASKED, **options).text
    turn = template.render([*ASKED, CALLING], add_generation_prompt=False, **options).text
    assert turn.startswith(prompt) and turn.endswith(end)
    phase = formats.reasoning.phase_after(prompt) if reasoning else "answer"
    shape = ReplyShape(formats.reasoning, phase, formats.tools, TOOLS)
    reply = turn.removeprefix(prompt).removesuffix(end)
    assert parsed(shape, reply) == ("Hm, 1 < 2." if reasoning else "", "On it.", CALLS)


@pytest.mark.parametrize("name", PUBLISHED_TEMPLATES)
@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_late_system_turn_is_shown_and_keeps_the_earlier_prefix(folder, name, role):
    template, talk = real(folder, name), [*ASKED, CALLING, *RESULTS]
    before = template.render(talk, tools=OFFERED).text
    after = template.render([*talk, {"role": role, "content": "Hurry."}], tools=OFFERED).text
    assert "Hurry." in after and after.startswith(before[: before.rindex("✓")])


@pytest.mark.parametrize("name", PUBLISHED_TEMPLATES)
@pytest.mark.parametrize(
    "arguments", ['{"text": "no', "", "[1]", None, '{"a": "\\ud83d"}', "[" * 5000]
)
def test_no_earlier_turn_poisons_a_conversation(folder, name, arguments):
    call = {"id": "a", "type": "function", "function": {"name": "edit", "arguments": arguments}}
    talk = [
        *ASKED,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "Failed."}]},
        {"role": "assistant", "content": [], "tool_calls": []},
        {"role": "user", "content": "Again."},
    ]
    text = real(folder, name).render(talk, tools=OFFERED).text
    assert b"Failed." in text.encode() and "'type'" not in text


ALTERNATING = """{% for m in messages %}
{%- if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('No') }}{% endif -%}
[{{ m.role + ': ' + m.content }}]{% endfor %}"""


def test_a_template_that_knows_no_tools_still_shows_calls_and_results(folder):
    template = template_of(folder, ALTERNATING, tool_call_parser="granite")
    text = template.render([ASKED[1], CALLING, *RESULTS, ASKED[1]]).text
    arguments = json.dumps(ARGUMENTS, ensure_ascii=False)
    assert f'On it.\n<|tool_call|>[{{"name": "edit", "arguments": {arguments}}}, ' in text
    assert text.endswith("[user: now ✓\n\nedit ✓\n\nEdit it.]")


def test_mistrals_template_gets_ids_that_it_accepts(folder):
    source = """{% for m in messages %}{{ '' + m.content if m.role == 'user' }}
        {%- for c in m.tool_calls or [] -%}
        [TOOL_CALLS] {{ c.function.name }} {{ c.id }} {% endfor %}
        {%- if m.role == 'tool' %}{{ m.content }} {{ m.tool_call_id }} {% endif %}{% endfor %}"""
    words = (
        template_of(folder, source)
        .render([{"role": "user", "content": ""}, CALLING, *RESULTS])
        .text.split()
    )
    assert (words[2], words[5]) == (words[11], words[8]) and len(words[2]) == 9


def test_the_template_flags(folder):
    source = "{{ messages[0].content }}\r\n{{ mood }}"
    (folder / "own.jinja").write_bytes(b"\xef\xbb\xbf" + source.encode())
    talk, mood = [{"role": "user", "content": "a"}], {"default_chat_template_kwargs": {"mood": 1}}
    for stated in (source, folder / "own.jinja"):
        template = template_of(folder, chat_template=stated, **mood)
        assert template.render(talk).text == "a\n1"
        assert template.render(talk, variables={"mood": 2}).text == "a\n2"
    listed = template_of(folder, chat_template=source, chat_template_content_format="openai")
    assert listed.render(talk).text == "[{'type': 'text', 'text': 'a'}]\n"
    for stated, cause in (("absent.jinja", "cannot read"), ("{% if %}", "--chat-template, line 1")):
        with pytest.raises(StartupError, match=cause):
            template_of(folder, chat_template=stated)


@pytest.mark.parametrize("ending", ["", "\r\n", "\r\n\r\n\r\n", " \n\t"])
def test_a_template_file_as_people_save_it(folder, tmp_path, ending):
    path = tmp_path / "chat.jinja"
    path.write_bytes(
        f"\ufeff{{% for m in messages %}}\r\n{{{{ m.content }}}}{{% endfor %}}{ending}".encode()
    )
    assert (
        template_of(folder, chat_template=path).render([{"role": "user", "content": "a"}]).text
        == "a"
    )


@pytest.fixture
def folder(tmp_path):
    write_tokenizer(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", ["qwen3", "qwen3-instruct-2507", "qwen3.5-think", "glm-5.3-flash"])
@pytest.mark.parametrize("continuing", [False, True])
def test_real_templates_render_as_in_transformers(folder, name, continuing):
    source = outside_file(f"reference/configs/{name}.chat_template.jinja").read_text()
    tool = {"type": "function", "function": {"name": "f", "description": "<é>", "parameters": {}}}
    options = {"add_generation_prompt": not continuing, "continue_final_message": continuing}
    got = template_of(folder, source).render(
        TALK, tools=[tool], variables={"enable_thinking": False}, **options
    )
    oracle = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    assert got.text == oracle.apply_chat_template(
        TALK, tools=[tool], tokenize=False, enable_thinking=False, **options
    )


def test_a_developer_turn_is_a_system_turn_unless_the_template_knows_it(folder):
    talk, source = [{"role": "developer", "content": "x"}], "{{ messages[0].role }}"
    assert template_of(folder, source).render(talk).text == "system"
    assert (
        template_of(folder, source + "{% set own = 'developer' %}").render(talk).text == "developer"
    )


def test_template_helpers(folder):
    source = (
        "{{ bos_token }}{% generation %}{{ strftime_now('%%') }}{% endgeneration %}{{ x|tojson }}"
    )
    assert template_of(folder, source).render(TALK, variables={"x": "<é>"}).text == '<s>%"<é>"'


@pytest.mark.parametrize(
    "source, cause",
    [
        ("{{ raise_exception('Roles must alternate') }}", "alternate"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_that_fails_is_a_request_error(folder, source, cause):
    with pytest.raises(RequestError, match=cause):
        template_of(folder, source).render(TALK)


def test_named_templates_and_none(folder):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    template = template_of(folder)
    assert (template.render(TALK).text, template.render(TALK, tools=[{}]).text) == (
        "plain",
        "tools",
    )
    (folder / "tokenizer_config.json").write_text(json.dumps({}))
    with pytest.raises(RequestError, match="no chat template"):
        template_of(folder).render(TALK)
