"""The parser's recovery: any one tag of a well-formed reply is dropped, doubled or padded."""

import json
import random
import re
import tracemalloc
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import pytest

from stoker.text.formats import REASONING_FORMATS
from stoker.text.replies.parser import ReplyParser, ReplyShape
from stoker.text.replies.scanner import Scanner
from stoker.text.tools import Tool
from support.marks import full
from support.text.parsing import (
    FORMATS,
    INLINE_FORMATS,
    INLINE_REASONING,
    SAMPLED_FORMATS,
    parse,
    reasoning_beside,
    write_reply,
)

TAG = re.compile(
    r"</?(?:think|tool_call|arg_key|arg_value|function|parameter)(?:=\w+)?>"
    r"|</?(?:atem:|｜DSML｜|minimax:)?(?:invoke|parameter|function_calls|tool_calls?)(?: [^<>]+)?>"
    r'|<\|[\w/"]+\|?>|<\w+\|>|<｜[^<>]+｜>|</?TOOLCALL>|\[(?:TOOL_CALLS|ARGS|/?THINK)\]'
)
MARKUP = re.compile(
    r"think\s*[>\]]|tool.?call|arg_(key|value)|function|parameter|invoke|python_|ARGS|[|｜]", re.I
)
NAME_TAG = re.compile(r'<(?:function=|\S*invoke name=")(\w+)')
KEY_TAG = re.compile(r"<\S*parameter[= ]")
RAW_QUOTE = '<|"|>'
# A reply may lack these openers. After a thought they are kept, or one slip would leave no tag.
OPTIONAL_OPENERS = {"llama3_json": "<|python_tag|>", "pythonic": "<|python_start|>"}
# Granite's markers are words, which have no slips of this kind.
TAGGED_REASONING = [name for name in INLINE_REASONING if name != "granite"]
THINK_REASONING = ["glm45", "qwen3", "deepseek_r1"]
VALUES = {
    "string": [
        "ls -la",
        "a < b > c",
        "<div>\n  <p>Hi</p>\n</div>",
        "  two\n\nlines\n",
        "",
        "007",
        "é🙂",
        'say "hi" \\d',
        "{}",
        "cat <<EOF\nx\nEOF",
        "path",
        "x>",
        "`pwd`",
        "null",
        "a, b: [c]",
    ],
    "integer": [0, -3, 1200],
    "number": [0.5, 2],
    "boolean": [True, False],
    "array": [[], ["<a>", 1], [{"k": None}]],
    "object": [{}, {"name": "bash", "deep": {"x": "}"}}],
}
SIGNATURES = {
    "bash": {"command": "string", "timeout": "integer", "background": "boolean"},
    "edit": {"path": "string", "old": "string", "new": "string", "options": "object"},
    "edit_all": {"paths": "array", "ratio": "number", "note": "string"},
    "now": {},
}
TOOLS = {
    name: Tool(
        name,
        {
            "type": "object",
            "properties": {key: {"type": kind} for key, kind in signature.items()},
            "required": list(signature)[:1],
        },
    )
    for name, signature in SIGNATURES.items()
}
THOUGHT, LEAD = "I should look.", "Let me see."
THOUGHT_AND_LEAD = ("Ishouldlook.", "Ishouldlook.Letmesee.")


class Reply(NamedTuple):
    text: str
    shape: ReplyShape
    calls: list[tuple[str, dict[str, Any]]]


def well_formed(name: str, draw: random.Random) -> Reply:
    calls = []
    for tool in draw.choices(list(SIGNATURES), k=draw.randint(1, 3)):
        signature = SIGNATURES[tool]
        keys = [key for n, key in enumerate(signature) if not n or draw.random() < 0.7]
        draw.shuffle(keys)
        calls.append((tool, {key: draw.choice(VALUES[signature[key]]) for key in keys}))
    phase = draw.choice(["answer", "thinking", "undecided"])
    reasoning = reasoning_beside(name, draw.choice(TAGGED_REASONING))
    shape = ReplyShape(reasoning, phase, FORMATS[name], TOOLS)
    lead = draw.choice(["", LEAD, LEAD + " ", LEAD + "\n\n"])
    opener = ""
    if name in OPTIONAL_OPENERS:
        lead = ""
        opener = OPTIONAL_OPENERS[name] if phase != "answer" or draw.random() < 0.5 else ""
    return Reply(
        write_reply(shape, THOUGHT, lead, opener + FORMATS[name].write(calls)), shape, calls
    )


