"""Schemas as Pydantic and Zod write them, and structural tags: what their grammars let through."""

import enum
import itertools
import json
import random
import re
import uuid
from functools import partial
from typing import Annotated

import jsonschema
import pydantic
import pytest

from stoker.contract.messages import GrammarVocab
from stoker.contract.params import StructuredOutputs
from stoker.text.grammar.grammars import answer_grammar, calls_grammar, final_grammar
from stoker.text.grammar.patterns import plain_patterns
from stoker.text.grammar.relaxation import relax_tools
from stoker.text.replies.parser import ReplyShape
from stoker.text.tools import Tool
from stoker.worker.sampling.constraints import GrammarCompiler
from stoker.worker.sampling.grammar_check import fault_of
from support.text.grammars import END, LEXICON, admits
from support.text.parsing import FORMATS, parsed


def compiled(grammar):
    return LEXICON.compile(final_grammar(grammar, after_reasoning=False))


def vet(grammar):
    if fault := fault_of(LEXICON, final_grammar(grammar, after_reasoning=False)):
        raise ValueError(fault)


def forced(parameters, name="hermes", *, strict=False):
    """The matcher of a forced call of `f`, which is offered after another tool, and its shape."""
    form = FORMATS[name]
    tools = [Tool("other", {}, forced=True), Tool("f", parameters, strict, forced=True)]
    tools, grammar = relax_tools(form, tools, partial(calls_grammar, form, parallel=False), vet)
    shape = ReplyShape(
        tool_format=form, tools={tool.name: tool for tool in tools}, constraint="calls"
    )
    return compiled(grammar), shape


def takes(call, arguments):
    """Whether the grammar admits these arguments, and the parser gives them back."""
    matcher, shape = call
    spellings = [arguments, {key: json.dumps(value) for key, value in arguments.items()}]
    texts = [shape.tool_format.write([("f", each)]) for each in spellings]
    if notation := shape.tool_format.notation:  # any value in a notation may also be JSON
        members = [
            notation.write_key(key, is_nested=False) + each for key, each in spellings[1].items()
        ]
        written = notation.opening + notation.separator.join(members) + notation.closing
        texts[1] = texts[0].replace(notation.write_arguments(arguments), written)
    return any(
        admits(matcher, text) and parsed(shape, text)[2] == [("f", arguments)] for text in texts
    )


def holding(schema):
    return {"type": "object", "properties": {"v": schema}, "required": ["v"]}


def model_of(annotation):
    return pydantic.create_model("Arguments", v=(annotation, ...)).model_json_schema()


def matching(pattern):
    return holding({"type": "string", "pattern": pattern})


