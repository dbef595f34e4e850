"""The sampling parameters of a request, and their validation."""

import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any, Self

import msgspec

from stoker.contract.errors import ArgumentError, RequestError, short_repr

MAX_CHOICES = 1024  # per HTTP request: prompts times `n`
MAX_LISTED_IDS = 2**20  # per HTTP request: prompts times the ids in biases and id lists
MAX_LOGPROB_TOKEN_IDS = 128
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 256  # characters
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 4096  # characters

_INT64_MAX = 2**63 - 1
_MAX_BIAS = 100
# Each numeric field has a type, and inclusive lower and upper bounds.
_RANGES: dict[str, tuple[type, float, float]] = {
    "n": (int, 1, MAX_CHOICES),
    "temperature": (float, 0, 10**6),
    "top_p": (float, 0, 1),
    "top_k": (int, -1, _INT64_MAX),
    "min_p": (float, 0, 1),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "repetition_penalty": (float, 1e-3, 1000),
    "seed": (int, -_INT64_MAX - 1, _INT64_MAX),
    "max_tokens": (int, 0, _INT64_MAX),
    "min_tokens": (int, 0, _INT64_MAX),
    "logprobs": (int, 0, _INT64_MAX),  # the engine applies --max-logprobs
    "prompt_logprobs": (int, 0, _INT64_MAX),
    "routed_experts_prompt_start": (int, 0, _INT64_MAX),
    "thinking_token_budget": (int, -1, _INT64_MAX),
}
_OPTIONAL = ("seed", "max_tokens", "logprobs", "prompt_logprobs", "thinking_token_budget")
_SWITCHES = ("ignore_eos", "skip_special_tokens", "include_stop_str_in_output")
CONSTRAINT_KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")


class StructuredOutputs(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What the answer must match. Exactly one of the fields in `CONSTRAINT_KINDS` is set."""

    json: str | dict[str, Any] | bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | dict[str, Any] | None = None
    disable_any_whitespace: bool | None = None
    whitespace_pattern: str | None = None


class KnownFieldsOnly(msgspec.StructMeta):
    """Refuses unknown keywords. It is a metaclass because a `Struct` cannot define `__init__`."""

    def __call__(cls, *arguments: Any, **fields: Any) -> Any:
        for name in fields.keys() - cls.__struct_fields__:
            raise ArgumentError(f"{cls.__name__} has no argument {short_repr(name)}.", name)
        return super().__call__(*arguments, **fields)


class SamplingParams(msgspec.Struct, kw_only=True, omit_defaults=True, metaclass=KnownFieldsOnly):
    """Sampling settings, with vLLM's names and defaults. A bad value raises `ValueError`."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    seed: int | None = None
    max_tokens: int | None = 16  # None: the rest of the context
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    thinking_token_budget: int | None = None
    routed_experts_prompt_start: int = 0  # the prompt's tokens that `routed_experts` leaves out
    structured_outputs: StructuredOutputs | None = None  # or a dict of its fields

    def __post_init__(self) -> None:
        self._normalise_numbers()
        for name in _SWITCHES:
            setattr(self, name, bool(getattr(self, name)))
        self.stop = _strings("stop", self.stop, MAX_STOP_STRINGS, MAX_STOP_LENGTH)
        self._normalise_token_ids()
        if self.bad_words is not None:
            self.bad_words = _strings(
                "bad_words", self.bad_words, MAX_BAD_WORDS, MAX_BAD_WORD_LENGTH
            )
        self.structured_outputs = read_structured_outputs(self.structured_outputs)

    def clone(self) -> Self:
        """Returns a copy that is validated again, since callers may have assigned to fields."""
        return type(self)(**msgspec.structs.asdict(self))

    def _normalise_numbers(self) -> None:
        for name, (kind, low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None or name not in _OPTIONAL:
                setattr(self, name, number(name, value, kind, low, high))
        if self.seed == -1:  # vLLM's spelling of "no seed"
            self.seed = None
        if self.thinking_token_budget == -1:  # vLLM's spelling of "no limit"
            self.thinking_token_budget = None
        if self.top_p == 0:
            raise RequestError("top_p must be above 0.", "top_p")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens}).",
                "min_tokens",
            )

    def _normalise_token_ids(self) -> None:
        if self.stop_token_ids is not None:
            self.stop_token_ids = sorted(set(token_ids("stop_token_ids", self.stop_token_ids)))
        if self.allowed_token_ids is not None:
            allowed = token_ids("allowed_token_ids", self.allowed_token_ids)
            if not allowed:
                raise RequestError("allowed_token_ids must not be empty.", "allowed_token_ids")
            self.allowed_token_ids = sorted(set(allowed))
        if self.logit_bias is not None:
            self.logit_bias = _logit_bias(self.logit_bias)
        if self.logprob_token_ids is not None:
            listed = token_ids("logprob_token_ids", self.logprob_token_ids)
            unique = list(dict.fromkeys(listed))  # keeps their order
            if len(unique) > MAX_LOGPROB_TOKEN_IDS:
                raise RequestError(
                    f"logprob_token_ids takes up to {MAX_LOGPROB_TOKEN_IDS} ids.",
                    "logprob_token_ids",
                )
            self.logprob_token_ids = unique or None
            if unique and self.logprobs is None:  # listing tokens asks for logprobs
                self.logprobs = 0