def slips(tag: str) -> Iterator[tuple[str, str]]:
    yield "dropped", ""
    for gap in ("", "\n"):
        yield "doubled", tag + gap + tag
    for space in (" ", "\n", "\t \n\n"):
        yield "padded", space + tag
        yield "padded", tag + space
    yield "padded", f"{tag[:-1]} {tag[-1]}"
    yield "padded", re.sub(r"^(</|<\||<|\[)", r"\1 ", tag)
    if "=" in tag:
        yield "padded", tag.replace("=", " = ")


def owner(reply: Reply, position: int) -> tuple[int, str | None]:
    """The index of the call, and the key of the argument, that the tag at a position belongs to."""
    form, before = reply.shape.tool_format, reply.text[: position + 1]
    if reply.text.startswith(RAW_QUOTE, position):
        quotes = [
            (index, key)
            for index, (_, arguments) in enumerate(reply.calls)
            for key in form.notation.in_order(arguments)
            for _ in range(form.notation.write_value(arguments[key]).count(RAW_QUOTE))
        ]
        return quotes[before.count(RAW_QUOTE)]
    if not form.has_tagged_arguments:
        return -1, None
    name_tags = re.finditer(re.escape(form.tags.call_starts[-1]), reply.text)
    call_starts = [match.start() for match in name_tags if match.start() <= position]
    if not re.match(r"</?(arg_|\S*parameter)", reply.text[position:]):
        return len(call_starts) - 1, None
    starts = re.finditer(re.escape(form.tags.key_start), reply.text)
    count = sum(call_starts[-1] < match.start() <= position for match in starts)
    return len(call_starts) - 1, list(reply.calls[len(call_starts) - 1][1])[count - 1]


