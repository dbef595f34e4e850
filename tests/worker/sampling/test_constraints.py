"""Structured output, forced calls, thinking budgets and bad words, on a random model."""

import json
import re
from concurrent.futures import Future

import jsonschema
import pytest

from stoker import LLM, SamplingParams
from stoker.contract.messages import ConstraintSpec, GrammarVocab, Submit, Thinking
from stoker.engine.prepare import constraints
from stoker.text.formats import TOOL_FORMATS
from stoker.text.grammar.grammars import calls_grammar, final_grammar
from stoker.text.replies.parser import ReplyShape
from stoker.text.tools import Tool
from stoker.worker.sampling.constraints import ConstraintState, GrammarCompiler
from support.checkpoints.editing import copy_model, edit_json
from support.checkpoints.tiny import END
from support.text.parsing import FORMATS, INLINE_FORMATS, parsed

SHORT = {"type": "string", "maxLength": 5}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": SHORT | {"minLength": 1, "description": "raw, where markup allows"},
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "path": SHORT | {"format": "path"},
        "mode": {"$ref": "#/$defs/mode"},
        "maybe": {"anyOf": [SHORT, {"type": "null"}]},
        "either": {"anyOf": [SHORT, {"type": "boolean"}]},
        "table": {"type": "object", "propertyNames": {"type": "string"}, "maxProperties": 0},
        "count": {"type": "integer", "minimum": -3, "maximum": 40},
        "list": {"type": "array", "items": {"$ref": "#/properties/mode"}, "maxItems": 2},
    },
    "$id": "urn:edit",
    "required": ["name", "mode", "count"],
    "additionalProperties": False,
    "$defs": {"mode": {"type": "string", "enum": ["1", "true", "a b"]}},
}
TIGHT = {"disable_any_whitespace": True}


def replies(llm, wanted, n=12, prompt="Say:", **more):
    fields = {"seed": 1, "temperature": 5, "max_tokens": 480} | more
    params = SamplingParams(structured_outputs=wanted, n=n, **fields)
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs


def texts(llm, wanted, **more):
    outputs = replies(llm, wanted, **more)
    assert {output.finish_reason for output in outputs} == {"stop"}
    return [output.text for output in outputs]


@pytest.mark.parametrize("layout", [{}, TIGHT, {"whitespace_pattern": ""}])
def test_json_fits_its_schema(llm, layout):
    found = texts(llm, {"json": json.dumps(SCHEMA), **layout})
    for text in found:
        jsonschema.validate(json.loads(text), SCHEMA)
    assert len(set(found)) == len(found)
    assert any("\n" in text for text in found) == (not layout)


@pytest.mark.parametrize(
    "wanted, pattern",
    [
        ({"regex": r"\d{3}/é+"}, r"[0-9]{3}/é+"),
        ({"choice": ["a", 'a "b"', "🙂\n"]}, 'a|a "b"|🙂\n'),
        ({"grammar": 'start: "(" start? ")"'}, r"\(+\)+"),
        ({"grammar": '\ufeffroot ::= word " " word\r\nword ::= [x-z] [x-z]?\r\n'}, "[x-z]+ [x-z]+"),
        ({"json_object": True, **TIGHT}, r"(?s)\{.*\}"),
    ],
)
def test_other_kinds_of_structure(llm, wanted, pattern):
    bias = {ord("}"): 30, ord('"'): 20}
    assert all(re.fullmatch(pattern, text) for text in texts(llm, wanted, logit_bias=bias))


def test_an_object_gets_only_the_properties_that_it_lists(llm):
    one, two = (
        {"type": "object", "properties": {key: {"const": 1}}, "required": [key]} for key in "ab"
    )
    more = {"logit_bias": {ord(","): 100}, "n": 1, "max_tokens": 30}
    assert texts(
        llm,
        {"json": {"items": one, "type": "array", "minItems": 1, "maxItems": 1}, **TIGHT},
        **more,
    ) == ['[{"a": 1}]']
    for schema in (one | {"additionalProperties": True}, {"allOf": [one, two]}):
        assert replies(llm, {"json": schema, **TIGHT}, **more)[0].text.startswith('{"a": 1, "')


