"""From a request's structured output and thinking budget to what the worker enforces."""

import threading
from functools import cached_property

from stoker.contract.budget import Budget, borrowed
from stoker.contract.errors import RequestError
from stoker.contract.messages import ConstraintSpec, GrammarVocab, Thinking
from stoker.contract.params import SamplingParams
from stoker.engine.prepare.grammar_check import Vetter
from stoker.text.formats import Formats, Stage
from stoker.text.grammar.grammars import answer_grammar, final_grammar
from stoker.text.grammar.lark import check_length
from stoker.tokenizer.tokenizer import Tokenizer

COMPILE_SECONDS = 10
# A grammar that needs more than this starts again among the slow ones, which take turns. So it
# keeps an ordinary grammar waiting for no longer.
QUICK_SECONDS = 0.25
QUICK_AT_ONCE = 2
REMEMBERED_GRAMMARS = 64


class ConstraintBuilder:
    """Safe to use from any thread."""

    def __init__(
        self, tokenizer: Tokenizer, formats: Formats, vocab_size: int, end_tokens: set[int]
    ) -> None:
        self._tokenizer, self._formats = tokenizer, formats
        self._vocab_size, self._end_tokens = vocab_size, end_tokens
        markup = formats.markup
        # Special tokens that are markers. Parsers and grammars take them for their text.
        self.marker_tokens = frozenset(
            token
            for token in tokenizer.special_ids - end_tokens
            if tokenizer.piece(token) in markup
        )
        self._vetter = Vetter(lambda: self.vocabulary)
        self._quick_turns, self._slow_turn = Budget.of_turns(QUICK_AT_ONCE), Budget.of_turns(1)
        self._lock = threading.Lock()
        self._passed: dict[str, bool] = {}  # whether each was slow; least recently used first

    @cached_property
    def vocabulary(self) -> GrammarVocab:
        special = (self._tokenizer.special_ids - self.marker_tokens) | self._end_tokens
        return GrammarVocab(
            list(map(self._tokenizer.token_bytes, range(self._vocab_size))),
            sorted(token for token in special if token < self._vocab_size),
            sorted(self._end_tokens),
        )

    def build(
        self, params: SamplingParams, tokens: list[int], stage: Stage | None, field: str
    ) -> ConstraintSpec | None:
        """`stage` is None where no parser reads the reply. `field` is the grammar's origin."""
        wanted, budget = params.structured_outputs, params.thinking_token_budget
        if wanted is None and budget is None:
            return None
        thinking = self._thinking(params, tokens, stage)
        grammar, slow = None, False
        if wanted is not None:
            try:
                grammar = final_grammar(answer_grammar(wanted), after_reasoning=bool(thinking))
                slow = self._vet(grammar)
            except (ValueError, TypeError, RecursionError) as error:
                raise grammar_error(field, error) from None
        _ = self.vocabulary  # made here, and not on the event loop when the request is submitted
        return ConstraintSpec(grammar, thinking, slow=slow) if grammar or thinking else None

    def check_grammar(self, grammar: str, stage: Stage) -> None:
        """Raises `ValueError` if `build` would refuse this grammar for a parsed reply."""
        self._vet(final_grammar(grammar, after_reasoning=stage != "answer"))

    def close(self) -> None:
        self._vetter.close()

    def _thinking(
        self, params: SamplingParams, tokens: list[int], stage: Stage | None
    ) -> Thinking | None:
        form, budget = self._formats.reasoning, params.thinking_token_budget
        if form is None:
            if budget is not None:
                raise RequestError(
                    "thinking_token_budget needs a model that reasons; start the server with "
                    "--reasoning-parser or --reasoning-config.",
                    "thinking_token_budget",
                )
            return None
        if stage is None:
            # Raw text must fit its grammar from the first token, unless reasoning was asked for.
            stage = form.stage_after(self._tokenizer.decode(tokens[-64:]))
            if budget is None and not (stage == "thinking" and self._formats.reasoning_is_named):
                return None
        if stage == "answer":
            return None
        call_start = b""
        if form.ends_at_call and self._formats.tools and params.structured_outputs is None:
            call_start = self._formats.tools.call_start_pattern.encode()
        closing = self._tokenizer.encode(form.closing, add_special_tokens=False)
        if max(closing) >= self._vocab_size:
            raise RequestError("The end of reasoning is not in this model's vocabulary.")
        start, end = form.start.encode(), form.end.encode()
        return Thinking(stage == "thinking", start, end, budget, closing, call_start)

    def _vet(self, grammar: str) -> bool:
        """Returns whether the grammar is slow to compile. Raises `ValueError` if it is unusable."""
        if not self._end_tokens:
            raise ValueError("this model has no end-of-sequence token")
        check_length(len(grammar))
        slow = self._passed.get(grammar)
        if slow is None:
            slow = self._try_out(grammar)
        with self._lock:
            self._passed.pop(grammar, None)
            self._passed[grammar] = slow
            while len(self._passed) > REMEMBERED_GRAMMARS:
                del self._passed[next(iter(self._passed))]
        return slow

    def _try_out(self, grammar: str) -> bool:
        for slow, turns, seconds in (
            (False, self._quick_turns, min(QUICK_SECONDS, COMPILE_SECONDS)),
            (True, self._slow_turn, COMPILE_SECONDS),
        ):
            with borrowed(turns):
                if (known := self._passed.get(grammar)) is not None:  # passed during the wait
                    return known
                if self._vetter.try_out(grammar, seconds):
                    with self._lock:  # before the next in turn looks for it
                        self._passed[grammar] = slow
                    return slow
        raise ValueError(f"it takes over {COMPILE_SECONDS} seconds to compile")


def grammar_error(field: str, error: Exception) -> RequestError:
    return RequestError(f"{field} cannot be enforced: {str(error)[:240]}", field)