Side = enum.Enum("Side", {"a": "a", "b": "b"})
INT64 = Annotated[int, pydantic.Field(ge=-(2**63), le=2**63 - 1)]
NUMBERS = {"type": "object", "additionalProperties": {"type": "integer"}}
ABC = {"type": "object", "properties": {key: {"type": "integer"} for key in "abc"}}
EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[a-z]{2,}$"
)
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
ID = str(uuid.UUID(int=7))
# A schema, the values that fit it, and values that do not.
EXACT = {
    "optional": (holding({"anyOf": [{"not": {}}, {"enum": ["n", "s"]}]}), ["n", "s"], ["e", 1]),
    "never": (holding({"anyOf": [{"not": {"title": "a"}}, {"type": "integer"}]}), [1], [[]]),
    "long text": (holding({"type": "string", "maxLength": 300}), ["a < b", "é" * 300], ["a" * 301]),
    "not null": (holding({"not": {"type": "null"}}), ["a", 1, [None]], [None]),
    "set": (model_of(set[Side]), [[], ["b", "a"]], [["a", "a"], ["c"]]),
    "keys from a list": (model_of(dict[Side, int]), [{}, {"b": 1}], [{"c": 1}, {"a": "x"}]),
    "keys as ids": (model_of(dict[uuid.UUID, int]), [{ID: 1}], [{"7": 1}]),
    "short keys": (model_of(dict[pydantic.constr(max_length=2), int]), [{"ab": 1}], [{"abc": 1}]),
    "keys by pattern": (
        holding(NUMBERS | {"propertyNames": {"type": "string", "pattern": "^x."}}),
        [{"xa": 1, "xb": 2}],
        [{"x": 1}, {"ax": 1}, {"xa": "1"}],
    ),
    "int64": (model_of(INT64), [2**63 - 1, -(2**62), 0], [2**63, -(2**63) - 1]),
    "large minimum": (holding({"type": "integer", "minimum": 2**60 + 1}), [2**61], [2**60]),
    "double": (holding({"type": "number", "minimum": 0, "maximum": 1.79e308}), [0.5, 7], [-1]),
    "password": (matching(r"^(?=.*\d)(?=.*[a-z]).{4,}$"), ["ab1C"], ["abcd", "1234", "a1"]),
    "email": (matching(EMAIL), ["a.b@c.de"], [".a@c.de", "a..b@c.de", "a"]),
    "decimal": (matching(DECIMAL), ["-1.5", ".5"], ["-.", "", "a"]),
    "some of three": (holding(ABC | {"minProperties": 2}), [{"a": 1, "c": 1}], [{}, {"b": 1}]),
    "not all three": (
        holding(ABC | {"maxProperties": 2}),
        [{}, {"b": 1, "c": 1}],
        [dict.fromkeys("abc", 1)],
    ),
    "dependent": (
        holding(ABC | {"dependentRequired": {"a": ["c"]}}),
        [{"b": 1}, {"a": 1, "c": 1}],
        [{"a": 1}],
    ),
    "alias": (holding({"type": "list", "items": {"type": "float"}}), [[0.5]], [["a"], 1]),
}


@pytest.mark.parametrize("case", EXACT)
@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "gemma4", "pythonic"])
@pytest.mark.parametrize("strict", [False, True])
def test_a_keyword_with_an_equivalent_is_enforced(case, name, strict):
    parameters, good, bad = EXACT[case]
    call = forced(parameters, name, strict=strict)
    assert [value for value in good + bad if takes(call, {"v": value})] == good