def test_a_structural_tag_binds_what_follows_its_trigger(llm):
    structure = {"begin": "<f>", "schema": {"const": 7}, "end": "</f>"}
    wanted = {"structural_tag": json.dumps({"structures": [structure], "triggers": ["<"]})}
    allowed = list(b"ab<f>/7")
    found = "".join(
        o.text + "|" for o in replies(llm, wanted, allowed_token_ids=allowed, max_tokens=40)
    )
    assert "<f>7</f>" in found and re.fullmatch(r"([^<]|<f>7</f>|<[f>7</]*\|)*", found)


@pytest.fixture(scope="module")
def roomy_llm(tiny):
    with LLM(tiny, dtype="float32", max_model_len=1024) as model:
        yield model


@pytest.mark.parametrize("name", FORMATS)
def test_a_forced_call_always_fits_its_schema(request, name):
    has_long_tags = "DSML" in FORMATS[name].call_layout  # each of their bytes is a token here
    llm = request.getfixturevalue("roomy_llm" if has_long_tags else "llm")
    options = {"n": 24, "max_tokens": 960 if has_long_tags else 480}
    tools = {"edit": Tool("edit", SCHEMA, strict=True), "e": Tool("e", {}, strict=True)}
    form, seen = FORMATS[name], set()
    grammar = calls_grammar(form, tools.values(), parallel=True)
    shape = ReplyShape(tool_format=form, tools=tools, constraint="calls")
    for output in replies(llm, {"grammar": grammar}, logit_bias={END: 8, ord("]"): 8}, **options):
        if output.finish_reason == "stop":
            _, text, calls = parsed(shape, output.text)
            assert calls and not text
            for called, arguments in calls:
                jsonschema.validate(arguments, SCHEMA if called == "edit" else {"const": {}})
                seen |= {called, *arguments}
    assert seen >= {"edit", "e", "name", "mode", "count"} and len(seen) > 7


@pytest.mark.parametrize("name", INLINE_FORMATS)
def test_every_way_into_a_strict_call_is_bound(name):
    form = FORMATS[name]
    lexicon = GrammarCompiler(
        GrammarVocab([bytes([byte]) for byte in range(256)] + [b"end"], [256], [256])
    )
    tools = [Tool("edit", SCHEMA, strict=True), Tool("lax", SCHEMA)]
    grammar = calls_grammar(form, tools, parallel=True, after_text=True)

    def fits(text):
        matcher, tokens = (
            lexicon.compile(final_grammar(grammar, after_reasoning=False)),
            text.encode(),
        )
        return matcher.try_consume_tokens(list(tokens)) == len(tokens) and matcher.is_accepting()

    assert fits("") and fits("Only < text.") and fits(form.write([("lax", {"count": 99})]))
    for count, good in ((1, True), (99, False)):
        written = form.write([("edit", {"name": "a", "mode": "1", "count": count})])
        rest = written.removeprefix(form.openers[0])
        ways = [each + (rest.partition(each)[2] or rest) for each in form.openers]
        for way in [*ways, *("Text. " + way for way in ways), *([rest] if form.bare_start else [])]:
            assert fits(way) == good, way


