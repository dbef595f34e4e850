"""Reasoning and tool calls out of text: every format, cut everywhere."""

import json

import hypothesis.strategies as st
import pytest
from hypothesis import given, settings

from stoker.contract.errors import StartupError
from stoker.contract.settings import Settings
from stoker.text.format_selection import Formats
from stoker.text.formats import TOOL_FORMATS
from stoker.text.replies.parser import ReplyParser, ReplyShape
from support.marks import full
from support.text.parsing import (
    CALLS,
    FORMATS,
    INLINE_REASONING,
    SAMPLED_FORMATS,
    TOOLS,
    parse,
    parsed,
    reasoning_beside,
    write_reply,
)

TAGGED = ["glm47", "glm45", "qwen3_coder", "mimo", "minimax_m2"]
BARE = ("llama3_json", "pythonic")  # these write no opener, so no text can come before a call


def shape_of(name, phase="answer", reasoning="qwen3", **more):
    return ReplyShape(reasoning_beside(name, reasoning), phase, FORMATS[name], TOOLS, **more)


def shape_for_calls(name):
    """Returns a shape whose reply may begin with a call."""
    return shape_of(name, "undecided" if FORMATS[name].channels else "answer")


def reply_in(name, shape):
    lead = "" if name in BARE or shape.constraint else "Let me <look>."
    text = "" if shape.channels and not lead else lead + "\n"
    return write_reply(shape, "Hm, 1 < 2.", text, FORMATS[name].write(CALLS)), lead


@pytest.mark.parametrize("name", SAMPLED_FORMATS)
def test_every_cut_gives_the_same_reasoning_text_and_calls(name):
    shape = shape_of(name, "undecided")
    reply, lead = reply_in(name, shape)
    assert parsed(shape, reply) == ("Hm, 1 < 2.", lead, CALLS)
    whole = parse(shape, reply)
    assert parse(shape, *reply) == whole
    for at in range(len(reply)):
        assert parse(shape, reply[:at], reply[at:]) == whole


@pytest.mark.parametrize("name", SAMPLED_FORMATS)
@pytest.mark.parametrize("constraint", [None, "calls"])
def test_a_reply_that_a_limit_ends_anywhere_leaks_no_markup(name, constraint):
    shape = shape_of(name, "undecided", constraint=constraint)
    reply, lead = reply_in(name, shape)
    _, _, all_calls, _ = parse(shape, reply)
    for at in range(len(reply)):
        reasoning, text, calls, unfinished = parse(shape, reply[:at], cut=True)
        assert (reasoning, text, calls, unfinished) == parse(shape, *reply[:at], cut=True)
        assert "Hm, 1 < 2.".startswith(reasoning.removesuffix("<").rstrip())
        if not (name in BARE and not constraint and not calls):  # it may be JSON or a list
            assert lead.startswith(text.strip("<[f\n")), reply[:at]  # these begin openers
        for (called, arguments), (want, whole) in zip(calls, all_calls, strict=False):
            assert called == want
            assert whole.startswith(arguments) or unfinished


FRAGMENTS_TEXT = """<think> </think> <tool_call> </tool_call> <|tool_call|> <|python_tag|>
    [TOOL_CALLS] [ARGS] [CALL_ID] <arg_key> </arg_key> <arg_value> </arg_value>
    <function= </function> <parameter= </parameter>
    {"name": "name" "edit" "now" "arguments": "parameters": {"name":"edit", "\\ud83d"
    <tool_call>edit<arg_key>text</arg_key><arg_value> <function=edit><parameter=count> NaN 1e999
    <|start|> assistant <|channel|> analysis final commentary to= functions. <|message|> <|end|>
    <|eom|> self user <atem:function_calls> <atem:invoke </atem:parameter> <invoke name= </invoke>
    <|channel> thought <channel|> <|tool_call> call: <tool_call|> <|"|> <|tool_call_start|> ( ) = '
    <|tool_call_begin|> <|tool_call_argument_begin|> <｜tool▁call▁begin｜> <｜tool▁sep｜> ``` \'\'\'
    <function_calls> </function_calls> \\x4
    edit now text count maybe null < > { } [ ] , ; : " \\ 7 é"""
FRAGMENTS = FRAGMENTS_TEXT.split()