# A schema, its keyword that cannot be enforced, values that fit the rest, and values that do not.
INEXACT = [
    (model_of(set[int]), "uniqueItems", [[1, 2], [1, 1]], [["a"]]),
    (matching(r"^a(?=b)\w\b-$"), "pattern", ["ab-", "ac-"], ["b"]),
    (holding({"type": "string", "pattern": r"(a)\1", "maxLength": 2}), "pattern", ["b"], ["aaa"]),
    (holding({"type": "integer", "not": {"const": 3}}), "not", [2, 3], [0.5]),
    (holding({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "oneOf", [1, 0.5], [[]]),
    (holding({"type": "array", "contains": {"const": 1}}), "contains", [[2]], [1]),
    (holding({"$ref": "#/$defs/lost"}), "$ref", [1, []], []),
    (holding({"type": "Widget"}), "type", [1, []], []),
]


@pytest.mark.parametrize("parameters, keyword, good, bad", INEXACT, ids=lambda x: str(x)[:12])
@pytest.mark.parametrize("name", ["hermes", "glm47", "gemma4"])
def test_another_keyword_is_dropped_unless_the_tool_is_strict(name, parameters, keyword, good, bad):
    call = forced(parameters, name)
    assert [value for value in good + bad if takes(call, {"v": value})] == good
    assert not takes(call, {})
    with pytest.raises(ValueError, match=re.escape(f"'{keyword}' of 'f.properties.v': ")):
        forced(parameters, name, strict=True)


@pytest.mark.parametrize("name", ["hermes", "glm47", "qwen3_coder", "gemma4", "olmo3"])
def test_keywords_at_the_top_of_the_parameters(name):
    call = forced(ABC | {"minProperties": 1}, name, strict=True)
    assert takes(call, {"c": 1}) and takes(call, {"a": 1, "c": 1}) and not takes(call, {})
    call = forced({"properties": {"gone": {"not": {}}, "a": {}}}, name, strict=True)
    assert takes(call, {"a": 1}) and not takes(call, {"gone": 1})
    kinds = [holding({"const": 1}), holding({"const": 2})]
    kinds[1]["properties"]["text"] = {"type": "string"}
    call = forced({"oneOf": kinds}, name)
    assert takes(call, {"v": 1}) and takes(call, {"v": 2, "text": "x"})
    assert not takes(call, {"v": 3}) and not takes(call, {})


@pytest.mark.parametrize("name", ["hermes", "glm47", "gemma4"])
def test_go_writes_null_for_no_properties_and_for_none_required(name):
    assert takes(forced({"type": "object", "properties": None, "required": None}, name), {})
    assert takes(forced(ABC | {"required": None}, name, strict=True), {"b": 1})


class Node(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=3)
    side: Side | None = None
    is_done: bool = False
    notes: dict = {}
    children: list["Node"] = pydantic.Field([], max_length=2)


@pytest.mark.parametrize("name", ["gemma4", "pythonic", "olmo3"])
def test_a_nested_schema_is_enforced_in_a_notations_own_spelling(name):
    matcher, shape = forced(model_of(Node), name, strict=True)

    def fits(node):
        text = shape.tool_format.write([("f", {"v": node})])
        return admits(matcher, text) and parsed(shape, text)[2] == [("f", {"v": node})]

    leaf = {"name": '"}', "side": None, "is_done": True, "notes": {"a b": [1.5, {"c": "d"}]}}
    assert fits({"name": "é", "side": "b", "children": [leaf, {"name": ""}]})
    for wrong in ({"name": "long"}, {"side": "c"}, {"is_done": 1}, {"children": [leaf] * 3}):
        assert not fits({"name": "a", "children": [leaf | wrong]})
    assert not fits({})
    assert not fits({"name": "a", "other": 1})


def test_text_between_tags_holds_anything_but_its_closing_tag():
    matcher, shape = forced(holding({"type": "string"}), "glm47")
    draw = random.Random(1)
    for _ in range(100):
        text = "".join(draw.choices(["<", "</arg_", "value", ">", "\n", "</arg_value"], k=4))
        written = shape.tool_format.write([("f", {"v": text})])
        assert admits(matcher, written) == ("</arg_value>" not in text), text


def test_a_short_ambiguous_grammar_gets_no_more_work_than_llguidance_allows_by_default():
    words = [bytes(word) for word in itertools.product(b"abc", repeat=7)]
    lexicon = GrammarCompiler(GrammarVocab([b"end", *words], [0], [0]))
    grammar = final_grammar('start: s\ns: s s | "a" | "b" | "c"', after_reasoning=False)
    assert "limit 50000;" in fault_of(lexicon, grammar)


def test_look_aheads_beside_a_length_with_tokens_of_many_lengths():
    words = [bytes(word) for word in itertools.product(b"aA0!", repeat=3)]
    words = [word[:2] * count + word for word in words for count in range(16)]
    lexicon = GrammarCompiler(GrammarVocab([*LEXICON.texts[:END], b"end", *words], [END], [END]))
    pattern = r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*\W).{8,}$"
    schema = {"type": "string", "pattern": pattern, "maxLength": 128}
    grammar = answer_grammar(StructuredOutputs(json=schema))
    matcher = lexicon.compile(final_grammar(grammar, after_reasoning=False))
    assert admits(matcher, '"Passw0rd!"') and not admits(matcher, '"Password!"')


def test_zods_optional_string_stands_between_tags_without_quotes():
    schema = {"anyOf": [{"anyOf": [{"not": {}}, {"type": "string"}]}, {"type": "null"}]}
    matcher, shape = forced(holding(schema), "glm47")
    assert admits(matcher, shape.tool_format.write([("f", {"v": "ls -l"})]))


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(?!a\.)",
        r"^(?!ab$)",
        r"^(?!$)",
        r"^(?!(?:ab|\.))a?b",
        r"^(?!.*[ab])",
        DECIMAL,
        r"^(?!.*\.\.)(?=.{2,3}$)",
        r"^(?=a|b1)(?![^a]).*1$",
    ],
)
def test_look_aheads_are_rewritten_exactly(pattern):
    assert not any(
        "(?=" in each or "(?!" in each for each in plain_patterns(pattern, lenient=False)
    )
    matcher = compiled(
        answer_grammar(StructuredOutputs(json={"type": "string", "pattern": pattern}))
    )
    draw = random.Random(pattern)
    for text in {"".join(draw.choices("ab.1", k=draw.randint(0, 4))) for _ in range(150)}:
        assert admits(matcher, json.dumps(text)) == bool(re.search(pattern, text)), text


