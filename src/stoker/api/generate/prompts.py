"""Has the engine build a request's prompts, and refuses requests that would have too many."""

from collections.abc import Sequence
from typing import Any

from stoker.api.generate.schema import CompletionRequest, GenerationRequest
from stoker.contract.errors import PromptTooLongError, RequestError
from stoker.contract.params import MAX_CHOICES, MAX_LISTED_IDS, SamplingParams
from stoker.engine.engine import Engine
from stoker.engine.prepare.prompts import Prompt
from stoker.media.images import SourceImage
from stoker.text.format_types import ReasoningPhase


def build_prompt(
    engine: Engine,
    body: GenerationRequest,
    text_or_ids: Any,
    params: SamplingParams,
    *,
    grammar_field: str,
    images: Sequence[SourceImage] = (),
    reasoning_phase: ReasoningPhase | None = None,
) -> Prompt:
    """Tokenises, truncates and checks a prompt. An error in its grammar names `grammar_field`."""
    add_special_tokens = body.add_special_tokens
    if add_special_tokens is None:  # A chat template writes its own special tokens.
        add_special_tokens = isinstance(body, CompletionRequest)
    return engine.prompt_checker.check(
        text_or_ids,
        params,
        images,
        add_special_tokens=add_special_tokens,
        truncate_to=body.truncate_prompt_tokens,
        truncation_side=body.truncation_side,
        phase=reasoning_phase,
        grammar_field=grammar_field,
        priority=body.priority,
    )


def check_num_prompts(num_prompts: int, params: SamplingParams) -> None:
    """Raises a 400 if the prompts would make too many choices, or too many copies of id lists."""
    num_choices = num_prompts * params.n
    if num_choices > MAX_CHOICES:
        raise RequestError(f"Prompts times n is {num_choices}; the limit is {MAX_CHOICES}.", "n")
    id_lists = (params.logit_bias, params.allowed_token_ids, params.stop_token_ids)
    num_listed = sum(len(ids) for ids in id_lists if ids)
    num_listed += sum(len(word) for word in params.bad_words or ())
    if num_prompts * num_listed > MAX_LISTED_IDS:
        raise RequestError(
            f"Prompts times listed token ids is over {MAX_LISTED_IDS}; send fewer prompts.",
            "prompt",
        )


def refuse_long_ids(engine: Engine, field: Any) -> None:
    """Raises a 400 if an unchecked field has a list of ids that is longer than the context.

    Call it before `convert`, which would copy the list.
    """
    if not isinstance(field, list) or not field:
        return
    max_model_len = engine.capacity.max_model_len
    prompts = field[:MAX_CHOICES] if isinstance(field[0], list) else [field]
    for ids in prompts:
        if isinstance(ids, list) and len(ids) > max_model_len and isinstance(ids[0], int):
            raise PromptTooLongError(len(ids), max_model_len)
