"""Parses replies in every tool-call format, with tools and calls that are awkward to parse."""

import json

from stoker.contract.settings import Settings
from stoker.text.format_selection import Formats
from stoker.text.formats import REASONING_FORMATS, TOOL_FORMATS
from stoker.text.replies.parser import ReplyParser
from stoker.text.tools import Tool
from support.marks import full

NEWER_MISTRAL = Formats(Settings(model=""), "[TOOL_CALLS][ARGS]").tools
PHI_4_MINI = Formats(Settings(model=""), "<|/tool|>").tools


def _without_aliases(formats):
    """Returns each format under the first of its names."""
    names = {}
    for name, each in formats.items():
        names.setdefault(each, name)
    return {name: each for each, name in names.items()}


FORMATS = _without_aliases(TOOL_FORMATS | {"newer mistral": NEWER_MISTRAL, "phi": PHI_4_MINI})
# These stand for each layout: tags, tags with attributes, JSON, a name in a header, the two
# notations, and messages. Only `make test-full` runs the slow tests on the other formats.
_SAMPLED = ("glm47", "qwen3_coder", "minimax_m2", "hermes", "kimi_k2", "gemma4", "lfm2", "openai")
SAMPLED_FORMATS = [*_SAMPLED, *(full(name) for name in FORMATS if name not in _SAMPLED)]
# In these, calls are parts of the answer, and not messages of their own.
INLINE_FORMATS = [name for name, each in FORMATS.items() if not each.channels]
INLINE_REASONING = [
    name for name, each in _without_aliases(REASONING_FORMATS).items() if not each.channels
]
PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "on": {"type": "boolean"},
    "items": {"type": "array"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "mode": {"$ref": "#/$defs/mode"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"mode": {"enum": ["1", "true"]}}}
TOOLS = {"edit": Tool("edit", SCHEMA), "now": Tool("now", {})}
ARGUMENTS = {
    "text": '  if a < b and "}" in c:\n\treturn "\\é🙂</arg_value>, </parameter>, </tool_call>x"\n',
    "count": 7,
    "on": False,
    "items": [{"a": None}, "]"],
    "maybe": None,
    "mode": "1",
}
CALLS = [("edit", ARGUMENTS), ("now", {})]


def reasoning_beside(name, reasoning):
    """Returns the reasoning format of this name, or the one that the tool format needs."""
    channels = FORMATS[name].channels
    if not channels:
        return REASONING_FORMATS[reasoning]
    return next(each for each in REASONING_FORMATS.values() if each.channels == channels)


def write_reply(shape, thought, text, calls):
    """Returns what a model would write, from where the prompt of the shape's phase ends."""
    reasoning, channels = shape.reasoning, shape.channels
    if channels:
        between = channels.end + channels.start + channels.role
        header = "" if shape.phase == "answer" else channels.header(channels.answers[-1])
        answer = (header + text + between if text or not header else "") + calls
        thought += between
    else:
        answer = text + calls
        thought += reasoning.padding[:1] + reasoning.end + 2 * reasoning.padding[:1]
    start = reasoning.start + reasoning.label + reasoning.padding[:1]
    return {"answer": "", "thinking": thought, "undecided": start + thought}[shape.phase] + answer


def parse(shape, *chunks, cut=False):
    """The reasoning, the text, the calls as written, and whether the last is unfinished."""
    parser, pieces = ReplyParser(shape), []
    for chunk in chunks:
        parser.feed(chunk)
        pieces += parser.take()
    parser.finish(truncated=cut)
    found, calls = {"reasoning": "", "text": ""}, []
    for kind, text in pieces + parser.take():
        if kind == "call":
            calls.append([text, ""])
        elif kind == "arguments":
            calls[-1][1] += text
        else:
            found[kind] += text
    return found["reasoning"], found["text"], calls, parser.call_is_open


def parsed(shape, text):
    reasoning, text, calls, unfinished = parse(shape, text)
    assert not unfinished
    return reasoning, text, [(name, json.loads(arguments)) for name, arguments in calls]
