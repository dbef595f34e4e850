"""Works out, token by token, which tokens a grammar and a thinking budget allow.

A constraint's state is a function of the tokens so far, so a resumed request gets the same one.
"""

import re
from functools import cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from stoker.contract.messages import ConstraintSpec, GrammarVocab, Thinking

Mask = NDArray[np.bool_]  # [vocabulary]: true where a token is allowed

# An optional property takes four items of a row in llguidance's Earley parser, and more characters
# of the grammar than that. So a row may hold an item for each character, between these limits. The
# least is llguidance's default, which keeps a short, ambiguous grammar from holding up every step.
_LEAST_ROW_ITEMS = 2_000
_MOST_ROW_ITEMS = 20_000
# One mask makes a row for each way in which a token can end a value and begin the next key.
_MASK_ROWS = 25
# Look-aheads beside a length become an intersection of patterns, which takes more work for one mask
# than llguidance's default of 200,000 allows. This much takes about 0.1 s.
_LEXER_FUEL = 2_000_000
_CALL_START_BYTES = 512  # the longest opener, name and first tag that are known for a call
# A spent budget waits this many tokens at most to see whether an opener begins a call.
_GRACE_TOKENS = 128


class GrammarCompiler:
    """It compiles grammars for one vocabulary, and finds the tokens that bear on a marker."""

    def __init__(self, vocabulary: GrammarVocab) -> None:
        self.end_tokens = vocabulary.end_tokens
        self.texts = list(vocabulary.texts)  # as the front's parser sees them
        for token in vocabulary.special_tokens:
            self.texts[token] = b""
        self._vocabulary = vocabulary
        self._tokenizer = None
        self.continuing = cache(self._continuing)
        self.overshooting = cache(self._overshooting)

    def compile(self, grammar: str) -> Any:
        """Returns a matcher, which is in its error state if the grammar is bad."""
        import llguidance

        self._tokenizer = self._tokenizer or llguidance.LLTokenizer(
            _Tokens(self._vocabulary),  # type: ignore[arg-type,assignment]
            eos_token=self.end_tokens,
        )
        row_items = min(max(len(grammar), _LEAST_ROW_ITEMS), _MOST_ROW_ITEMS)
        limits = llguidance.LLParserLimits(
            max_items_in_row=row_items,
            step_max_items=_MASK_ROWS * row_items,
            step_lexer_fuel=_LEXER_FUEL,
            verbose_errors=False,
        )
        return llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)  # type: ignore[arg-type]

    def _continuing(self, rest: bytes) -> list[int]:
        """Returns the tokens that write some or all of `rest`."""
        pairs = enumerate(self.texts)
        return [n for n, text in pairs if text and (rest.startswith(text) or text.startswith(rest))]

    def _overshooting(self, marker: bytes, written: int) -> list[int]:
        """Returns the tokens that finish a partly written marker and go on into the answer."""
        lead = marker[:written]
        return [
            token
            for token, text in enumerate(self.texts)
            if len(text) > len(marker) - written and (lead + text).partition(marker)[2].strip(b"\n")
        ]


class _Tokens:
    """This is what llguidance reads from a tokenizer. A first byte of 255 marks a special token."""

    is_tokenizer_wrapper = True
    bos_token_id = None

    def __init__(self, vocabulary: GrammarVocab) -> None:
        self.tokens = list(vocabulary.texts)
        self.eos_token_id = vocabulary.end_tokens[0]
        self.special_token_ids: list[int] = []
        for token in vocabulary.special_tokens:
            self.tokens[token] = b"\xff" + self.tokens[token]

    def __call__(self, text: bytes) -> list[int]:
        return []  # Only forced tokens need this, and the grammars turn those off.


