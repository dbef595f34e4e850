"""Turns a request's structured output and thinking budget into what the worker enforces."""

import threading
from functools import cached_property

from stoker.contract.budget import Budget, borrowed
from stoker.contract.errors import RequestError
from stoker.contract.messages import ConstraintSpec, GrammarVocab, Thinking
from stoker.contract.params import SamplingParams
from stoker.engine.prepare.grammar_check import GrammarChecker
from stoker.text.format_selection import Formats
from stoker.text.format_types import ReasoningPhase
from stoker.text.grammar.grammars import answer_grammar, final_grammar
from stoker.text.grammar.lark import check_length
from stoker.tokenizer.tokenizer import Tokenizer

COMPILE_SECONDS = 10  # the longest that any grammar may take to compile
# A grammar first gets this long in a quick slot. If that is not enough, it starts again in the one
# slow slot, so that slow grammars hardly delay ordinary ones.
QUICK_SECONDS = 0.25
NUM_QUICK_SLOTS = 2
NUM_REMEMBERED_GRAMMARS = 64
PROMPT_TAIL_TOKENS = 64  # the end of a raw prompt that is searched for the start of reasoning


class ConstraintBuilder:
    """Makes the `ConstraintSpec` of each request. Any thread may use it."""

    def __init__(
        self, tokenizer: Tokenizer, formats: Formats, vocab_size: int, end_tokens: set[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._formats = formats
        self._vocab_size = vocab_size
        self._end_tokens = end_tokens
        markup = formats.markup
        # These special tokens mark reasoning or tool calls. Parsers and grammars see their text.
        self.marker_tokens = frozenset(
            token
            for token in tokenizer.special_ids - end_tokens
            if tokenizer.piece(token) in markup
        )
        self._checker = GrammarChecker(lambda: self.vocabulary)
        self._quick_slots = Budget.of_turns(NUM_QUICK_SLOTS)
        self._slow_slot = Budget.of_turns(1)
        self._lock = threading.Lock()
        # This maps each usable grammar to whether it was slow, the least recently used first.
        self._checked: dict[str, bool] = {}

    @cached_property
    def vocabulary(self) -> GrammarVocab:
        special = (self._tokenizer.special_ids - self.marker_tokens) | self._end_tokens
        return GrammarVocab(
            texts=list(map(self._tokenizer.token_bytes, range(self._vocab_size))),
            special_tokens=sorted(token for token in special if token < self._vocab_size),
            end_tokens=sorted(self._end_tokens),
        )

    def build(
        self, params: SamplingParams, tokens: list[int], phase: ReasoningPhase | None, field: str
    ) -> ConstraintSpec | None:
        """Returns None if nothing constrains the request, whose prompt is `tokens`.

        `phase` is the part of the reply that comes first, or None if no parser reads the reply.
        `field` is the request's field that an error about the grammar names.
        """
        structured = params.structured_outputs
        if structured is None and params.thinking_token_budget is None:
            return None
        thinking = self._thinking(params, tokens, phase)
        grammar = None
        is_slow = False
        if structured is not None:
            try:
                grammar = final_grammar(answer_grammar(structured), after_reasoning=bool(thinking))
                is_slow = self._check_final_grammar(grammar)
            except (ValueError, TypeError, RecursionError) as error:
                raise grammar_error(field, error) from None
        _ = self.vocabulary  # builds it on this thread, or `submit` would on the event loop
        if not grammar and not thinking:
            return None
        return ConstraintSpec(grammar=grammar, thinking=thinking, slow=is_slow)

    def check_grammar(self, grammar: str, phase: ReasoningPhase) -> None:
        """Raises `ValueError` if `build` would refuse this grammar for a parsed reply."""
        self._check_final_grammar(final_grammar(grammar, after_reasoning=phase != "answer"))

    def close(self) -> None:
        self._checker.close()

    def _thinking(
        self, params: SamplingParams, tokens: list[int], phase: ReasoningPhase | None
    ) -> Thinking | None:
        """Returns how the worker can recognise reasoning, or None if the reply has none."""
        reasoning_format = self._formats.reasoning
        budget = params.thinking_token_budget
        if reasoning_format is None:
            if budget is not None:
                raise RequestError(
                    "thinking_token_budget needs a model that reasons; start the server with "
                    "--reasoning-parser or --reasoning-config.",
                    "thinking_token_budget",
                )
            return None
        if phase is None:
            # Raw text must fit its grammar from the first token, unless reasoning was asked for.
            phase = reasoning_format.phase_after(
                self._tokenizer.decode(tokens[-PROMPT_TAIL_TOKENS:])
            )
            if budget is None and not (phase == "thinking" and self._formats.reasoning_is_named):
                return None
        if phase == "answer":
            return None
        call_start = b""
        if (
            reasoning_format.ends_at_call
            and self._formats.tools
            and params.structured_outputs is None
        ):
            call_start = self._formats.tools.call_start_pattern.encode()
        closing = self._tokenizer.encode(reasoning_format.closing, add_special_tokens=False)
        if max(closing) >= self._vocab_size:
            raise RequestError("The end of reasoning is not in this model's vocabulary.")
        return Thinking(
            opened=phase == "thinking",
            start=(reasoning_format.start + reasoning_format.label).encode(),
            end=reasoning_format.end.encode(),
            budget=budget,
            closing=closing,
            call_start=call_start,
        )

    def _check_final_grammar(self, grammar: str) -> bool:
        """Returns whether the grammar is slow to compile. Raises `ValueError` if it is unusable."""
        if not self._end_tokens:
            raise ValueError("this model has no end-of-sequence token")
        check_length(len(grammar))
        is_slow = self._checked.get(grammar)
        if is_slow is None:
            is_slow = self._test_compile(grammar)
        with self._lock:
            self._checked.pop(grammar, None)
            self._checked[grammar] = is_slow
            while len(self._checked) > NUM_REMEMBERED_GRAMMARS:
                del self._checked[next(iter(self._checked))]
        return is_slow

    def _test_compile(self, grammar: str) -> bool:
        """Tries a quick slot and then the slow one. Returns whether it needed the slow one."""
        for is_slow, slots, seconds in (
            (False, self._quick_slots, min(QUICK_SECONDS, COMPILE_SECONDS)),
            (True, self._slow_slot, COMPILE_SECONDS),
        ):
            with borrowed(slots):
                # Another request may have checked the same grammar during the wait.
                if (known := self._checked.get(grammar)) is not None:
                    return known
                if self._checker.compiles_within(grammar, seconds):
                    with self._lock:  # records it before the slot passes to the next request
                        self._checked[grammar] = is_slow
                    return is_slow
        raise ValueError(f"it takes over {COMPILE_SECONDS} seconds to compile")


def grammar_error(field: str, error: Exception) -> RequestError:
    """Returns the client's error for a request field whose grammar cannot be used."""
    return RequestError(f"{field} cannot be enforced: {str(error)[:240]}", field)
