"""Regular expressions that find markers in streamed text.

A marker is a fixed string with a meaning, such as `</think>` or `<tool_call>`. A partial marker is
the beginning of one at the very end of the text, which the next token may complete.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cache

NEVER_MATCHES = "(?!)"

_PADDING = r"\s{0,4}"  # the white space that a model may put inside a tag, as in `< /parameter >`


class Markers:
    """A set of markers to search for together. No marker may be a prefix of another.

    The `exact` markers match only as written. The `padded` ones may have white space inside.
    """

    def __init__(self, exact: Sequence[str], padded: Sequence[str]) -> None:
        self._texts = (*exact, *padded)
        spellings = [atoms(text) for text in exact] + [padded_atoms(text) for text in padded]
        # Each marker is one group, so that `lastindex` says which one matched.
        self.complete = _any_of(f"({''.join(spelling)})" for spelling in spellings)
        self.complete_or_partial = _any_of(map(complete_or_partial_pattern, spellings))

    def text_of(self, match: re.Match[str]) -> str:
        """Returns the marker that `complete` matched, without any padding."""
        assert match.lastindex
        return self._texts[match.lastindex - 1]


@cache
def markers(*exact: str, padded: tuple[str, ...] = ()) -> Markers:
    """Returns the compiled set of these markers, leaving out empty strings.

    The cache needs no bound, because markers come from formats and never from requests.
    """
    return Markers([text for text in exact if text], [text for text in padded if text])


def atoms(marker: str) -> list[str]:
    """Returns one pattern for each character. A partial match can end after any such atom."""
    return [re.escape(character) for character in marker]


def byte_atoms(marker: str) -> list[str]:
    """Returns one pattern for each byte of the marker's UTF-8, to be matched against bytes."""
    return [re.escape(chr(byte)) if byte < 128 else rf"\x{byte:x}" for byte in marker.encode()]


def padded_atoms(tag: str) -> list[str]:
    """Returns the tag's atoms, with optional white space between its words and punctuation."""
    patterns: list[str] = []
    for part in re.findall(r"\w+|\S", tag):
        patterns += [_PADDING, *atoms(part)]
    return patterns[1:]


def complete_or_partial_pattern(spelling: Sequence[str]) -> str:
    """Returns a pattern that matches all of these atoms, or the first few at the text's end."""
    return spelling[0] + "".join(rf"(?:{atom}|\Z)" for atom in spelling[1:])


def _any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(patterns) or NEVER_MATCHES)
