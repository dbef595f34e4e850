"""Regular expressions that find markers, and the beginnings of markers, in arriving text."""

import re
from collections.abc import Iterable, Sequence
from functools import cache

_PADDING = r"\s{0,4}"  # what a model may put inside a tag, as in `< /parameter >`


class Markers:
    """A set of markers, of which none begins with another."""

    def __init__(self, exact: Sequence[str], padded: Sequence[str]) -> None:
        self.texts = (*exact, *padded)
        spelt = [atoms(text) for text in exact] + [padded_atoms(text) for text in padded]
        # Each marker is one group, so that `lastindex` says which one matched.
        self.whole = _any_of(f"({''.join(each)})" for each in spelt)
        self.whole_or_begun = _any_of(map(whole_or_begun, spelt))

    def text_of(self, match: re.Match[str]) -> str:
        """The marker that `whole` matched, without any padding."""
        assert match.lastindex
        return self.texts[match.lastindex - 1]


@cache
def markers(*exact: str, padded: tuple[str, ...] = ()) -> Markers:
    """Markers come from a format's description and never from a request, so they are few."""
    return Markers([text for text in exact if text], [text for text in padded if text])


def atoms(marker: str) -> list[str]:
    """A pattern for each character of the marker."""
    return [re.escape(character) for character in marker]


def padded_atoms(tag: str) -> list[str]:
    """The same, with optional white space between the tag's words and punctuation."""
    found: list[str] = []
    for part in re.findall(r"\w+|\S", tag):
        found += [_PADDING, *atoms(part)]
    return found[1:]


def whole_or_begun(spelt: Sequence[str]) -> str:
    """A pattern that matches all of the atoms, or their beginning at the end of the text."""
    return spelt[0] + "".join(rf"(?:{atom}|\Z)" for atom in spelt[1:])


def _any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(patterns) or "(?!)")