def test_a_schema_that_markup_cannot_hold_is_refused():
    tool = Tool("f", {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, strict=True)
    with pytest.raises(ValueError, match="'anyOf' at the top of the parameters of 'f'"):
        calls_grammar(TOOL_FORMATS["glm47"], [tool], parallel=False)


CHAIN = "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(50_000)) + 'r50000: "a"'


@pytest.mark.parametrize(
    "wanted, cause",
    [
        ({"json": {"properties": {"age": 7}}}, "'schema.properties.age' must be a schema, not 7"),
        ({"json": {"type": "text"}}, "text"),
        ({"json": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": False}, "Unsatisfiable"),
        ({"json": "{"}, "not JSON"),
        ({"regex": "(ab"}, "unclosed group"),
        ({"choice": []}, "empty list"),
        ({"grammar": " "}, "empty"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "start: start"}, "cannot be enforced"),
        ({"grammar": "nonsense"}, "neither Lark"),
        ({"grammar": CHAIN}, "too deeply nested"),  # this overflows llguidance's stack
        ({"choice": ["x" * 2**20]}, "over the limit"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"json_object": False}, "exactly one"),
        ({"structural_tag": {"format": {}}}, "structures and triggers.*`type`"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_grammar_is_refused_with_its_fault(llm, wanted, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        replies(llm, wanted)
    assert len(str(refusal.value)) < 300
    assert texts(llm, {"choice": [cause]}, n=1) == [cause]


def test_compiling_has_a_time_limit(llm, monkeypatch):
    slow = {"properties": {f"a{n}": {} for n in range(500)}}
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="over 0 seconds"):
        patch.setattr(constraints, "COMPILE_SECONDS", 0)
        replies(llm, {"json": slow})
    assert texts(llm, {"regex": "after"}, n=1) == ["after"]


def test_a_finished_grammar_ends_whatever_else_says_not_to(llm):
    for more in (
        {"min_tokens": 50},
        {"ignore_eos": True},
        {"allowed_token_ids": list(b"truefals")},
    ):
        assert {*texts(llm, {"json": {"type": "boolean"}}, **more)} == {"true", "false"}
    assert {*texts(llm, {"regex": "a{1,9}"}, min_tokens=50)} == {"a" * 9}


def test_masks_that_leave_no_token_end_that_request_alone(llm, server):
    with pytest.raises(ValueError, match="bans every allowed token"):
        replies(llm, None, allowed_token_ids=[ord("a")], bad_words=["a"])
    sound = SamplingParams(seed=1)
    stuck = SamplingParams(structured_outputs={"regex": "ab"}, bad_words=["b"])
    alone, (ended, beside) = llm.generate("x", sound)[0], llm.generate(["x", "x"], [stuck, sound])
    assert (ended.outputs[0].text, ended.outputs[0].finish_reason) == ("a", "error")
    assert beside.outputs == alone.outputs
    body = {"prompt": "x", "guided_regex": "ab", "allowed_token_ids": [ord("a")]}
    reply = server.http.post("/v1/completions", json=body)
    assert reply.status_code == 400 and "allow no further" in reply.text
    assert server.events("/v1/completions", **body)[-1]["error"]["code"] == 400


def test_bad_words_are_never_made(llm):
    fields = {"allowed_token_ids": list(b"abc"), "max_tokens": 100, "prompt": "ab"}
    free = "|".join(output.text for output in replies(llm, None, **fields))
    made = [output.text for output in replies(llm, None, bad_words=["abc", "ca"], **fields)]
    assert "abc" in free and "ca" in free and not re.search("abc|ca", "|".join(made))
    assert any(text.startswith("c") for text in made)  # the prompt is no part of a word


def test_listed_tokens_are_scored_in_place_of_the_best(llm):
    (best,) = replies(llm, None, n=1, max_tokens=1, logprobs=20, temperature=0)
    first, *_, last = best.logprobs[0]
    (listed,) = replies(llm, None, n=1, max_tokens=1, logprob_token_ids=[last], temperature=0)
    assert listed.logprobs[0] == {token: best.logprobs[0][token] for token in (first, last)}


@pytest.fixture(scope="module")
def reasoner(tiny):
    closing = {"reasoning_end_str": " Enough.</think>"}
    settings = {"reasoning_parser": "qwen3", "reasoning_config": closing, "max_model_len": 512}
    with LLM(tiny, kv_cache_memory_bytes=140_000, max_num_batched_tokens=7, **settings) as model:
        yield model


def test_a_grammar_binds_the_answer_and_leaves_the_reasoning_alone(reasoner):
    fields = {"prompt": "<think>\n", "thinking_token_budget": 30, "n": 4}
    free = replies(reasoner, None, max_tokens=60, min_tokens=60, **fields)
    for plain, bound in zip(
        free, replies(reasoner, {"json": SCHEMA, **TIGHT}, **fields), strict=True
    ):
        assert bytes(bound.token_ids[30:46]) == b" Enough.</think>"
        assert bound.token_ids[:46] == plain.token_ids[:46]
        jsonschema.validate(json.loads(bound.text.partition("</think>")[2]), SCHEMA)


@pytest.mark.parametrize("name", INLINE_FORMATS)
def test_a_thinking_budget_ends_at_a_call_but_not_at_a_mention_of_its_tag(name):
    form = FORMATS[name]
    opener, call = form.openers[0], form.write([("edit", {"name": "a"})])

    def first_forced(text, budget):
        """How many tokens, of one byte each, are made before the thought is closed."""
        pattern = form.call_start_pattern.encode()
        wanted = ConstraintSpec(None, Thinking(True, b"<think>", b"</think>", budget, [0], pattern))
        wanted.prepared = Future()
        texts = [bytes([byte]) for byte in range(256)]
        wanted.prepared.set_result((GrammarCompiler(GrammarVocab(texts, [], [])), None))
        guide = ConstraintState(wanted)
        for count, token in enumerate(text.encode()):
            if guide.forced() is not None:
                return count
            guide.read(token)
        return None

    assert first_forced(f"No {opener} is needed for this sum, which is nine.", 40) == 40
    for budget in (len(opener.encode()), len(opener.encode()) + 3, 60):
        assert first_forced(opener + call.removeprefix(opener) + "x" * 99, budget) is None
    assert first_forced(opener + " " * 400, 30) == 30 + 128


def test_guided_replies_are_the_same_batched_preempted_and_resumed(reasoner, monkeypatch):
    fields = {"structured_outputs": {"json": SCHEMA, **TIGHT}, "thinking_token_budget": 9}
    params = [SamplingParams(seed=n, max_tokens=300, bad_words=["1"], **fields) for n in range(8)]
    alone = [reasoner.generate("<think>", each)[0].outputs[0].token_ids for each in params]
    assert sum(map(len, alone)) > 512  # more than the cache holds
    assert [r.outputs[0].token_ids for r in reasoner.generate(["<think>"] * 8, params)] == alone

    worker = reasoner._engine.replicas[0]._ranks
    send = worker.send
    for made in (5, 12, 25, 26, 40):  # in thought, in the closing words, and in the answer

        def resumed(*messages, made=made):
            for each in messages:
                if isinstance(each, Submit):
                    each.request.tokens = each.request.tokens + alone[0][:made]
            send(*messages)

        monkeypatch.setattr(worker, "send", resumed)
        assert reasoner.generate("<think>", params[0])[0].outputs[0].token_ids == alone[0][made:]


def test_markers_may_be_special_tokens(tiny, tmp_path):
    folder = copy_model(tiny, tmp_path)
    edit_json(
        folder / "tokenizer_config.json", additional_special_tokens=["<think>", "</think>", "<pad>"]
    )
    with LLM(folder, reasoning_parser="glm45", max_model_len=512) as model:
        fields = {"prompt": "<think>", "thinking_token_budget": 0, "logit_bias": {260: 100}}
        for output in replies(model, {"regex": "[a-z<>]{5}"}, **fields):
            assert output.token_ids[0] == 259 and 260 not in output.token_ids
            assert re.fullmatch("</think>\n*[a-z<>]{5}", output.text)
        fields = {"prompt": "<think>", "logit_bias": {END: 100}, "temperature": 0}
        assert texts(model, {"choice": ["owed"]}, n=1, **fields)[0].split(">")[1].strip() == "owed"


def test_masks_work_on_the_torch_backend(tiny):
    with LLM(tiny, backend="torch", max_model_len=64) as model:
        assert {*texts(model, {"choice": ["yes", "no"]})} == {"yes", "no"}