def number(name: str, value: Any, kind: type, low: float, high: float) -> Any:
    """Returns the value as a plain `kind`, which is int or float. Raises if it is out of range."""
    if not _is_kind(type(value), kind) or not low <= value <= high:
        noun = "a whole number" if kind is int else "a number"
        raise RequestError(
            f"{name} must be {noun} from {low} to {high}, not {short_repr(value)}.", name
        )
    return kind(value)


def token_ids(name: str, values: Any) -> list[int]:
    """Returns the values as plain ints. The engine knows the vocabulary, and checks their range."""
    if isinstance(values, Iterable) and not isinstance(values, str | bytes):
        ids = list(values)
        if all(_is_kind(id_type, int) for id_type in set(map(type, ids))):
            return list(map(int, ids))
    raise RequestError(f"{name} must be a list of token ids.", name)


def _is_kind(actual: type, kind: type) -> bool:
    """NumPy's numbers count, and an int counts as a float. A bool is neither."""
    return actual is not bool and issubclass(actual, Integral if kind is int else Real)


def _strings(name: str, given: Any, max_count: int, max_length: int) -> list[str]:
    """Returns a list of strings, given None, one string or several."""
    if given is None:
        return []
    strings = [given] if isinstance(given, str) else given
    if not isinstance(strings, list | tuple) or not all(isinstance(text, str) for text in strings):
        raise RequestError(f"{name} must be a string or a list of strings.", name)
    if len(strings) > max_count or not all(0 < len(text) <= max_length for text in strings):
        raise RequestError(
            f"{name} takes up to {max_count} strings of 1 to {max_length} characters.", name
        )
    return list(strings)


def read_structured_outputs(given: Any) -> StructuredOutputs | None:
    """Returns a checked copy of a `StructuredOutputs` or a dict, or None if it sets nothing."""
    name = "structured_outputs"
    fields = msgspec.structs.asdict(given) if isinstance(given, StructuredOutputs) else given
    if fields is None:
        return None
    try:
        structured = msgspec.convert(fields, StructuredOutputs)
    except msgspec.ValidationError as error:
        raise RequestError(f"{name} is invalid: {str(error)[-200:]}", name) from None
    if all(value is None for value in fields.values()):
        return None
    structured.json_object = structured.json_object or None  # false asks for nothing
    kinds = [kind for kind in CONSTRAINT_KINDS if getattr(structured, kind) is not None]
    if len(kinds) != 1:
        raise RequestError(f"{name} must hold exactly one of {', '.join(CONSTRAINT_KINDS)}.", name)
    return structured


def _logit_bias(biases: Any) -> dict[int, float]:
    """Returns the biases by int id, clipped to OpenAI's range as vLLM clips them."""
    if not isinstance(biases, Mapping):
        raise RequestError("logit_bias must map token ids to numbers.", "logit_bias")
    clipped = {}
    for key, bias in biases.items():
        try:  # the keys of a JSON object are strings
            token = int(key) if isinstance(key, str) else token_ids("logit_bias", [key])[0]
        except ValueError:
            raise RequestError(
                f"logit_bias has the key {short_repr(key)}, which is not a token id.", "logit_bias"
            ) from None
        if not _is_kind(type(bias), float) or not abs(bias) < math.inf:
            raise RequestError(
                f"logit_bias needs finite numbers, not {short_repr(bias)}.", "logit_bias"
            )
        clipped[token] = float(min(_MAX_BIAS, max(-_MAX_BIAS, bias)))
    return clipped