any_text = given(
    name=st.sampled_from(list(FORMATS)),
    phase=st.sampled_from(["thinking", "undecided", "answer"]),
    reasoning=st.sampled_from(INLINE_REASONING),
    constraint=st.sampled_from([None, None, "calls", "format", "strict"]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    kept=st.integers(0, 400),
    noise=st.lists(st.sampled_from([*FRAGMENTS, " ", "\n"]) | st.text(max_size=2), max_size=25),
)


def check_any_text(name, phase, reasoning, constraint, flags, kept, noise):
    cut, parallel, strict = flags
    tools = {key: tool._replace(strict=strict) for key, tool in TOOLS.items()}
    shape = shape_of(name, phase, reasoning, constraint=constraint, parallel=parallel)._replace(
        tools=tools
    )
    chunks = [FORMATS[name].write(CALLS)[: kept % 300 * (kept < 300)], *noise]
    whole = parse(shape, "".join(chunks), cut=cut)
    assert parse(shape, *chunks, cut=cut) == whole == parse(shape, *"".join(chunks), cut=cut)
    assert parallel or len(whole[2]) <= 1
    json.dumps(whole, ensure_ascii=False).encode()
    for _, arguments in whole[2][: -1 if cut else None]:
        assert isinstance(json.loads(arguments), dict)


@pytest.mark.parametrize("count", [300, full(1500)])
def test_any_text_parses_alike_however_it_is_cut(count):
    settings(max_examples=count)(any_text(check_any_text))()


_TEXTS = st.text(max_size=4) | st.lists(st.sampled_from([*FRAGMENTS, "'", "\n"])).map("".join)
_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | _TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_TEXTS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=200)
@given(arguments=st.dictionaries(_TEXTS, _JSON, max_size=3), indent=st.sampled_from([None, 1]))
def test_valid_json_is_passed_on_as_it_was_written(arguments, indent):
    written = json.dumps(arguments, indent=indent)
    reply = FORMATS["hermes"].write([("edit", {})]).replace("{}", written)
    assert parse(shape_of("hermes"), reply) == ("", "", [["edit", written]], False)


@settings(max_examples=200)
@given(name=st.sampled_from(list(FORMATS)), text=st.text() | st.text(' \n"\\<>/null0'))
def test_strings_are_kept_exactly(name, text):
    calls = [("edit", {"text": text, "count": 1})]
    assert parsed(shape_for_calls(name), FORMATS[name].write(calls)) == ("", "", calls)


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize(
    "key, written, value",
    [
        ("text", "00420", "00420"),
        ("text", "false", "false"),
        ("text", '"quoted"', '"quoted"'),
        ("text", "null", "null"),
        ("text", "", ""),
        ("count", " 12 ", 12),
        ("count", "soon", "soon"),
        ("count", "1.5", "1.5"),
        ("ratio", "3", 3),
        ("ratio", "NaN", "NaN"),
        ("on", "True", True),
        ("items", "[1,", "[1,"),
        ("maybe", "12", "12"),
        ("maybe", "None", None),
        ("mode", "true", "true"),
        ("unlisted", '{"a": 1}', {"a": 1}),
        ("unlisted", "word", "word"),
    ],
)
def test_the_schema_decides_a_values_type(name, key, written, value):
    ((_, got),) = parsed(shape_of(name), FORMATS[name].write([("edit", {key: written})]))[2]
    assert got == {key: value} and type(got[key]) is type(value)


@pytest.mark.parametrize("name", FORMATS)
def test_a_long_argument_streams_as_it_is_made(name):
    reply = FORMATS[name].write([("edit", {"text": "q" * 5000})])
    parser, made, seen = ReplyParser(shape_for_calls(name)), 0, 0
    for char in reply:
        parser.feed(char)
        seen += sum(text.count("q") for kind, text in parser.take() if kind == "arguments")
        made += char == "q"
        assert made - seen == 0
    assert seen == 5000


NOW = [("now", {})]


