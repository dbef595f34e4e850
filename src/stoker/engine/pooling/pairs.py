"""Makes a cross-encoder's prompts, each of which holds a query and a document."""

from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import TypeVar

from stoker.contract.errors import RequestError
from stoker.contract.pooling import PoolingSpec
from stoker.engine.engine import Engine
from stoker.engine.pooling.tokenizing import InputOptions, Tokenizing
from stoker.engine.prepare.prompts import Prompt
from stoker.text.chat.score_template import Render

T = TypeVar("T")


class PairBuilder:
    """Joins one request's pairs. Truncation shortens their texts, and spares all around them."""

    def __init__(
        self,
        engine: Engine,
        spec: PoolingSpec,
        options: InputOptions,
        *,
        max_query_tokens: int,
        max_document_tokens: int,
        param: str,
    ) -> None:
        """A limit of 0 is none. `param` is the request's field that holds the documents."""
        self._engine = engine
        self._spec = spec
        self._options = options
        self._tokenizing = Tokenizing(engine, spec, options, param)
        self._max_query_tokens = max_query_tokens
        self._max_document_tokens = max_document_tokens
        self._param = param

    def join_by_tokenizer(self, queries: Sequence[str], documents: Sequence[str]) -> list[Prompt]:
        """Returns prompts such as `[CLS] query [SEP] document [SEP]`, with their token types."""
        tokenizing = self._tokenizing
        layout = self._engine.tokenizer.pair_layout
        if self._options.add_special_tokens is False:
            layout = layout.without_special_tokens()
        query_tokens = self._encode_side(queries, self._max_query_tokens)
        document_tokens = self._encode_side(documents, self._max_document_tokens)
        prompts = []
        for index, (query, document) in enumerate(
            zip(_for_each_document(query_tokens, len(queries)), document_tokens, strict=False)
        ):
            excess = self._excess(layout.num_special_tokens + len(query) + len(document), index)
            query_length, document_length = shorten_longest_first(len(query), len(document), excess)
            tokens, types = layout.join(
                tokenizing.cut(query, query_length), tokenizing.cut(document, document_length)
            )
            prompts.append(self._prompt(tokens, types))
        return prompts

    def join_as_text(
        self, queries: Sequence[str], documents: Sequence[str], render: Render, *, is_template: bool
    ) -> list[Prompt]:
        """Returns the prompts of the texts that `render` writes."""
        asked = self._options.add_special_tokens
        windows = self._engine.prompt_checker.windows
        has_special_tokens = not is_template if asked is None else asked
        opening, closing = windows.special_tokens if has_special_tokens else ([], [])

        def encode(query: str, document: str) -> list[int]:
            text = render(query, document)
            self._tokenizing.check_rendered(text)
            (tokens,) = windows.encode_each([text])
            return opening + tokens + closing

        max_query_tokens = self._max_query_tokens
        if self._tokenizing.truncates:  # A long query is cut once, and not again for each pair.
            limit = self._tokenizing.limit
            max_query_tokens = min(max_query_tokens or limit, limit)
        query_texts = self._limit_texts(queries, max_query_tokens)
        document_texts = self._limit_texts(documents, self._max_document_tokens)
        prompts = []
        for index, (query, document) in enumerate(
            zip(_for_each_document(query_texts, len(queries)), document_texts, strict=False)
        ):
            tokens = encode(query, document)
            if excess := self._excess(len(tokens), index):
                tokens = self._encode_shortened(query, document, excess, encode)
            prompts.append(self._prompt(tokens))
        return prompts

    def _encode_shortened(
        self, query: str, document: str, excess: int, encode: Callable[[str, str], list[int]]
    ) -> list[int]:
        """Shortens the texts until their prompt fits.

        A text's tokens may differ a little inside a template, so this can take a second try.
        """
        tokenizing = self._tokenizing
        query_tokens, document_tokens = tokenizing.encode([query, document])
        while True:
            lengths = shorten_longest_first(len(query_tokens), len(document_tokens), excess)
            tokens = encode(
                self._cut_text(query, query_tokens, lengths[0]),
                self._cut_text(document, document_tokens, lengths[1]),
            )
            if len(tokens) <= tokenizing.limit or not any(lengths):
                return tokens
            excess += len(tokens) - tokenizing.limit

    def _encode_side(self, texts: Sequence[str], max_tokens: int) -> Iterator[list[int]]:
        for tokens in self._tokenizing.encode(texts, may_cut=max_tokens > 0):
            yield self._tokenizing.cut(tokens, max_tokens) if max_tokens else tokens

    def _limit_texts(self, texts: Sequence[str], max_tokens: int) -> Iterator[str]:
        """Yields the texts, each cut to `max_tokens` and to what is worth tokenising."""
        tokenizing = self._tokenizing
        for whole in texts:
            text = tokenizing.part_to_read(whole, may_cut=max_tokens > 0)
            if max_tokens:
                (tokens,) = tokenizing.encode([text])
                text = self._cut_text(text, tokens, max_tokens)
            yield text

    def _cut_text(self, text: str, tokens: list[int], length: int) -> str:
        if length >= len(tokens):
            return text
        kept = self._engine.prompt_checker.windows.decode(self._tokenizing.cut(tokens, length))
        return kept.strip("\ufffd")  # The cut may fall inside a character.

    def _excess(self, num_tokens: int, index: int) -> int:
        """Returns how many tokens a pair must lose, or raises if the request does not truncate."""
        name = f"the query with {self._param}[{index}]"
        self._tokenizing.check_fits(num_tokens, name)
        return max(0, num_tokens - self._tokenizing.limit)

    def _prompt(self, tokens: list[int], types: Sequence[int] = ()) -> Prompt:
        if len(tokens) > (limit := self._tokenizing.limit):
            raise RequestError(
                f"A limit of {limit} tokens leaves no room for a query and a document, since "
                f"{len(tokens)} go around them.",
                "truncate_prompt_tokens",
            )
        self._tokenizing.reserve(len(tokens))
        return self._engine.pooling_checker.check(
            tokens, self._spec, token_type_ids=types, priority=self._options.priority
        )


def shorten_longest_first(first: int, second: int, excess: int) -> tuple[int, int]:
    """Takes `excess` from two lengths, as the `longest_first` of transformers does."""
    room = max(0, first + second - excess)
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


def _for_each_document(queries: Iterator[T], num_queries: int) -> Iterator[T]:
    """Repeats a single query, which is thus tokenised once."""
    return repeat(next(queries)) if num_queries == 1 else queries