def check(reply: Reply, tag: re.Match[str], kind: str, written: str, draw: random.Random) -> None:
    text = reply.text[: tag.start()] + written + reply.text[tag.end() :]
    whole = parse(reply.shape, text)
    cuts = sorted(draw.sample(range(len(text)), len(text) // 3))
    chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert parse(reply.shape, *chunks) == whole, text
    reasoning, content, written_calls, unfinished = whole
    calls = [(name, json.loads(arguments)) for name, arguments in written_calls]
    assert not unfinished, text
    assert not MARKUP.search(reasoning + json.dumps(calls)), text

    wanted = [(name, dict(arguments)) for name, arguments in reply.calls]
    index, key = owner(reply, tag.start())
    around = reply.text[max(0, tag.start() - len('"now">\n')) :]
    form = reply.shape.tool_format
    name_tag = NAME_TAG.match(tag[0])
    if kind == "dropped" and name_tag and name_tag[1] == "now" and not form.channels:
        del wanted[index]  # with no name and no key to tell the tool by, the call is given as text
        empty_call = r"<tool_call>\s*</function>\s*</tool_call>|<\S+>\s*</\S*invoke>(\s*</\S+>)?"
        content = re.sub(empty_call, "", content)
    elif kind == "dropped" and re.match(r'"now">\s*</\S*invoke>\s*<\S*invoke name="now"', around):
        del wanted[index]  # what is left is one call whose tag was doubled
    elif key and tag[0] == RAW_QUOTE and not isinstance(wanted[index][1][key], str):
        # Inside a list or an object, no schema says where a string ends. That value may differ.
        for _, arguments in (wanted[index], *calls[index : index + 1]):
            arguments[key] = type(arguments.get(key))
    elif key and kind == "dropped" and KEY_TAG.match(tag[0]):
        # The key has gone with the tag. If the schema cannot tell it, only that argument is lost.
        tool, arguments = wanted[index]
        others = SIGNATURES[tool].keys() - arguments.keys()
        is_told = key in TOOLS[tool].required_keys() or not others
        if key not in calls[index][1] and (not is_told or arguments[key] == ""):
            del arguments[key]
    elif (
        key and (kind == "padded" or tag[0] == RAW_QUOTE) and isinstance(wanted[index][1][key], str)
    ):
        # White space on the value's side of a tag is part of the value.
        for _, arguments in (wanted[index], *calls[index : index + 1]):
            arguments[key] = arguments.get(key, "missing").strip()
    assert calls == wanted, text
    markers = (reply.shape.reasoning.start, reply.shape.reasoning.end)
    if kind == "dropped" and tag[0] in markers and not form.channels:
        # Nothing tells the thought from the answer now.
        assert re.sub(r"\s", "", reasoning + content) in THOUGHT_AND_LEAD, text
    else:
        assert reasoning.strip() == ("" if reply.shape.phase == "answer" else THOUGHT), text
        assert content.strip() == (LEAD if LEAD in text else ""), text


@pytest.mark.parametrize("name", SAMPLED_FORMATS)
@pytest.mark.parametrize("count", [2, full(4), full(40)])
def test_a_slip_costs_neither_the_call_nor_another_argument(name, count):
    draw = random.Random(f"{name} {count}")
    for _ in range(count):
        reply = well_formed(name, draw)
        for tag in TAG.finditer(reply.text):
            for kind, written in slips(tag[0]):
                check(reply, tag, kind, written, draw)


def read(name, text, phase="answer", reasoning="qwen3", tools=TOOLS, **more):
    """Parses a finished reply whole and a character at a time, which have to agree."""
    shape = ReplyShape(reasoning_beside(name, reasoning), phase, FORMATS[name], tools, **more)
    thought, content, calls, _ = whole = parse(shape, text)
    assert parse(shape, *text) == whole
    return thought, content, [(called, json.loads(arguments)) for called, arguments in calls]


LS, NOW = ("bash", {"command": "ls"}), ("now", {})
QWEN_LS = "<tool_call>\n<function=bash>\n<parameter=command>\nls\n"
QWEN_NOW = FORMATS["qwen3_coder"].write([NOW])
GLM_LS = "<tool_call>bash<arg_key>command</arg_key><arg_value>ls"


@pytest.mark.parametrize(
    "name, text, calls",
    [
        ("glm47", FORMATS["glm45"].write([LS]), [LS]),
        ("glm45", FORMATS["glm47"].write([LS]), [LS]),
        ("glm47", GLM_LS + "<tool_call>now</tool_call>", [LS, NOW]),
        ("glm47", GLM_LS, [LS]),
        ("glm47", "<tool_call>bash<arg_key>command</arg_value><arg_value>ls</arg_value>", [LS]),
        ("qwen3_coder", QWEN_LS + QWEN_NOW, [LS, NOW]),
        ("qwen3_coder", QWEN_LS + "</tool_call>\n" + QWEN_LS + "</tool_call>", [LS, LS]),
        (
            "qwen3_coder",
            QWEN_LS + "<parameter=timeout>\n3\n<parameter=background>\nTrue\n</function>",
            [("bash", {"command": "ls", "timeout": 3, "background": True})],
        ),
        ("qwen3_coder", FORMATS["qwen3_coder"].write([LS]).replace("\n", "\r\n"), [LS]),
    ],
)
def test_several_tags_may_be_wrong_at_once(name, text, calls):
    assert read(name, text) == ("", "", calls)


@pytest.mark.parametrize(
    "name, right, wrong",
    [
        ("qwen3_coder", "<parameter=command>\n", ""),
        ("qwen3_coder", "<parameter=timeout>\n", ""),
        ("qwen3_coder", "<parameter=command>", '<parameter name="command">'),
        ("qwen3_coder", "<parameter=timeout>", '<parameter name="timeout">'),
        ("qwen3_coder", "<parameter=command>", '<parameter="command">'),
        ("qwen3_coder", "<parameter=command>", "<parameter>command>"),
        ("qwen3_coder", "</parameter>", "</parameter"),
        ("qwen3_coder", "</parameter>", "</parameters>"),
        ("qwen3_coder", "</parameter>", "</parameter=command>"),
        ("qwen3_coder", "</parameter>", "</parameter>\nand"),
        ("minimax_m2", '<parameter name="timeout">', "<parameter=timeout>"),
        ("minimax_m2", '<parameter name="command">', ""),
        ("deepseek_v32", ' string="false"', ""),
        ("gemma4", "call:", ""),
        ("gemma4", "}", ""),
        ("deepseek_v3", "}", ""),
        ("lfm2", ")", ""),
        ("glm47", "</arg_value>", "</arg_value>,"),
        ("glm47", "</arg_value>", "<arg_value>"),
        ("glm47", "<arg_value>", "</arg_value>"),
        ("glm47", "<arg_key>timeout", "<arg_value>timeout"),
        ("glm47", "<tool_call>bash", "<tool_call>bash<tool_call>bash"),
        ("hermes", '"arguments"', "arguments"),
        ("hermes", '"arguments"', '"args"'),
        ("hermes", '"arguments":', '"arguments"'),
        ("hermes", '"arguments": ', ""),
        ("hermes", '"name"', "name"),
        ("hermes", '"bash"', '"bash"}'),
        ("hermes", '"arguments": {"command": "ls", "timeout": 3}', '"command": "ls", "timeout": 3'),
        ("hermes", '{"command": "ls", "timeout": 3}', '"{"command": "ls", "timeout": 3}"'),
    ],
)
def test_a_misspelt_or_misplaced_part_costs_no_argument(name, right, wrong):
    calls = [("bash", {"command": "ls", "timeout": 3})]
    text = FORMATS[name].write(calls)
    assert right in text
    assert read(name, text.replace(right, wrong)) == ("", "", calls)


def test_a_value_without_a_key_keeps_its_indentation():
    calls = [("bash", {"command": "  ls\n"})]
    text = FORMATS["qwen3_coder"].write(calls).replace("<parameter=command>", "")
    assert read("qwen3_coder", text)[2] == calls


def test_a_value_without_a_key_is_left_out_if_two_arguments_fit_it():
    text = FORMATS["qwen3_coder"].write([("edit", {"path": "a", "new": "b"})])
    assert read("qwen3_coder", text.replace("<parameter=new>", ""))[2] == [("edit", {"path": "a"})]


@pytest.mark.parametrize("name", ["glm47", "qwen3_coder", "hermes"])
@pytest.mark.parametrize("thought", ["I could use {} but I know it.", "Not `{}`."])
def test_a_call_quoted_in_a_sentence_of_a_thought_is_not_made(name, thought):
    call = FORMATS[name].write([LS])
    thought = thought.format(call)
    assert read(name, thought + "</think>Nine.", "thinking") == (thought, "Nine.", [])
    assert read(name, f"I will use {call}</think>", "thinking") == ("I will use ", "", [LS])


@pytest.mark.parametrize("name", FORMATS)
def test_a_value_may_quote_markup(name):
    call = FORMATS[name].write([("edit", {"path": "a", "old": "b"})])
    mentions = " and ".join(f"`{tag}`" for tag in TAG.findall("<think></think>" + call))
    calls = [("edit", {"new": mentions, "path": "notes.md"}), NOW]
    phase = "undecided" if FORMATS[name].channels else "answer"
    assert read(name, FORMATS[name].write(calls), phase) == ("", "", calls)


@pytest.mark.parametrize("reasoning", THINK_REASONING)
@pytest.mark.parametrize("name", INLINE_FORMATS)
@pytest.mark.parametrize("thought", ["No {} is needed.", "Use `{}`?", "{} bash would do", "So: {}"])
def test_naming_the_call_tag_does_not_end_a_thought(name, reasoning, thought):
    thought = thought.format(FORMATS[name].openers[0])
    assert read(name, thought + "</think>Nine.", "thinking", reasoning) == (thought, "Nine.", [])


@pytest.mark.parametrize(
    "text, want",
    [
        ("Hm.</think>\n\n</think>\n\nNine.", ("Hm.", "Nine.", [])),
        ("Hm.</think>Nine.</think>", ("Hm.", "Nine.", [])),
        ("Hm.</think>Nine.\n</think>\n\nTen.", ("Hm.", "Nine.\nTen.", [])),
        ("Hm.</think>\n<think>Ah.</think>Nine.", ("Hm.Ah.", "Nine.", [])),
        (f"Hm.\n{QWEN_NOW}\n</think>\n", ("Hm.", "", [NOW])),
        (f"Hm.\n{QWEN_NOW}\n</think>\n\n{QWEN_NOW}", ("Hm.", "", [NOW, NOW])),
        ("Hm.</think>Write `</think>` last.", ("Hm.", "Write `</think>` last.", [])),
        ("Hm.</think>A ` tick\n</think>\nB", ("Hm.", "A ` tick\nB", [])),
        ("Hm.</think>```\n</think>\n```", ("Hm.", "```\n</think>\n```", [])),
        ("Hm.</think>As in <think>a</think>.", ("Hm.", "As in <think>a</think>.", [])),
    ],
)
def test_an_end_of_thought_reaches_the_content_only_as_a_quotation(text, want):
    assert read("qwen3_coder", text, "thinking") == want


@pytest.mark.parametrize("name", ["glm47", "qwen3_coder"])
@pytest.mark.parametrize(
    "kind, written, value",
    [
        ("float", "0.75", 0.75),
        ("int", "12", 12),
        ("bool", "False", False),
        ("Boolean", "TRUE", True),
        ("str", "12", "12"),
        ("float", ".5", 0.5),
        ("int", "1_000", 1000),
        ("int", "007", 7),
        ("int", '"3"', 3),
        ("int", "'three'", "'three'"),
        ("set", "{'b', 'a'}", ["b", "a"]),
        ("dict", '"{\\"a\\": 1}"', {"a": 1}),
        ("Optional[int]", "None", None),
        ("list[str]", "['a', \"b\"]", ["a", "b"]),
        ("tuple", "(1, 2)", [1, 2]),
        ("dict", "{'a': True, 'b': null, 'c': '\\d'}", {"a": True, "b": None, "c": "\\d"}),
        ("object", '{"a": "two\nlines"}', {"a": "two\nlines"}),
        ("object", "{'a': open('x')}", "{'a': open('x')}"),
        ("array", "[1e999]", "[1e999]"),
        ("string", "{'a': 1}", "{'a': 1}"),
    ],
)
def test_pythons_types_and_literals_give_the_value_in_its_type(name, kind, written, value):
    tools = {"f": Tool("f", {"properties": {"x": {"type": kind}}})}
    ((_, got),) = read(name, FORMATS[name].write([("f", {"x": written})]), tools=tools)[2]
    assert got == {"x": value} and type(got["x"]) is type(value)


@pytest.mark.parametrize(
    "name",
    ["hermes", "granite", "llama3_json", "mistral", "newer mistral", "kimi_k2", "deepseek_v3"],
)
@pytest.mark.parametrize(
    "written, arguments",
    [
        (r'{"a": "\d+ \u12 items"}', {"a": r"\d+ \u12 items"}),
        ("{'a': 'it\\'s', 'b': True, 'c': None}", {"a": "it's", "b": True, "c": None}),
        ('{"a": [1, 2,], "b": 1,}', {"a": [1, 2], "b": 1}),
        ('{"a": 1 "b": 2}', {"a": 1, "b": 2}),
        ('{a: ls -l, "b": NaN}', {"a": "ls -l", "b": "NaN"}),
        ('{"a": "echo "hi" there", "b": 1}', {"a": 'echo "hi" there', "b": 1}),
        ('{"a": 1, // why\n"b": }', {"a": 1, "b": None}),
    ],
)
def test_arguments_that_are_not_json_are_mended(name, written, arguments):
    text = FORMATS[name].write([("bash", {}), NOW]).replace("{}", written, 1)
    assert read(name, text) == ("", "", [("bash", arguments), NOW])


def test_a_dropped_quote_does_not_put_markup_in_the_value():
    text = '<tool_call>\n{"name": "bash", "arguments": {"command": "ls}}\n</tool_call>'
    assert read("hermes", text) == ("", "", [LS])
    assert read("hermes", text + "\nDone.") == ("", "Done.", [LS])
    assert read("hermes", text + "\n" + FORMATS["hermes"].write([NOW])) == ("", "", [LS, NOW])


@pytest.mark.parametrize("name", ["glm47", "hermes", "newer mistral", "gemma4", "lfm2", "olmo3"])
def test_a_call_that_escaped_its_grammar_is_not_a_strict_tools_call(name):
    text = FORMATS[name].write([LS]).removeprefix(FORMATS[name].openers[0])
    strict = {"bash": TOOLS["bash"]._replace(strict=True)}
    assert read(name, text, tools=strict, constraint="strict") == ("", text, [])
    assert read(name, text, constraint="strict") == ("", "", [LS])


@pytest.mark.parametrize(
    "name, run",
    [
        *product(
            ["qwen3_coder", "hermes"], ["<tool_call>", "<tool_call>bash", '{"', "<parameter="]
        ),
        *product(["gemma4"], ["<|tool_call>", "\ncall:bash{a:[", '<|tool_call>call:bash{a:<|"|>}']),
        *product(["olmo3"], ["<function_calls>", "\nbash(a=[", "\nnow()"]),
        *product(["openai"], [" <|start|>", " <|end|>a to=b", "<|channel|>final"]),
    ],
)
def test_looking_ahead_reads_the_text_a_bounded_number_of_times(name, run, monkeypatch):
    lengths, take = [], Scanner.take
    monkeypatch.setattr(Scanner, "take", lambda self, n: lengths.append(n + 1) or take(self, n))

    def characters_read(count):
        lengths.clear()
        shape = ReplyShape(reasoning_beside(name, "qwen3"), "thinking", FORMATS[name], TOOLS)
        parse(shape, "Hm.", *[run] * count, "</think>So.", *[run] * count)
        return sum(lengths)

    assert characters_read(400) < 5 * characters_read(100)


@pytest.mark.parametrize("before", ["Hm.", "Hm.</think>So.", "Hm.</think>" + QWEN_LS])
def test_a_line_break_does_not_copy_the_run_before_it(before):
    shape = ReplyShape(REASONING_FORMATS["qwen3"], "thinking", FORMATS["qwen3_coder"], TOOLS)
    parser = ReplyParser(shape)
    for text in (before, "\n" * 2**20, "\n"):
        parser.feed(text)
    tracemalloc.start()
    parser.feed("\n")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**16
