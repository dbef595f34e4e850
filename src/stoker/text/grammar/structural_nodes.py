"""Validates a request's `structural_tag`, and turns it into a tree of nodes.

The classes and their fields mirror the JSON that vLLM accepts.
"""

from typing import Annotated, Any, Literal

import msgspec

from stoker.text.grammar.normalise import normalise_schema
from stoker.text.schemas import Schema

UNLIMITED = -1  # as the `max` of a `repeat`

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Node(msgspec.Struct, tag_field="type"):
    """A part of a `format`. Its `type` selects the subclass."""


class ConstString(_Node, tag="const_string"):
    value: str


class JsonSchema(_Node, tag="json_schema"):
    json_schema: Schema | bool
    style: Literal["json", "qwen_xml", "glm_xml"] = "json"
    max_whitespace_cnt: _Count | None = None
    excludes: Annotated[list[str], msgspec.Meta(max_length=0)] = []


class QwenXmlParameter(_Node, tag="qwen_xml_parameter"):
    json_schema: Schema | bool


class AnyText(_Node, tag="any_text"):
    excludes: list[str] = []
    max_chars: _Count | None = None
    max_tokens: None = None  # a grammar over text cannot count tokens


class Regex(_Node, tag="regex"):
    pattern: str


class Grammar(_Node, tag="grammar"):
    grammar: str


class Sequence(_Node, tag="sequence"):
    elements: "list[Node]"


class Or(_Node, tag="or"):
    elements: "Annotated[list[Node], msgspec.Meta(min_length=1)]"


class Tag(_Node, tag="tag"):
    begin: str
    content: "Node"
    end: str | Annotated[list[str], msgspec.Meta(min_length=1)]


class _TagList(_Node, kw_only=True):
    tags: Annotated[list[Tag], msgspec.Meta(min_length=1)]
    at_least_one: bool = False
    stop_after_first: bool = False


class TriggeredTags(_TagList, tag="triggered_tags"):
    triggers: list[str]
    excludes: list[str] = []


class TagsWithSeparator(_TagList, tag="tags_with_separator"):
    separator: str


class Dispatch(_Node, tag="dispatch"):
    rules: "list[tuple[str, Node]]"
    loop: bool = True
    excludes: list[str] = []


class Optional(_Node, tag="optional"):
    content: "Node"


class Star(_Node, tag="star"):
    content: "Node"


class Plus(_Node, tag="plus"):
    content: "Node"


class Repeat(_Node, tag="repeat"):
    content: "Node"
    min: _Count
    max: Annotated[int, msgspec.Meta(ge=UNLIMITED)]  # or `UNLIMITED`


_Leaf = ConstString | JsonSchema | QwenXmlParameter | AnyText | Regex | Grammar
_Repetition = Optional | Star | Plus | Repeat
Node = _Leaf | _Repetition | Sequence | Or | Tag | TriggeredTags | TagsWithSeparator | Dispatch


class _Structure(msgspec.Struct):
    begin: str
    schema: Schema | bool
    end: str


class _StructuralTag(msgspec.Struct):
    format: Node | None = None
    structures: list[_Structure] | None = None
    triggers: list[str] | None = None


def parse_structural_tag(value: Any) -> Node:
    """Returns the root of a `format`, or its equivalent for the older `structures` and `triggers`.

    Raises `ValueError` if the value is neither.
    """
    usage = "structural_tag takes a format, or structures and triggers"
    try:
        request = msgspec.convert(value, _StructuralTag)
    except msgspec.ValidationError as error:
        raise ValueError(f"{usage}: {error}") from None
    if request.format:
        return request.format
    if request.structures is None or request.triggers is None:
        raise ValueError(usage)
    if not request.structures:
        raise ValueError("structural_tag has no structures")
    tags = []
    for index, structure in enumerate(request.structures):
        schema = normalise_schema(structure.schema, f"structures[{index}].schema")
        tags.append(Tag(begin=structure.begin, content=JsonSchema(schema), end=structure.end))
    return TriggeredTags(triggers=request.triggers, tags=tags)