@pytest.mark.parametrize(
    "name, reply, text, calls",
    [
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "x"}', "", [("x", {"a": 1})]),
        ("hermes", '<tool_call>{"name": "now"}</tool_call> Done.', "Done.", NOW),
        ("hermes", '<tool_call>{"name": "now", "arguments": null}</tool_call>', "", NOW),
        ("hermes", '<tool_call>[{"name": "now", "arguments": {}}]</tool_call>', "", NOW),
        ("hermes", r'<tool_call>{"name": "x", "arguments": "{\"a\": 1}"}', "", [("x", {"a": 1})]),
        (
            "hermes",
            '<tool_call>{"name":"x","arguments":{"a":"\n"</tool_call>',
            "",
            [("x", {"a": "\n"})],
        ),
        ("hermes", "Write <tool_call> and then JSON. <", "Write <tool_call> and then JSON. <", []),
        ("hermes", "  plain \n", "  plain \n", []),
        ("glm47", "The <tool_call> tag opens it.", "The <tool_call> tag opens it.", []),
        ("glm47", "<tool_call>now\n</tool_call>", "", NOW),
        ("qwen3_coder", "<function=now>\n</function>", "", NOW),
        ("granite", '<tool_call>[{"name": "now", "arguments": {}}]', "", NOW),
        ("granite", ' [{"name": "now", "arguments": {}}]', "", NOW),
        ("granite", '[{"name": "Ada"}]', '[{"name": "Ada"}]', []),
        ("granite", "[1] A note.", "[1] A note.", []),
        (
            "llama3_json",
            '<|python_tag|>{"type": "function", "name": "now", "parameters": {}}',
            "",
            NOW,
        ),
        ("llama3_json", '{"city": "Oslo", "name": "now"}', '{"city": "Oslo", "name": "now"}', []),
        ("mistral", '[TOOL_CALLS] [{"name": "now", "arguments": {}, "id": "abcdefghi"}]', "", NOW),
        ("mistral", "[TOOL_CALLS]now[CALL_ID]abcdefghi[ARGS]{}[TOOL_CALLS]now{}", "", NOW * 2),
        ("gemma4", '<|tool_call>:x{a: "b", c: [1, None]}', "", [("x", {"a": "b", "c": [1, None]})]),
        ("gemma4", '<|tool_call>call:x(a=<|"|>b)<|"|>)<tool_call|>', "", [("x", {"a": "b)"})]),
        ("gemma4", '<|tool_call>call:x{<|"|>a:b<|"|>:1,c d:2}', "", [("x", {"a:b": 1, "c d": 2})]),
        ("gemma4", "<|tool_call>call:now<tool_call|>Done.", "Done.", NOW),
        ("gemma4", "call:now{} is how.", "call:now{} is how.", []),
        ("kimi_k2", "<|tool_call_begin|> now:12 <|tool_call_argument_begin|> {} ", "", NOW),
        ("pythonic", "<|python_start|>[x(a='\\xe9', b=(1,),)]", "", [("x", {"a": "é", "b": [1]})]),
        ("lfm2", r"<|tool_call_start|>[x(a='\U0001f642')]", "", [("x", {"a": "🙂"})]),
        ("lfm2", r"<|tool_call_start|>[x(a='\Uffffffff')]", "", [("x", {"a": r"\Uffffffff"})]),
        ("pythonic", "[print(1)] is a list.", "[print(1)] is a list.", []),
        ("lfm2", "<|tool_call_start|>[x(a='f('it')', b=1)]", "", [("x", {"a": "f('it')", "b": 1})]),
        ("lfm2", '<|tool_call_start|>[x(a="""1\n"2\\"""")]', "", [("x", {"a": '1\n"2"'})]),
        ("lfm2", "<|tool_call_start|>[now()]<|tool_call_end|>Soon (now).", "Soon (now).", NOW),
        ("olmo3", "now() tells the time.", "now() tells the time.", []),
        ("phi4_mini_json", "import functools", "import functools", []),
        ("phi4_mini_json", '{"name": "now", "arguments": {}},{"name": "now"}', "", NOW + NOW),
        ("phi4_mini_json", '{"name": "Ada"}', '{"name": "Ada"}', []),
        ("phi", '[{"name": "now", "arguments": {}}]', "", NOW),
        ("minimax_m2", "<invoke name=x><parameter name='a'>1</parameter>", "", [("x", {"a": 1})]),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_models_really_write(name, reply, text, calls):
    assert parsed(shape_of(name), reply) == ("", text, calls)
    assert parse(shape_of(name), *reply) == parse(shape_of(name), reply)


@pytest.mark.parametrize(
    "phase, reasoning, reply, want",
    [
        ("thinking", "glm45", "Hm.\n</think>Yes", ("Hm.\n", "Yes", [])),
        ("thinking", "glm45", "Hm.<tool_call>now</tool_call>", ("Hm.", "", NOW)),
        (
            "thinking",
            "deepseek_r1",
            "<think>\nA <tool_call>now</think>\n\nB",
            ("A <tool_call>now", "B", []),
        ),
        ("thinking", "qwen3", "No end", ("No end", "", [])),
        ("undecided", "glm45", "\n<think>A</think>\nB", ("A", "B", [])),
        ("undecided", "qwen3", "\n<thin> A <think>", ("", "\n<thin> A <think>", [])),
        ("answer", "qwen3", "<think>A</think>", ("", "<think>A</think>", [])),
    ],
)
def test_reasoning_begins_where_the_prompt_left_off(phase, reasoning, reply, want):
    assert parsed(shape_of("glm47", phase, reasoning), reply) == want


@pytest.mark.parametrize("reasoning", INLINE_REASONING)
@pytest.mark.parametrize("phase", ["undecided", "thinking"])
def test_each_reasoning_format_reads_its_block_wherever_a_limit_ends_it(reasoning, phase):
    shape = shape_of("glm47", phase, reasoning)
    reply = write_reply(shape, "Hm, 1 < 2.", "Yes.", "")
    assert parsed(shape, reply) == ("Hm, 1 < 2.", "Yes.", [])
    for at in range(2, len(reply)):
        thought, text, _, _ = whole = parse(shape, reply[:at], cut=True)
        assert parse(shape, *reply[:at], cut=True) == whole
        # The first character of a marker is more likely text.
        assert "Hm, 1 < 2.".startswith(thought.removesuffix(shape.reasoning.end[0]).rstrip())
        assert "Yes.".startswith(text)


def test_gemma_may_reason_after_a_closed_block_and_without_its_marker():
    shape = shape_of("gemma4", "undecided", "gemma4")
    assert shape.reasoning.phase_after("<|channel>thought\n<channel|>") == "undecided"
    assert shape.reasoning.phase_after("<|channel>thought\n") == "thinking"
    assert parsed(shape, "thought\nHm.<channel|>Yes.") == ("Hm.", "Yes.", [])
    assert parsed(shape, "thoughts vary") == ("", "thoughts vary", [])
    shape = shape._replace(phase="thinking")
    assert parsed(shape, "thoughts vary<channel|>Yes.") == ("thoughts vary", "Yes.", [])


def granite_3_3(**more):
    formats = Formats(Settings(model=""), "<|tool_call|> between <response></response>")
    return ReplyShape(formats.reasoning, "undecided", formats.tools, TOOLS, **more)


BARE_NOW = '[{"name": "now", "arguments": {}}]'


@pytest.mark.parametrize(
    "constraint, answer, text, calls",
    [
        (None, "<response>Hi</response>", "Hi", []),
        (None, " <response>\nHi</response>\n", "Hi", []),
        (None, "<response>Hi", "Hi", []),
        (None, "<response><response>1</response> ok</response>", "<response>1</response> ok", []),
        (None, "See <response>1</response>", "See <response>1</response>", []),
        (None, f"<response>Hi</response>\n<|tool_call|>{BARE_NOW}", "Hi", NOW),
        (None, f"<response><|tool_call|>{BARE_NOW}</response>", "", NOW),
        ("strict", f"<response>{BARE_NOW} is one.</response>", f"{BARE_NOW} is one.", []),
        ("format", "<response>1</response>", "<response>1</response>", []),
    ],
)
def test_granites_tags_around_an_answer_are_no_part_of_it(constraint, answer, text, calls):
    shape = granite_3_3(constraint=constraint)
    reply = "<think>hm</think>" + answer
    assert parsed(shape, reply) == ("hm", text, calls)
    assert parse(shape, *reply) == parse(shape, reply)


def test_granites_tags_are_markup_only_after_reasoning_and_never_leak_in_part():
    answer = "<response>Hi</response>"
    assert parsed(granite_3_3(), answer) == ("", answer, [])
    for at in range(len(answer)):
        reply = "<think>hm</think>" + answer[:at]
        _, text, _, _ = whole = parse(granite_3_3(), reply, cut=True)
        assert parse(granite_3_3(), *reply, cut=True) == whole
        assert "Hi".startswith(text.removesuffix("<"))


def test_deepseeks_attribute_decides_a_type_that_the_schema_leaves_open():
    calls = [("edit", {"maybe": "null", "unlisted": "12", "other": 12})]
    assert parsed(shape_of("deepseek_v32"), FORMATS["deepseek_v32"].write(calls))[2] == calls


def test_one_call_is_whole_whatever_becomes_of_those_that_are_dropped():
    reply = FORMATS["glm47"].write(NOW) + "<tool_call>edit<arg_key>te"
    assert parsed(shape_of("glm47", parallel=False), reply) == ("", "", NOW)


def test_an_answer_in_a_format_may_quote_markers():
    reply = '{"how": "<tool_call>now</tool_call>"}'
    shape = shape_of("glm47", "thinking", constraint="format")
    assert parsed(shape, f"<tool_call>now</think>{reply}") == ("<tool_call>now", reply, [])


def test_flags_name_formats_and_markers():
    config = {"reasoning_start_str": "[THINK]", "reasoning_end_str": "[/THINK]"}
    formats = Formats(Settings(model="", tool_call_parser="HERMES", reasoning_config=config), "")
    assert parsed(ReplyShape(formats.reasoning, "undecided"), "[THINK]a[/THINK]b") == ("a", "b", [])
    assert formats.tools == TOOL_FORMATS["hermes"]
    assert Formats(Settings(model="", tool_call_parser="none"), "<tool_call>").tools is None
    with pytest.raises(StartupError, match=r"--reasoning-parser.*qwen3.*'qwen4'"):
        Formats(Settings(model="", reasoning_parser="qwen4"), "")
