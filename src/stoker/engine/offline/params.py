"""The sampling parameters of the Python API, which has more of them than a worker needs."""

import enum
from typing import Any, Self

import msgspec

from stoker.contract import params as contract
from stoker.contract.errors import ArgumentError, RequestError, short_repr
from stoker.contract.params import KnownFieldsOnly, StructuredOutputs, number

WHOLE_VOCABULARY = -1  # as a number of logprobs
_LOGPROB_COUNTS = ("logprobs", "prompt_logprobs")
# Stoker lacks what these fields of vLLM's ask for, so each may be only None or one of these values.
_HARMLESS_VALUES: dict[str, tuple[object, ...]] = {
    "extra_args": ({},),
    "logits_processors": ([], ()),
    "repetition_detection": (),
    "watermarking": (False,),
    "prompt_logprob_token_ids": ([],),
    "prompt_logprob_start": (0,),
    "trace_decode_token_ids": ([],),
    "use_beam_search": (False,),
}


class RequestOutputKind(enum.Enum):
    """What each output of a stream holds."""

    CUMULATIVE = 0  # all that was generated so far
    DELTA = 1  # only what is new
    FINAL_ONLY = 2  # there is one output, at the end


class StructuredOutputsParams(StructuredOutputs, kw_only=True, metaclass=KnownFieldsOnly):
    """What the answer must match. Give exactly one of the fields up to `structural_tag`."""

    disable_additional_properties: bool = False  # changes nothing, as in vLLM

    def __post_init__(self) -> None:
        if to_schema := getattr(self.json, "model_json_schema", None):  # a Pydantic model
            self.json = to_schema()
        contract.read_structured_outputs(self)  # raises unless exactly one constraint is set

    @classmethod
    def from_optional(cls, **fields: Any) -> Self | None:
        """Leaves out the fields that are None, and returns None if no constraint is left."""
        given = {name: value for name, value in fields.items() if value is not None}
        has_constraint = any(
            given.get(kind, False) is not False for kind in contract.CONSTRAINT_KINDS
        )
        return cls(**given) if has_constraint else None


class GuidedDecodingParams(StructuredOutputsParams, kw_only=True):
    """The name that `StructuredOutputsParams` had before vLLM 0.11."""

    backend: str | None = None  # changes nothing, since grammars always run on llguidance
    disable_fallback: bool = False


