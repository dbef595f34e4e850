"""Rewrites a schema's `pattern` for llguidance, whose regular expressions cannot look around.

Look-aheads at a pattern's start are conditions on the whole string, so each becomes a pattern of
its own. That is how Zod and Pydantic write an email address, a host name or a decimal.
"""

import re

# The next unit of a regular expression: an escape, a class, a group's opening, or a character.
_UNIT = re.compile(
    r"\\[pPu]\{\w*\}|\\u\w{4}|\\x\w{2}|\\.|\[(?:\\.|[^\]\\])*+\]?|\((?:\?(?:<?[=!]|:))?|.",
    re.DOTALL,
)
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_BOUNDARIES = (r"\b", r"\B")
_CHARACTER = re.compile(r"\[.+\]|\\[^bBAzZk1-9].*|[^\\()\[\]{}|*+?^$]", re.DOTALL)
_LONGEST_NEGATED = 32  # characters; each one nests a group


def plain_patterns(pattern: str, *, lax: bool) -> list[str]:
    """Patterns that a string has to match all of, in place of this one.

    An assertion with no equivalent is dropped if `lax`, and else left for llguidance to refuse.
    """
    units = _UNIT.findall(pattern)
    if not any(unit in _LOOKAROUNDS or unit in _BOUNDARIES for unit in units):
        return [pattern]
    conditions: list[str] = []
    if units[0] == "^" and len(_alternatives(units)) == 1:
        kept, at = ["^"], 1
        while units[at : at + 1] in (["(?="], ["(?!"]):
            end = _group_end(units, at)
            found = _conditions(units[at], units[at + 1 : end - 1])
            if found:
                conditions += found
            else:
                kept += units[at:end]
            at = end
        units = kept + units[at:]
    return ["".join(_without_assertions(units) if lax else units), *conditions]


def _conditions(opening: str, inner: list[str]) -> list[str]:
    """The patterns that say what one look-ahead does, or none if there are no such patterns."""
    if any(unit in _LOOKAROUNDS or unit in _BOUNDARIES for unit in inner):
        return []
    if opening == "(?=":
        return [f"^(?:{''.join(inner)})"]
    if inner[:1] in (["("], ["(?:"]) and _group_end(inner, 0) == len(inner):
        inner = inner[1:-1]
    negations = [
        _negation(each[1:] if each[:1] == ["^"] else each) for each in _alternatives(inner)
    ]
    return negations if all(negations) else []


def _negation(units: list[str]) -> str:
    """A pattern for the strings that do not begin with a match of `units`, for the usual forms."""
    match units:
        case [".", "*", one] if _is_character(one):
            return f"^{_other_than(one)}*$"
        case [".", "*", one, again] if one == again and _is_character(one):
            return f"^(?:{one}?{_other_than(one)})*{one}?$"
        case [one, "*", "$"] if _is_character(one):
            return _other_than(one)
    to_the_end = units[-1:] == ["$"]
    characters = units[:-1] if to_the_end else units
    if not units or len(characters) > _LONGEST_NEGATED or not all(map(_is_character, characters)):
        return ""
    # At each character the string may end, differ, or agree and go on to differ later.
    later = r"[\s\S]" if to_the_end else ""
    for one in reversed(characters):
        later = f"(?:$|{_other_than(one)}" + (f"|{one}{later})" if later else ")")
    return "^" + later


def _is_character(unit: str) -> bool:
    return bool(_CHARACTER.fullmatch(unit))


def _other_than(character: str) -> str:
    """llguidance lets one class stand inside another."""
    return r"\n" if character == "." else f"[^{character}]"


def _group_end(units: list[str], start: int) -> int:
    """The index after the bracket that closes the group at `start`."""
    depth = 0
    for at in range(start, len(units)):
        depth += units[at].startswith("(") - (units[at] == ")")
        if not depth:
            return at + 1
    return len(units)


def _alternatives(units: list[str]) -> list[list[str]]:
    found: list[list[str]] = [[]]
    depth = 0
    for unit in units:
        depth += unit.startswith("(") - (unit == ")")
        if unit == "|" and not depth:
            found.append([])
        else:
            found[-1].append(unit)
    return found


def _without_assertions(units: list[str]) -> list[str]:
    kept, at = [], 0
    while at < len(units):
        if units[at] in _LOOKAROUNDS:
            at = _group_end(units, at)
            continue
        if units[at] not in _BOUNDARIES:
            kept.append(units[at])
        at += 1
    return kept
