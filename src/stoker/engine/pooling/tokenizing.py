"""Tokenises the texts of one pooling request, and fits them to its limit on tokens."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stoker.contract.budget import MemoryMeter
from stoker.contract.errors import RequestError, short_repr
from stoker.contract.params import number
from stoker.contract.pooling import TOKEN_TASKS, PoolingSpec
from stoker.engine.engine import Engine
from stoker.engine.prepare.prompts import MAX_TEXT_LENGTH
from stoker.tokenizer.windows import WINDOW

# A text is read up to this many characters for each token that could be kept. Tokens have about
# four, and the margin is for white space, which some tokenizers drop.
_READ_CHARACTERS_PER_TOKEN = 64
_BYTES_PER_TOKEN = 44  # a pointer in a list, an int object, and the copy that a worker is sent
_BYTES_PER_VALUE = 4


class InputOptions(NamedTuple):
    """A request's options for making tokens of its inputs."""

    add_special_tokens: bool | None = None  # None adds them, unless a template wrote the text
    truncate_to: int | None = None  # -1 is the model's limit, and None refuses a longer input
    truncation_side: str | None = None  # the side that loses tokens; None is "right"
    priority: int = 0
    allows_pieces: bool = False  # whether the caller runs a long input as `chunking` does


class Tokenizing:
    """Holds one request's limit, and reserves the memory of its inputs. Any thread may use it."""

    def __init__(
        self, engine: Engine, spec: PoolingSpec, options: InputOptions, param: str
    ) -> None:
        """`param` is the request's field that errors name."""
        self._param = param
        checker = engine.pooling_checker
        self.truncates = options.truncate_to is not None
        self.limit = checker.max_tokens(spec)  # the most tokens in an input, special ones included
        if not options.allows_pieces:
            self.limit = min(self.limit, checker.max_model_len)
        self._piece_length = checker.max_model_len
        if options.truncate_to is not None:
            asked = number("truncate_prompt_tokens", options.truncate_to, int, -1, self.limit)
            if asked == 0:
                raise RequestError(
                    "truncate_prompt_tokens must be -1 or positive.", "truncate_prompt_tokens"
                )
            self.limit = self.limit if asked == -1 else asked
        if options.truncation_side not in (None, "left", "right"):
            side = short_repr(options.truncation_side)
            raise RequestError(f"truncation_side is left or right, not {side}.", "truncation_side")
        self._cuts_left = options.truncation_side == "left"
        self._windows = engine.prompt_checker.windows
        self._lowers_case = checker.model.do_lower_case
        self._max_characters = min(
            max(WINDOW, _READ_CHARACTERS_PER_TOKEN * self.limit),
            max(MAX_TEXT_LENGTH, 16 * engine.capacity.max_model_len),
        )
        self._row_bytes = _BYTES_PER_VALUE * (spec.dimensions or checker.model.width)
        self._has_row_for_each_token = spec.task in TOKEN_TASKS
        self._memory = MemoryMeter(what="inputs and their results", param=param)

    def encode(
        self, texts: Sequence[str], *, prefix: str = "", may_cut: bool = False
    ) -> Iterator[list[int]]:
        """Yields the tokens of `prefix` and each text's `part_to_read`, without special ones.

        `may_cut` says that the caller will cut the tokens even if the request does not truncate.
        """
        parts = (prefix + self.part_to_read(text, may_cut=may_cut) for text in texts)
        if self._lowers_case:
            parts = (part.lower() for part in parts)
        return self._windows.encode_each(parts)

    def cut(self, tokens: list[int], length: int) -> list[int]:
        """Returns at most `length` of the tokens, from the side that truncation keeps."""
        if len(tokens) <= length:
            return tokens
        length = max(0, length)
        return tokens[len(tokens) - length :] if self._cuts_left else tokens[:length]

    def check_fits(self, num_tokens: int, name: str) -> None:
        """Refuses an input over the limit, unless it is to be truncated. `name` says which one."""
        if num_tokens > self.limit and not self.truncates:
            raise self._too_long(f"{name} has {num_tokens} tokens")

    def check_rendered(self, text: str) -> None:
        """Refuses what a template made of two texts, if it is too long to be worth tokenising."""
        if len(text) > 3 * self._max_characters:
            raise RequestError(
                f"With its template and instruction, a pair has {len(text)} characters, which is "
                f"far more than this model's {self.limit} tokens.",
                self._param,
            )

    def reserve(self, num_tokens: int) -> None:
        """Counts the memory of an input and of its result, which are held until the reply ends."""
        num_pieces = -(-num_tokens // self._piece_length)
        num_rows = num_tokens if self._has_row_for_each_token else num_pieces
        self._memory.add(_BYTES_PER_TOKEN * num_tokens + num_rows * self._row_bytes)

    def part_to_read(self, text: str, *, may_cut: bool) -> str:
        """Returns the text, or the side that truncation keeps of one that is far too long."""
        most = self._max_characters
        if len(text) <= most:
            return text
        if not (self.truncates or may_cut):
            raise self._too_long(
                f"{self._param} has a text of {len(text)} characters, and only {most} are tokenised"
            )
        return text[-most:] if self._cuts_left else text[:most]

    def _too_long(self, finding: str) -> RequestError:
        return RequestError(
            f"This model's maximum context length is {self.limit} tokens. However, {finding}. "
            "Shorten it, or set truncate_prompt_tokens to -1.",
            self._param,
        )


def item_name(param: str, index: int, num_items: int) -> str:
    """Names one of a field's items in an error, as in "input[3]"."""
    return param if num_items == 1 else f"{param}[{index}]"


def refuse_empty(items: Sequence[Sequence[object]], param: str) -> None:
    """Refuses an empty item, which would give the vector of the special tokens alone."""
    for index, item in enumerate(items):
        if not item:
            raise RequestError(f"{item_name(param, index, len(items))} must not be empty.", param)
