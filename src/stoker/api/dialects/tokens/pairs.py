"""Prompts that are each one query beside an item. The query is tokenised and held once."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from stoker.api.generate.sampling import Tally
from stoker.contract.errors import RequestError
from stoker.engine.prepare.prompts import PromptChecker
from stoker.tokenizer.windows import OVERLAP

Part = str | list[int]


class Row(NamedTuple):
    """One prompt: its own tokens on either side of the query's tokens at the places `shared`."""

    before: Sequence[int]
    shared: range
    after: Sequence[int]

    @property
    def length(self) -> int:
        return len(self.before) + len(self.shared) + len(self.after)


class Pairs:
    """Raises the error of any prompt that is empty, too long or holds a bad id."""

    def __init__(
        self,
        checker: PromptChecker,
        query: Part,
        items: Sequence[Part],
        *,
        item_first: bool,
        add_special_tokens: bool,
    ) -> None:
        self._checker, self._item_first = checker, item_first
        self._special = checker.windows.special_tokens if add_special_tokens else ([], [])
        self._query, self._shared = query, self._tokens(query)
        # The end of a long query that touches the items, and that text's own tokens.
        self._edge: tuple[str, list[int]] | None = None
        if isinstance(query, str) and len(query) > 2 * OVERLAP:
            if item_first:
                self._edge = query[:OVERLAP], self._tokens(query[:OVERLAP])
            elif seam := checker.windows.find_overlap(query, self._shared):
                self._edge = query[-seam[0] :], seam[1]
        self.rows: list[Row] = []
        tally = Tally("items", "items")
        tally.add(8 * len(self._shared))
        for item in items:
            before, shared, after = self._row(item)
            self.rows.append(Row(array("i", before), shared, array("i", after)))
            if not self.rows[-1].length:
                raise RequestError("The prompt has no tokens.", "prompt")
            checker.check_length(self.rows[-1].length)
            tally.add(4 * (len(before) + len(after)))

    def tokens(self, row: Row) -> list[int]:
        return [*row.before, *self._shared[row.shared.start : row.shared.stop], *row.after]

    def _row(self, item: Part) -> Row:
        opening, closing = self._special
        if isinstance(item, str) and isinstance(self._query, str):
            before, shared, after = self._joined(self._query, item)
            return Row([*opening, *before], shared, [*after, *closing])
        # Otherwise the two are tokenised apart, and only a text that leads gets special tokens.
        if not isinstance(item if self._item_first else self._query, str):
            opening, closing = [], []
        own, whole = self._tokens(item), range(len(self._shared))
        if self._item_first:
            return Row(opening + own + closing, whole, [])
        return Row(opening, whole, closing + own)

    def _joined(self, query: str, item: str) -> Row:
        """A token may span the two texts, so the query's edge is tokenised again with the item."""
        if self._edge:
            edge, overlap = self._edge
            if self._item_first:
                own = self._tokens(item + edge)
                if cut := self._checker.windows.find_join(own, overlap, self._shared):
                    return Row(own[: cut[0]], range(cut[1], len(self._shared)), [])
            else:
                own = self._tokens(edge + item)
                if cut := self._checker.windows.find_join(self._shared, overlap, own):
                    return Row([], range(cut[0]), own[cut[1] :])
        return Row(self._tokens(item + query if self._item_first else query + item), range(0), [])

    def _tokens(self, part: Part) -> list[int]:
        if isinstance(part, str):
            return self._checker.encode(part, add_special_tokens=False, must_fit=True)
        self._checker.check_length(len(part))
        self._checker.check_ids("prompt", part)
        return part
