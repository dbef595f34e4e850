"""From the fields that all generating requests share to sampling parameters and a prompt."""

from collections.abc import Iterable, Sequence
from typing import Any

from stoker.api.generate.schema import CompletionRequest, GenerationRequest, SamplingFields
from stoker.api.web.http import Json
from stoker.contract.budget import keep
from stoker.contract.errors import PromptTooLongError, RequestError
from stoker.contract.params import MAX_CHOICES, MAX_LISTED_IDS, SamplingParams
from stoker.engine.engine import Engine
from stoker.engine.prepare.prompts import Prompt
from stoker.engine.scores import BYTES_PER_ENTRY
from stoker.media.images import SourceImage
from stoker.text.formats import ReasoningPhase

_FREE_BYTES = 64 << 10  # that a request may keep without waiting for room


def sampling_params(
    engine: Engine, body: GenerationRequest, default_length: int | None, **overrides: Any
) -> tuple[SamplingParams, str]:
    """The request's values over the model's defaults, and the field that holds its grammar."""
    given = {name: getattr(body, name) for name in SamplingFields.__struct_fields__}
    stated = {
        name: value for name, value in (*given.items(), *overrides.items()) if value is not None
    }
    for name, value in stated.items():  # before the checks of its type copy it
        if isinstance(value, list | dict) and len(value) > MAX_LISTED_IDS:
            raise RequestError(f"{name} has over {MAX_LISTED_IDS} entries.", name)
    length = default_length and max(default_length, stated.get("min_tokens", 0))
    values: Json = engine.sampling_defaults | {"max_tokens": length} | stated
    params, field = SamplingParams(**values), "structured_outputs"
    for name, wanted in _other_formats(body).items():
        if params.structured_outputs is not None:
            raise RequestError(f"{name} cannot be combined with {field}.", name)
        spacing = {"whitespace_pattern": body.guided_whitespace_pattern}
        values["structured_outputs"] = wanted | spacing
        params, field = SamplingParams(**values), name
    return params, field


def check_prompt(
    engine: Engine,
    body: GenerationRequest,
    source: Any,
    params: SamplingParams,
    grammar_field: str,
    photos: Sequence[SourceImage] = (),
    phase: ReasoningPhase | None = None,
) -> Prompt:
    stated = body.add_special_tokens  # a chat template writes its own
    return engine.prompts.check(
        source,
        params,
        photos,
        add_special_tokens=isinstance(body, CompletionRequest) if stated is None else stated,
        truncate_to=body.truncate_prompt_tokens,
        truncation_side=body.truncation_side,
        phase=phase,
        grammar_field=grammar_field,
        priority=body.priority,
    )


def check_fan_out(prompts: int, params: SamplingParams) -> None:
    if prompts * params.n > MAX_CHOICES:
        raise RequestError(
            f"Prompts times n is {prompts * params.n}; the limit is {MAX_CHOICES}.", "n"
        )
    lists = params.logit_bias, params.allowed_token_ids, params.stop_token_ids
    listed = sum(len(ids) for ids in lists if ids) + sum(map(len, params.bad_words or ()))
    if prompts * listed > MAX_LISTED_IDS:
        raise RequestError(
            f"Prompts times listed token ids is over {MAX_LISTED_IDS}; send fewer prompts.",
            "prompt",
        )


def refuse_long_ids(engine: Engine, prompt: Any) -> None:
    """Refuses token ids that are far too many before the checks of their types copy them."""
    context = engine.capacity.max_model_len
    if isinstance(prompt, list) and prompt:
        for ids in prompt[:MAX_CHOICES] if isinstance(prompt[0], list) else [prompt]:
            if isinstance(ids, list) and len(ids) > context and isinstance(ids[0], int):
                raise PromptTooLongError(len(ids), context)


class Tally:
    """What a request keeps of one kind, counted as it is made so that a refusal comes in time."""

    def __init__(self, what: str, param: str) -> None:
        self._what, self._param, self._uncounted = what, param, 0

    def add(self, size: int) -> None:
        self._uncounted += size
        if self._uncounted > _FREE_BYTES:
            keep(self._uncounted, self._what, self._param)
            self._uncounted = 0


def collect_prompts(prompts: Iterable[Prompt], param: str) -> list[Prompt]:
    """Waits for room for each prompt before the next is made.

    The first alone is bounded by the context, and is free.
    """
    collected, tally = list[Prompt](), Tally("prompts", param)
    for prompt in prompts:
        if collected:
            grammar = prompt.constraint.grammar if prompt.constraint else None
            tally.add(8 * len(prompt.tokens) + len(prompt.text or "") + len(grammar or ""))
        collected.append(prompt)
    return collected


def keep_prompts(prompts: list[Prompt], *, echo: bool) -> None:
    """Waits for room for what running the prompts adds: their copies for `n`, and their tables."""
    params, tokens = prompts[0].params, sum(len(prompt.tokens) for prompt in prompts)
    size = 4 * tokens * (params.n - 1)
    if echo:
        size += params.n * sum(len(prompt.text or "") for prompt in prompts)
    keep_unless_small(size, "prompts times n", "n")
    if params.prompt_logprobs is not None:
        # For several choices, the tables' compressed JSON is kept as well.
        entries = tokens * (params.prompt_logprobs + 1) * min(params.n, 2)
        keep_unless_small(entries * BYTES_PER_ENTRY, "prompts' log-probabilities", "prompt")


def keep_unless_small(size: int, what: str, param: str) -> None:
    if size > _FREE_BYTES:
        keep(size, what, param)


def _other_formats(body: GenerationRequest) -> dict[str, Json]:
    """Other spellings of `structured_outputs`, by field."""
    found: dict[str, Json] = {
        f"guided_{kind}": {kind: value}
        for kind in ("json", "regex", "choice", "grammar")
        if (value := getattr(body, f"guided_{kind}")) is not None
    }
    match body.response_format:
        case None | {"type": "text"}:
            return found
        case {"type": "json_schema", "json_schema": {"schema": dict() | bool() as schema}}:
            return found | {"response_format": {"json": schema}}
        case {"type": "json_object"}:
            return found | {"response_format": {"json_object": True}}
        case {"type": "structural_tag"}:
            return found | {"response_format": {"structural_tag": body.response_format}}
    raise RequestError(
        "response_format must be of type text, json_object, structural_tag, or json_schema with "
        "a json_schema.schema.",
        "response_format",
    )
