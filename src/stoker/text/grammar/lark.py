"""Writes the building blocks of grammars in llguidance's dialect of Lark."""

import json

from stoker.contract.errors import short_repr
from stoker.text.grammar.normalise import forbid_undeclared_properties
from stoker.text.grammar.rewrites import rewrite_keywords
from stoker.text.schemas import Schema

MAX_GRAMMAR_LENGTH = 2**20  # characters
ANY_TEXT = "/(?s:.*)/"

# A layout is a set of llguidance's options for the white space in JSON.
# This one allows enough for any indentation, but a model cannot pad without end.
LOOSE_JSON = {"whitespace_pattern": r"[ \t\r\n]{1,40}"}
# Chat templates write JSON this way, so a call comes back in the next prompt with the same tokens.
TIGHT_JSON = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_MAX_TAG_LENGTH = 32  # characters, each of which nests one more group in a regex
_MAX_TAGS = 4  # each is one more regex to intersect


def json_value(schema: Schema | bool, layout: Schema, *, lenient: bool = False) -> str:
    """Returns the grammar of JSON that matches a normalised schema, which it may modify.

    With `lenient`, llguidance ignores the keywords that it cannot enforce.
    """
    schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
    forbid_undeclared_properties(schema)
    options = layout | {"lenient": True} if lenient else layout
    rewritten = rewrite_keywords(schema, lenient=lenient)
    return "%json " + json.dumps(rewritten | {"x-guidance": options})


def json_layout(whitespace_pattern: str) -> Schema:
    """Returns the layout whose white space matches a regex. An empty regex allows none."""
    if whitespace_pattern:
        return {"whitespace_pattern": whitespace_pattern}
    return {"whitespace_flexible": False}


def nested(grammar: str) -> str:
    """Wraps a whole grammar for use inside another. Its rule names stay private to it."""
    return f"%lark {{\n{grammar}\n}}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def text_without(*excluded: str) -> str:
    """Returns a terminal for any text that contains none of these strings.

    Short tags are excluded by plain regexes, and only the rest by a complement (`~`). When a text
    of limited length meets a complement, llguidance tries every length, and gives up in the middle
    of the reply if there are hundreds.
    """
    tags = [text for text in excluded if _is_simple_tag(text)][:_MAX_TAGS]
    terminals = [_text_without_tag(tag) for tag in tags]
    if others := [text for text in excluded if text not in tags]:
        any_other = " | ".join(map(literal, others))
        terminals.append(f"~({ANY_TEXT} ({any_other}) {ANY_TEXT})")
    return " & ".join(terminals)


def _is_simple_tag(text: str) -> bool:
    """Returns whether the text is short, and its first character does not occur in it again."""
    return 1 < len(text) <= _MAX_TAG_LENGTH and text[0] not in text[1:]


def _text_without_tag(tag: str) -> str:
    first, *rest = (rf"\x{{{ord(character):x}}}" for character in tag)
    # After the tag's first character the text may end, differ, or agree and differ later. The
    # regex for that is built from the tag's last character backwards.
    not_the_rest = ""
    for character in reversed(rest):
        choices = [f"[^{first}{character}][^{first}]*"]
        if not_the_rest:
            choices.append(character + not_the_rest)
        not_the_rest = f"({'|'.join(choices)})?"
    return f"/[^{first}]*({first}{not_the_rest})*/"


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, use_ascii='d')}/" if pattern else '""'


def from_lark_or_gbnf(grammar: str) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    if not grammar.strip():
        raise ValueError("grammar is empty")
    try:
        return any_to_lark(grammar.lstrip("\ufeff").replace("\r\n", "\n"))
    except Exception as error:  # the converter raises nothing narrower
        raise ValueError(
            f"grammar is neither Lark with a start rule nor GBNF: {short_repr(str(error), 150)}"
        ) from None


def check_length(length: int) -> None:
    """Raises `ValueError` if a grammar of this many characters is too long."""
    if length > MAX_GRAMMAR_LENGTH:
        raise ValueError(f"its grammar is over the limit of {MAX_GRAMMAR_LENGTH} characters")
