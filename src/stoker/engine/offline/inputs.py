"""The forms of a prompt, under vLLM's names."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypeAlias, TypedDict


class _PromptOptions(TypedDict, total=False):
    multi_modal_data: Mapping[str, Any] | None  # {"image": a PIL image, or a list of them}
    multi_modal_uuids: Mapping[str, Any]  # changes nothing, since images are known by their content
    cache_salt: str  # only prompts with the same salt share cached pages


class TextPrompt(_PromptOptions):
    prompt: str


class TokensPrompt(_PromptOptions):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # is only repeated in the output


PromptType: TypeAlias = str | TextPrompt | TokensPrompt | Mapping[str, Any] | Sequence[int]