@pytest.mark.parametrize("name", ["hermes", "glm47", "qwen3_coder", "gemma4"])
def test_seven_hundred_optional_properties(name):
    properties = {f"p{n}": {"$ref": "#/$defs/level"} for n in range(700)}
    call = forced({"properties": properties, "$defs": {"level": {"enum": [1, 2]}}}, name)
    assert takes(call, {"p0": 1, "p350": 2, "p699": 1}) and not takes(call, {"p1": 3})
    with pytest.raises(ValueError, match="'f' has over 2000 optional properties"):
        forced({"properties": {f"p{n}": {} for n in range(2001)}}, name)


def test_a_server_drops_a_keyword_or_names_it(server):
    item = {"type": "string", "pattern": r"(a)\1", "maxLength": 1}
    tags = {"type": "array", "items": item, "uniqueItems": True, "minItems": 1, "maxItems": 2}

    def call(**more):
        function = {"name": "label", "parameters": holding(tags), **more}
        body = {
            "messages": [{"role": "user", "content": "Go."}],
            "tools": [{"type": "function", "function": function}],
            "tool_choice": {"type": "function", "function": {"name": "label"}},
        }
        return server.http.post("/v1/chat/completions", json=body | {"max_tokens": 150, "seed": 1})

    (made,) = call().json()["choices"][0]["message"]["tool_calls"]
    rest = tags | {"items": {"type": "string", "maxLength": 1}, "uniqueItems": False}
    jsonschema.validate(json.loads(made["function"]["arguments"]), holding(rest))
    refusal = call(strict=True)
    assert refusal.status_code == 400
    assert "'pattern' of 'label.properties.v.items': " in refusal.json()["error"]["message"]


def part(kind, **fields):
    return {"type": kind, **fields}


def tag(begin, content, end):
    return part("tag", begin=begin, content=content, end=end)


TEXT, X = part("any_text"), part("const_string", value="x")
SEVEN = part("json_schema", json_schema={"const": 7})
TAGS = [tag("<f>", SEVEN, "</f>"), tag("<g>", TEXT, ["</g>", "!"])]
TRIGGERED = part("triggered_tags", triggers=["<f", "<g>"], tags=TAGS)
COMMAND = holding({"type": "string"})


