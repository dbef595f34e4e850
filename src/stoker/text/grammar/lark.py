"""The pieces that grammars are written from, in llguidance's dialect of Lark."""

import json

from stoker.contract.errors import short_repr
from stoker.text.grammar.rewrites import rewritten
from stoker.text.schemas import Schema, close_objects

MAX_GRAMMAR_LENGTH = 2**20  # characters
ANY_TEXT = "/(?s:.*)/"
# Enough for any indentation, but a model cannot pad without end.
LOOSE_JSON = {"whitespace_pattern": r"[ \t\r\n]{1,40}"}
# As templates write it, so that a call comes back in the next prompt with the same tokens.
TIGHT_JSON = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_LONGEST_TAG = 32  # characters; each one nests a group
_MOST_TAGS = 4  # each is one more expression to intersect


def json_value(schema: Schema | bool, layout: Schema, *, lax: bool = False) -> str:
    """JSON that fits a `checked` schema. If `lax`, a keyword that cannot be enforced is ignored."""
    schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
    close_objects(schema)
    options = layout | {"lenient": True} if lax else layout
    return "%json " + json.dumps(rewritten(schema, lax=lax) | {"x-guidance": options})


def nested(grammar: str) -> str:
    """A grammar inside another. Its rules' names are its own."""
    return f"%lark {{\n{grammar}\n}}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def without(*texts: str) -> str:
    """A terminal for any text that contains none of these.

    Tags are excluded without a complement. To see that a text of limited length has left a
    complement, llguidance tries every length, and gives up in mid-reply if there are hundreds.
    """
    tags = [text for text in texts if 1 < len(text) <= _LONGEST_TAG and text[0] not in text[1:]]
    terminals = [_without_tag(tag) for tag in tags[:_MOST_TAGS]]
    if others := [text for text in texts if text not in tags[:_MOST_TAGS]]:
        terminals.append(f"~({ANY_TEXT} ({' | '.join(map(literal, others))}) {ANY_TEXT})")
    return " & ".join(terminals)


def _without_tag(tag: str) -> str:
    """The tag's first character must not recur in it."""
    first, *rest = (rf"\x{{{ord(character):x}}}" for character in tag)
    # After the first character the text may end, differ, or agree and go on to differ later.
    later = ""
    for one in reversed(rest):
        later = f"([^{first}{one}][^{first}]*" + (f"|{one}{later})?" if later else ")?")
    return f"/[^{first}]*({first}{later})*/"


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
    if length > MAX_GRAMMAR_LENGTH:
        raise ValueError(f"its grammar is over the limit of {MAX_GRAMMAR_LENGTH} characters")
