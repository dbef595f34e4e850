"""Replies that are a series of messages: their headers, and the grammars that hold them."""

import pytest

from stoker.text.grammar.grammars import calls_grammar, final_grammar
from stoker.text.replies.parser import ReplyParser, ReplyShape
from stoker.text.replies.scanner import Scanner
from stoker.text.tools import Tool
from support.text.grammars import LEXICON, admits
from support.text.parsing import FORMATS, TOOLS, parse, parsed, reasoning_beside, write_reply

NEXT = "<|end|><|start|>assistant"
ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = "<|channel|>final<|message|>"
NOW = [("now", {})]
MUSE_NOW = '<atem:function_calls><atem:invoke name="now"></atem:invoke></atem:function_calls>'


def shape_of(name="openai", phase="undecided", **more):
    return ReplyShape(reasoning_beside(name, None), phase, FORMATS[name], TOOLS, **more)


def read(shape, reply):
    assert parse(shape, *reply) == parse(shape, reply)
    return parsed(shape, reply)


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.now <|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.now<|constrain|>json<|message|>",
        "<|channel|>analysis to=functions.now code<|message|>",
        " to=functions.now<|channel|>commentary json<|message|>",
        " to=functions.nowcommentary json<|message|>",
        "<|channel|>commentary to=functions.now<|channel|>commentary<|message|>",
        "<|channel|>commentary to=now<|message|>",
    ],
)
@pytest.mark.parametrize("body", ["{}", " {}\n", "{}}<|call|>", ""])
def test_each_spelling_of_a_calls_header(header, body):
    assert read(shape_of(), f"{ANALYSIS}Hm.{NEXT}{header}{body}") == ("Hm.", "", NOW)


@pytest.mark.parametrize(
    "reply, want",
    [
        (f"{FINAL} Two\n", ("", " Two\n", [])),
        (f"{ANALYSIS}A{NEXT}{ANALYSIS}B{NEXT}{FINAL}C<|return|>", ("A\nB", "C", [])),
        (f"<|channel|>commentary<|message|>A{NEXT}{FINAL}B", ("", "A\nB", [])),
        ("<|channel|>final <|constrain|>json<|message|>{}", ("", "{}", [])),
        ("<|channel|>analysis to=python code<|message|>1 + 1", ("1 + 1", "", [])),
        ("<|channel|>commentary to=functions.x<|message|>{}", ("", "", [("x", {})])),
        ("<|channel|>commentary to=functions.x<|message|>No.", ("", "No.", [])),
        (f"{ANALYSIS}Hm.<|end|>Yes.", ("Hm.", "Yes.", [])),
        (f"{ANALYSIS}Hm.{NEXT}", ("Hm.", "", [])),
        ("final words, assistant to=do", ("", "final words, assistant to=do", [])),
        ("An assistant to=do", ("", "An assistant to=do", [])),
    ],
)
def test_a_header_says_what_its_body_is(reply, want):
    assert read(shape_of(), reply) == want


@pytest.mark.parametrize("text", ["Use `<|end|>` here.", "The <|channel|> and <|message|> tags."])
def test_a_body_may_mention_a_tag(text):
    assert read(shape_of(), f"{ANALYSIS}{text}{NEXT}{FINAL}{text}") == (text, text, [])


@pytest.mark.parametrize(
    "reply, want",
    [
        (f" to=now<|message|>{MUSE_NOW}\n{MUSE_NOW}", ("", "", NOW * 2)),
        (" to=now.now<|message|>" + MUSE_NOW.replace("now", "now.now"), ("", "", NOW)),
        (f" to=self<|message|>{MUSE_NOW}", (MUSE_NOW, "", [])),
        (f" to=user<|message|>{MUSE_NOW}", ("", MUSE_NOW, [])),
        ("<|message|>Hi.<|eot|>", ("", "Hi.", [])),
    ],
)
def test_muses_calls_count_only_in_a_message_to_a_tool(reply, want):
    assert read(shape_of("muse_glimmer"), reply) == want


def test_a_reply_begins_where_the_prompt_left_off():
    reasoning = shape_of().reasoning
    prompts = {"undecided": NEXT, "thinking": ANALYSIS, "answer": FINAL}
    assert [reasoning.phase_after(prompt) for prompt in prompts.values()] == list(prompts)
    assert read(shape_of(phase="thinking"), f"final{NEXT}{FINAL}B") == ("final", "B", [])
    assert read(shape_of(phase="answer"), " final") == ("", " final", [])


def test_a_call_is_text_if_the_request_allows_none():
    shape = shape_of()._replace(tool_format=None, tools={})
    assert read(shape, FORMATS["openai"].write(NOW)) == ("", "{}", [])


def test_an_answer_in_a_format_may_quote_a_whole_message():
    answer = f'"{NEXT}{ANALYSIS}"'
    shape = shape_of(constraint="format")
    assert read(shape, f"{ANALYSIS}Hm.{NEXT}{FINAL}{answer}") == ("Hm.", answer, [])


@pytest.mark.parametrize("name", ["openai", "muse_glimmer"])
def test_a_header_that_repeats_its_recipient_is_read_a_bounded_number_of_times(name, monkeypatch):
    lengths, take = [], Scanner.take
    monkeypatch.setattr(Scanner, "take", lambda self, n: lengths.append(n + 1) or take(self, n))

    def characters_read(count):
        lengths.clear()
        parse(shape_of(name), *[" to=functions.now"] * count)
        return sum(lengths)

    assert characters_read(400) < 5 * characters_read(100)


def test_only_a_reasoning_body_counts_as_thinking():
    parser = ReplyParser(shape_of())
    states = []
    for text in ("<|channel|>", "analysis<|message|>Hm", ".", f"{NEXT}{FINAL}Yes"):
        parser.feed(text)
        states.append(parser.thinking)
    assert states == [False, True, True, False]


@pytest.mark.parametrize("name", ["openai", "muse_glimmer"])
@pytest.mark.parametrize("begins_in_text", [False, True])
def test_a_strict_tool_is_bound_after_any_messages(name, begins_in_text):
    form = FORMATS[name]
    channels = form.channels
    # This name begins like Muse's channel `user`.
    tool = Tool("update", {"properties": {"a": {"const": 1}}, "required": ["a"]}, strict=True)
    grammar = calls_grammar(
        form, [tool], parallel=True, after_text=True, begins_in_text=begins_in_text
    )
    matcher = LEXICON.compile(final_grammar(grammar, after_reasoning=False))
    header = "" if begins_in_text else channels.header(channels.answers[0])
    assert admits(matcher, header + "Only < text.")
    assert not admits(matcher, header + "Text." + channels.start)
    in_text = shape_of(name, "answer", constraint="strict")._replace(tools={"update": tool})
    for value in (1, 2):
        calls = [("update", {"a": value})]
        reply = write_reply(in_text, "", "Text.", form.write(calls))
        assert admits(matcher, header + reply) == (value == 1)
        if not begins_in_text:
            assert admits(matcher, form.write(calls)) == (value == 1)
        assert parsed(in_text, reply) == ("", "Text.", calls)
