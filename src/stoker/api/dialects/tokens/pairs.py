"""Builds the prompts of a scoring request, each of which is the same query beside another item.

The query may be long and the items many, so the query is tokenised once and stored once.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from stoker.api.generate.memory import BYTES_PER_LISTED_ID, BYTES_PER_PACKED_ID
from stoker.contract.budget import MemoryMeter
from stoker.contract.errors import RequestError
from stoker.engine.prepare.prompts import PromptChecker
from stoker.tokenizer.windows import OVERLAP

TextOrIds = str | list[int]


class PairPrompt(NamedTuple):
    """One prompt, as a range of the query's tokens with its own tokens on either side."""

    before: Sequence[int]
    query_range: range
    after: Sequence[int]

    @property
    def length(self) -> int:
        return len(self.before) + len(self.query_range) + len(self.after)


class _QueryEdge(NamedTuple):
    """The end of a long query that touches the items."""

    text: str
    tokens: list[int]  # of that text alone


class Pairs:
    def __init__(
        self,
        checker: PromptChecker,
        query: TextOrIds,
        items: Sequence[TextOrIds],
        *,
        item_first: bool,
        add_special_tokens: bool,
    ) -> None:
        """Raises `RequestError` if any prompt is empty, is too long or has an unknown id."""
        self._checker = checker
        self._item_first = item_first
        self._special_tokens = checker.windows.special_tokens if add_special_tokens else ([], [])
        self._query = query
        self._query_tokens = self._tokenize(query)
        self._query_edge = self._find_query_edge()
        self.prompts: list[PairPrompt] = []

        meter = MemoryMeter(what="items", param="items")
        meter.add(BYTES_PER_LISTED_ID * len(self._query_tokens))
        for item in items:
            before, query_range, after = self._pair_with(item)
            prompt = PairPrompt(array("i", before), query_range, array("i", after))
            if not prompt.length:
                raise RequestError("The prompt has no tokens.", "prompt")
            checker.check_length(prompt.length)
            meter.add(BYTES_PER_PACKED_ID * (len(before) + len(after)))
            self.prompts.append(prompt)

    def tokens(self, prompt: PairPrompt) -> list[int]:
        from_query = self._query_tokens[prompt.query_range.start : prompt.query_range.stop]
        return [*prompt.before, *from_query, *prompt.after]

    def _find_query_edge(self) -> _QueryEdge | None:
        query = self._query
        if not isinstance(query, str) or len(query) <= 2 * OVERLAP:
            return None
        if self._item_first:
            return _QueryEdge(query[:OVERLAP], self._tokenize(query[:OVERLAP]))
        if seam := self._checker.windows.find_overlap(query, self._query_tokens):
            num_characters, tokens = seam
            return _QueryEdge(query[-num_characters:], tokens)
        return None

    def _pair_with(self, item: TextOrIds) -> PairPrompt:
        opening, closing = self._special_tokens
        if isinstance(item, str) and isinstance(self._query, str):
            before, query_range, after = self._join_texts(self._query, item)
            return PairPrompt([*opening, *before], query_range, [*after, *closing])
        # Otherwise the two are tokenised apart, and only a text that leads gets special tokens.
        leading = item if self._item_first else self._query
        if not isinstance(leading, str):
            opening = []
            closing = []
        item_tokens = self._tokenize(item)
        whole_query = range(len(self._query_tokens))
        if self._item_first:
            return PairPrompt(opening + item_tokens + closing, whole_query, [])
        return PairPrompt(opening, whole_query, closing + item_tokens)

    def _join_texts(self, query: str, item: str) -> PairPrompt:
        """Returns the tokens of the two texts as one, without special tokens.

        A token may span both, so the query's edge is tokenised again together with the item. That
        is spliced on where it agrees with the query's tokens. Failing that, all is tokenised anew.
        """
        windows = self._checker.windows
        edge = self._query_edge
        if edge and self._item_first:
            joined = self._tokenize(item + edge.text)
            if cut := windows.find_join(joined, edge.tokens, self._query_tokens):
                joined_end, query_start = cut
                query_range = range(query_start, len(self._query_tokens))
                return PairPrompt(joined[:joined_end], query_range, [])
        elif edge:
            joined = self._tokenize(edge.text + item)
            if cut := windows.find_join(self._query_tokens, edge.tokens, joined):
                query_end, joined_start = cut
                return PairPrompt([], range(query_end), joined[joined_start:])
        text = item + query if self._item_first else query + item
        return PairPrompt(self._tokenize(text), range(0), [])

    def _tokenize(self, part: TextOrIds) -> list[int]:
        if isinstance(part, str):
            return self._checker.encode(part, add_special_tokens=False, must_fit=True)
        self._checker.check_length(len(part))
        self._checker.check_ids("prompt", part)
        return part