@pytest.mark.parametrize(
    "form, good, bad",
    [
        (TRIGGERED, ["", "a < b", "a<f>7</f>b<g><f!c"], ["<f>8</f>", "<fx", "<g>a"]),
        (TRIGGERED | {"at_least_one": True}, ["<f>7</f>", "<g>!a<g>!"], ["", "a<f>7</f>"]),
        (TRIGGERED | {"stop_after_first": True}, ["a", "a<f>7</f>"], ["<f>7</f>a"]),
        (TRIGGERED | {"excludes": ["no"]}, ["n o<g>no!"], ["no", "no<g>!"]),
        (
            part("sequence", elements=[tag("<think>", TEXT, "</think>"), TRIGGERED]),
            ["<think><f</think>a<f>7</f>"],
            ["<think>", "a", "<think></think><f>x"],
        ),
        (tag("[", TRIGGERED, "]"), ["[]", "[a<f>7</f>b]"], ["[a]b", "[<f>]"]),
        (
            part("sequence", elements=[TEXT | {"excludes": ["<f"]}, part("star", content=TAGS[0])]),
            ["a", "a<f>7</f><f>7</f>"],
            ["a<fx", "<f>7</f>a"],
        ),
        (
            part("tags_with_separator", tags=TAGS, separator=", "),
            ["", "<f>7</f>, <g>a</g>"],
            ["<f>7</f>, ", "<f>7</f><g>!"],
        ),
        (part("or", elements=[X, part("regex", pattern=r"\d+")]), ["x", "12"], ["", "x1"]),
        (part("grammar", grammar='root ::= "a" [b-c]'), ["ab"], ["a"]),
        (part("repeat", content=X, min=2, max=3), ["xx", "xxx"], ["x", "xxxx"]),
        (part("plus", content=X), ["x", "xxx"], [""]),
        (part("optional", content=X), ["", "x"], ["xx"]),
        (tag("(", TEXT | {"max_chars": 2}, ")"), ["(é)", "(ab)"], ["(abc)"]),
        (tag("<f>", TEXT | {"max_chars": 300}, "</f>"), ["<f>a</f>"], ["<f>a</f></f>"]),
        (part("dispatch", rules=[["=", SEVEN]], loop=False), ["a", "a=7"], ["=8", "=7a"]),
        (
            part("json_schema", json_schema=COMMAND, style="qwen_xml"),
            ["<parameter=v>\nls\n</parameter>\n"],
            [""],
        ),
        (
            tag("f", part("json_schema", json_schema=COMMAND, style="glm_xml"), "."),
            ["f<arg_key>v</arg_key><arg_value>ls</arg_value>."],
            ["f."],
        ),
    ],
    ids=lambda value: value["type"] if isinstance(value, dict) else "",
)
def test_a_structural_tag_with_a_format(form, good, bad):
    stated = json.dumps({"type": "structural_tag", "format": form})
    matcher = compiled(answer_grammar(StructuredOutputs(structural_tag=stated)))
    assert [text for text in good + bad if admits(matcher, text)] == good


@pytest.mark.parametrize(
    "form, cause",
    [
        (part("token", token=5), "Invalid value 'token'"),
        (TEXT | {"max_tokens": 5}, "max_tokens"),
        (part("sequence", elements=[TEXT, SEVEN]), "followed by a fixed string"),
        (TRIGGERED | {"triggers": ["<f"]}, "no trigger begins '<g>'"),
        (part("repeat", content=X, min=10**12, max=-1), "too many parts"),
        (part("repeat", content=X, min=2, max=1), "less than its min"),
    ],
)
def test_a_format_that_cannot_be_enforced_is_refused(form, cause):
    with pytest.raises(ValueError, match=cause):
        answer_grammar(StructuredOutputs(structural_tag={"format": form}))


def test_a_server_takes_a_format_as_the_response_format(server):
    wanted = part("structural_tag", format=tag("<f>", part("repeat", content=X, min=3, max=3), "."))
    body = {"messages": [{"role": "user", "content": "Go."}], "response_format": wanted}
    reply = server.http.post("/v1/chat/completions", json=body).json()
    assert reply["choices"][0]["message"]["content"] == "<f>xxx."


def test_many_optional_properties_with_many_tokens_that_end_a_value():
    endings = [f'{letter}", "'.encode() for letter in "abcdefghijklmnopqrstuvwxyz"]
    endings += [b'",' + b"\n" * count + b'"' for count in range(40)]
    texts = [bytes([byte]) for byte in range(END)] + [b"end", *endings]
    schema = {"properties": {f"p{n}": {"type": "string"} for n in range(2000)}}
    grammar = answer_grammar(StructuredOutputs(json=schema))
    matcher = GrammarCompiler(GrammarVocab(texts, [END], [END])).compile(
        final_grammar(grammar, after_reasoning=False)
    )
    assert admits(matcher, '{"p0": "a", "p1999": "b"}')
