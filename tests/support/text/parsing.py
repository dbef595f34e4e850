"""Parses replies in every tool-call format, with tools and calls that are awkward to parse."""

import json

from stoker.contract.settings import Settings
from stoker.text.format_selection import Formats
from stoker.text.formats import TOOL_FORMATS
from stoker.text.replies.parser import ReplyParser
from stoker.text.tools import Tool

NEWER_MISTRAL = Formats(Settings(model=""), "[TOOL_CALLS][ARGS]").tools
FORMATS = {name: TOOL_FORMATS[name] for name in TOOL_FORMATS if name != "qwen3_xml"}
FORMATS["newer mistral"] = NEWER_MISTRAL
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