class ConstraintState:
    def __init__(self, constraint: ConstraintSpec) -> None:
        self._compiler, self._compiled = (
            constraint.prepared.result()
        )  # This raises what compiling did.
        self._matcher = self._compiled and self._compiled.deep_copy()
        self._thinking = thinking = constraint.thinking
        self._phase: Literal["undecided", "thinking", "answer"] = "answer"
        if thinking:
            self._phase = "thinking" if thinking.opened else "undecided"
        self._tail = b""  # the text in which a marker may have begun
        self._thoughts = 0  # tokens of reasoning
        self._call_may_follow = False  # the thought ends in what may be the start of a call
        self._grace = _GRACE_TOKENS
        self._only_thinking_fits = False  # the start of a marker has ruled out the grammar
        self.tokens_read = 0

    @property
    def end_tokens(self) -> list[int]:
        return list(self._compiler.end_tokens) if self._matcher else []

    def read(self, token: int) -> None:
        self.tokens_read += 1
        thinking = self._thinking
        if thinking and self._phase == "thinking":
            self._read_thought(thinking, self._compiler.texts[token])
        elif thinking and self._phase == "undecided":
            self._tail = (self._tail + self._compiler.texts[token]).lstrip(b"\n")
            if self._tail.startswith(thinking.start):
                self._phase = "thinking"
                self._tail = self._tail[len(thinking.start) :]
                self._matcher = self._compiled and self._compiled.deep_copy()
                self._only_thinking_fits = False
                return
            if not thinking.start.startswith(self._tail):
                self._phase = "answer"
            if self._matcher and not self._only_thinking_fits:
                self._only_thinking_fits = not self._matcher.try_consume_tokens([token])
        elif self._matcher:
            self._matcher.consume_token(token)

    def _read_thought(self, thinking: Thinking, written: bytes) -> None:
        if self._closing_waits():
            self._grace -= 1
        else:
            self._thoughts += 1
        text = self._tail + written
        self._tail = text[-max(len(thinking.end), _CALL_START_BYTES) :]
        starts = list(re.finditer(thinking.call_start, text)) if thinking.call_start else []
        self._call_may_follow = bool(starts)
        if thinking.end in text or any(start["call"] for start in starts):
            self._phase = "answer"

    def _closing_waits(self) -> bool:
        """Returns whether the budget has just run out, but closing now might cut a call in two."""
        assert self._thinking
        return self._thoughts == self._thinking.budget and self._call_may_follow and self._grace > 0

    def forced(self) -> int | None:
        """Returns the next token of the words that end reasoning, once its budget is spent."""
        thinking = self._thinking
        if not thinking or thinking.budget is None or self._phase != "thinking":
            return None
        if self._closing_waits():
            return None
        written = self._thoughts - thinking.budget
        return thinking.closing[written] if 0 <= written < len(thinking.closing) else None

    def replacements(self) -> dict[int, int]:
        """Maps tokens to those that replace them if they are sampled next.

        A grammar is owed an answer, so to end the reply while thinking ends only the thought.
        A closing of several tokens could not be resumed, so there the end is forbidden instead.
        """
        if not self._thinking or self._phase != "thinking":
            return {}
        return dict.fromkeys(self.end_tokens, self._thinking.closing[0])

    def allowed(self) -> Mask | None:
        """Returns the mask of allowed tokens, or None if all are allowed."""
        if not self._matcher:
            return None
        compiler = self._compiler
        thinking = self._thinking
        if thinking and self._phase == "thinking":
            mask = np.ones(len(compiler.texts), bool)
            mask[compiler.end_tokens] = len(thinking.closing) == 1  # see `replacements`
            for written in range(len(end := thinking.end)):
                if self._tail.endswith(end[:written]):
                    mask[compiler.overshooting(end, written)] = False
            return mask
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        mask = np.unpackbits(bits, count=len(compiler.texts), bitorder="little").view(bool)
        if self._only_thinking_fits or self._matcher.is_error():
            mask[:] = False
        if thinking and self._phase == "undecided":
            mask[compiler.continuing(thinking.start[len(self._tail) :])] = True
        return mask