class SamplingParams(contract.SamplingParams, kw_only=True):
    """Sampling settings, with vLLM's names and defaults. A bad value raises `ValueError`.

    `logprobs` and `prompt_logprobs` may be -1, for the whole vocabulary.
    """

    structured_outputs: StructuredOutputs | dict[str, Any] | None = None  # type: ignore[assignment]
    guided_decoding: StructuredOutputs | None = None  # the older name of `structured_outputs`
    detokenize: bool = True  # false leaves out the text, and each logprob's `decoded_token`
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    truncate_prompt_tokens: int | None = None  # keeps the prompt's last tokens; -1: all that fit
    skip_reading_prefix_cache: bool | None = None
    best_of: int | None = None  # may only equal `n`

    # These change nothing in Stoker.
    spaces_between_special_tokens: bool = True
    flat_logprobs: bool = False
    skip_clone: bool = False
    stream_interval: int | None = None

    # These are the fields of `_HARMLESS_VALUES`.
    extra_args: dict[str, Any] | None = None
    logits_processors: list[Any] | None = None
    repetition_detection: None = None
    watermarking: bool | None = None
    prompt_logprob_token_ids: list[int] | None = None
    prompt_logprob_start: int | None = None
    trace_decode_token_ids: list[int] | None = None
    use_beam_search: bool | None = None

    def __post_init__(self) -> None:
        for name, harmless in _HARMLESS_VALUES.items():
            if (value := getattr(self, name)) is not None and value not in harmless:
                raise ArgumentError(f"SamplingParams does not support vLLM's {name}.", name)
        self._read_guided_decoding()
        self._check_shared_fields()
        if self.best_of not in (None, self.n):
            raise ArgumentError("SamplingParams does not support a best_of above n.", "best_of")
        if self.stop and not self.detokenize:
            raise RequestError("stop strings need detokenize=True.", "stop")
        if not isinstance(self.output_kind, RequestOutputKind):
            raise ArgumentError(
                f"output_kind must be a RequestOutputKind, not {short_repr(self.output_kind)}.",
                "output_kind",
            )

    @classmethod
    def from_optional(cls, **fields: Any) -> Self:
        """Gives a field that is None its default. `max_tokens=None` still means no limit."""
        given = {
            name: value
            for name, value in fields.items()
            if value is not None or name == "max_tokens"
        }
        return cls(**given)

    def __repr__(self) -> str:
        defaults = type(self)()
        changed = [
            f"{name}={value!r}"
            for name, value in msgspec.structs.asdict(self).items()
            if value != getattr(defaults, name)
        ]
        return f"SamplingParams({', '.join(changed)})"

    def _read_guided_decoding(self) -> None:
        if self.guided_decoding is None:
            return
        if self.structured_outputs is not None:
            raise RequestError(
                "guided_decoding cannot be combined with structured_outputs.", "guided_decoding"
            )
        self.structured_outputs = self.guided_decoding
        self.guided_decoding = None

    def _check_shared_fields(self) -> None:
        """Runs the base class's checks, and keeps the values that only this class knows."""
        kept: dict[str, Any] = {}
        for name in _LOGPROB_COUNTS:
            if (count := getattr(self, name)) is None:
                continue
            count = int(count) if isinstance(count, bool) else count  # as in vLLM
            if number(name, count, int, WHOLE_VOCABULARY, 2**63 - 1) == WHOLE_VOCABULARY:
                kept[name] = WHOLE_VOCABULARY
            setattr(self, name, max(count, 0))
        if isinstance(self.structured_outputs, StructuredOutputsParams):
            kept["structured_outputs"] = self.structured_outputs
        super().__post_init__()
        for name, value in kept.items():
            setattr(self, name, value)


def engine_params(
    params: SamplingParams, *, vocab_size: int, max_logprobs: int
) -> contract.SamplingParams:
    """Returns the fields that the engine takes, with a count in place of -1 logprobs."""
    fields = {name: getattr(params, name) for name in contract.SamplingParams.__struct_fields__}
    for name in _LOGPROB_COUNTS:
        if fields[name] != WHOLE_VOCABULARY:
            continue
        if max_logprobs < vocab_size:
            raise RequestError(
                f"{name}=-1 asks for all {vocab_size} tokens, but max_logprobs is {max_logprobs}. "
                "Start the model with max_logprobs=-1.",
                name,
            )
        fields[name] = vocab_size
    # Passing them to the constructor would check and copy their lists again for each prompt.
    shared = contract.SamplingParams()
    for name, value in fields.items():
        setattr(shared, name, value)
    return shared


class BeamSearchParams(msgspec.Struct, metaclass=KnownFieldsOnly):
    """The settings of `LLM.beam_search`. A bad value raises `ValueError`."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0  # changes nothing, since beams are ranked by the model's own logprobs
    length_penalty: float = 1.0  # a beam's score is its logprob over its length to this power
    include_stop_str_in_output: bool = False  # changes nothing, as in vLLM's `LLM`
    structured_outputs: None = None
    skip_special_tokens: bool = True
    watermarking: bool | None = None
    allowed_token_ids: list[int] | None = None

    def __post_init__(self) -> None:
        self.beam_width = number("beam_width", self.beam_width, int, 1, contract.MAX_CHOICES)
        self.max_tokens = number("max_tokens", self.max_tokens, int, 0, 2**63 - 1)
        self.length_penalty = number("length_penalty", self.length_penalty, float, -20, 20)
        for name in ("structured_outputs", "watermarking"):
            if getattr(self, name):
                raise ArgumentError(f"Beam search does not support vLLM's {name}.", name)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = contract.token_ids("allowed_token_ids", self.allowed_token_ids)
            if not 0 < len(self.allowed_token_ids) <= contract.MAX_LOGPROB_TOKEN_IDS:
                raise RequestError(
                    f"Beam search takes 1 to {contract.MAX_LOGPROB_TOKEN_IDS} allowed_token_ids.",
                    "allowed_token_ids",
                )
