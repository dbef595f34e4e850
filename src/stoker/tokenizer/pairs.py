"""How a tokenizer joins two texts, as in BERT's `[CLS] first [SEP] second [SEP]`."""

from typing import NamedTuple

import tokenizers


class Run(NamedTuple):
    """Consecutive special tokens, and the token type of each."""

    tokens: list[int]
    types: list[int]


class PairLayout(NamedTuple):
    before: Run
    between: Run
    after: Run
    first_type: int  # of the first text's tokens
    second_type: int

    @property
    def num_special_tokens(self) -> int:
        return len(self.before.tokens) + len(self.between.tokens) + len(self.after.tokens)

    def without_special_tokens(self) -> "PairLayout":
        return self._replace(before=Run([], []), between=Run([], []), after=Run([], []))

    def join(self, first: list[int], second: list[int]) -> tuple[list[int], list[int]]:
        """Returns the pair's tokens, and their types."""
        tokens = self.before.tokens + first + self.between.tokens + second + self.after.tokens
        types = self.before.types + [self.first_type] * len(first) + self.between.types
        return tokens, types + [self.second_type] * len(second) + self.after.types


def find_pair_layout(backend: tokenizers.Tokenizer) -> PairLayout:
    """Finds the layout by trying a pair, so that a query need not be tokenised for each pair."""
    num_tokens = len(backend.encode("a", add_special_tokens=False))
    pair = backend.encode("a", "a")
    # The mask is 1 for the tokens that were added round the texts.
    of_texts = [index for index, is_added in enumerate(pair.special_tokens_mask) if not is_added]
    first, second = of_texts[0], of_texts[num_tokens]

    def run(start: int, end: int | None) -> Run:
        return Run(pair.ids[start:end], pair.type_ids[start:end])

    return PairLayout(
        before=run(0, first),
        between=run(first + num_tokens, second),
        after=run(second + num_tokens, None),
        first_type=pair.type_ids[first],
        second_type=pair.type_ids[second],
    )
