"""Rewrites a schema's `pattern` for llguidance, whose regular expressions cannot look around.

Look-aheads at a pattern's start are conditions on the whole string, so each becomes a pattern of
its own. Zod and Pydantic write an email address, a host name or a decimal with such look-aheads.

The functions here work on a regex as a list of units. A unit is an escape, a character class, the
opening of a group, or a single character.
"""

import re

_UNIT = re.compile(
    r"\\[pPu]\{\w*\}|\\u\w{4}|\\x\w{2}|\\.|\[(?:\\.|[^\]\\])*+\]?|\((?:\?(?:<?[=!]|:))?|.",
    re.DOTALL,
)
_LOOKAHEADS = ("(?=", "(?!")
_LOOKAROUNDS = (*_LOOKAHEADS, "(?<=", "(?<!")
_WORD_BOUNDARIES = (r"\b", r"\B")
# A unit that matches exactly one character.
_CHARACTER = re.compile(r"\[.+\]|\\[^bBAzZk1-9].*|[^\\()\[\]{}|*+?^$]", re.DOTALL)
_MAX_NEGATED_LENGTH = 32  # characters, each of which nests one more group


def plain_patterns(pattern: str, *, lenient: bool) -> list[str]:
    """Returns patterns without assertions, which a string must all match in place of this one.

    An assertion with no equivalent is dropped if `lenient`, and else left for llguidance to refuse.
    """
    units = _UNIT.findall(pattern)
    if not _has_assertions(units):
        return [pattern]
    conditions: list[str] = []
    if units[0] == "^" and len(_alternatives(units)) == 1:
        kept = ["^"]
        start = 1
        while start < len(units) and units[start] in _LOOKAHEADS:
            end = _group_end(units, start)
            if equivalents := _lookahead_patterns(units[start], units[start + 1 : end - 1]):
                conditions += equivalents
            else:
                kept += units[start:end]
            start = end
        units = kept + units[start:]
    if lenient:
        units = _without_assertions(units)
    return ["".join(units), *conditions]


def _has_assertions(units: list[str]) -> bool:
    return any(unit in _LOOKAROUNDS or unit in _WORD_BOUNDARIES for unit in units)


def _lookahead_patterns(opening: str, body: list[str]) -> list[str]:
    """Returns patterns that together mean the same as one look-ahead, or none if it cannot."""
    if _has_assertions(body):
        return []
    if opening == "(?=":
        return [f"^(?:{''.join(body)})"]
    if body[:1] in (["("], ["(?:"]) and _group_end(body, 0) == len(body):
        body = body[1:-1]
    negations = [
        _negation(alternative[1:] if alternative[:1] == ["^"] else alternative)
        for alternative in _alternatives(body)
    ]
    return negations if all(negations) else []


def _negation(units: list[str]) -> str:
    """Returns a pattern for the strings that do not begin with a match of `units`.

    It knows only the usual forms, and returns an empty string for any other.
    """
    match units:
        case [".", "*", unit] if _is_character(unit):
            return f"^{_other_than(unit)}*$"
        case [".", "*", unit, again] if unit == again and _is_character(unit):
            return f"^(?:{unit}?{_other_than(unit)})*{unit}?$"
        case [unit, "*", "$"] if _is_character(unit):
            return _other_than(unit)
    is_anchored = units[-1:] == ["$"]
    characters = units[:-1] if is_anchored else units
    if not units or len(characters) > _MAX_NEGATED_LENGTH:
        return ""
    if not all(map(_is_character, characters)):
        return ""
    # At each character the string may end, differ, or agree and differ later. The pattern for that
    # is built from the last character backwards.
    differs_later = r"[\s\S]" if is_anchored else ""
    for character in reversed(characters):
        choices = ["$", _other_than(character)]
        if differs_later:
            choices.append(character + differs_later)
        differs_later = f"(?:{'|'.join(choices)})"
    return "^" + differs_later


def _is_character(unit: str) -> bool:
    return bool(_CHARACTER.fullmatch(unit))


def _other_than(character: str) -> str:
    """Returns the complement of a unit. That may be a class, since llguidance lets classes nest."""
    return r"\n" if character == "." else f"[^{character}]"


def _depth_change(unit: str) -> int:
    if unit.startswith("("):
        return 1
    return -1 if unit == ")" else 0


def _group_end(units: list[str], start: int) -> int:
    """Returns the index after the bracket that closes the group at `start`."""
    depth = 0
    for index in range(start, len(units)):
        depth += _depth_change(units[index])
        if depth == 0:
            return index + 1
    return len(units)


def _alternatives(units: list[str]) -> list[list[str]]:
    """Splits the units at each `|` that is outside all groups."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    for unit in units:
        depth += _depth_change(unit)
        if unit == "|" and depth == 0:
            alternatives.append([])
        else:
            alternatives[-1].append(unit)
    return alternatives


def _without_assertions(units: list[str]) -> list[str]:
    kept = []
    index = 0
    while index < len(units):
        if units[index] in _LOOKAROUNDS:
            index = _group_end(units, index)
            continue
        if units[index] not in _WORD_BOUNDARIES:
            kept.append(units[index])
        index += 1
    return kept
