"""The request bodies of OpenAI's routes, with vLLM's extra fields.

These structs check types, and `SamplingParams` checks ranges. Unknown fields are ignored.
"""

from typing import Any, Literal

import msgspec

from stoker.contract.errors import RequestError
from stoker.contract.params import StructuredOutputs

# These fields would change the answer, but are not implemented. Each is accepted only with one of
# the values listed here, which change nothing.
_UNSUPPORTED_FIELDS: dict[str, tuple[Any, ...]] = {
    "prompt_embeds": (),
    "audio": ({},),
    "mm_processor_kwargs": ({},),
    "media_io_kwargs": ({},),
    "kv_transfer_params": ({},),
    "repetition_detection": ({},),
    "vllm_xargs": ({},),
    "functions": ([],),
    "logits_processors": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "use_beam_search": (False,),
    "best_of": (1,),
    "suffix": ("",),
}
# The Responses and Messages dialects take these fields of a chat request under the same names.
SHARED_CHAT_FIELDS = (
    "model",
    "stream",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logit_bias",
    "allowed_token_ids",
    "bad_words",
    "min_tokens",
    "ignore_eos",
    "stop_token_ids",
    "include_stop_str_in_output",
    "skip_special_tokens",
    "structured_outputs",
    "thinking_token_budget",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "guided_whitespace_pattern",
    "truncate_prompt_tokens",
    "truncation_side",
    "chat_template",
    "chat_template_kwargs",
    "cache_salt",
    "priority",
)


def refuse_unsupported(fields: dict[str, Any]) -> None:
    """Raises a 400 if a field asks for something that is not implemented."""
    for name, harmless in _UNSUPPORTED_FIELDS.items():
        value = fields.get(name)
        if isinstance(value, dict):
            value = {key: item for key, item in value.items() if item is not None}
        if value is not None and value not in harmless:
            raise RequestError(f"{name} is not supported.", name)


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class SamplingFields(msgspec.Struct, kw_only=True):
    """The fields that `SamplingParams` takes under the same name. None means unset."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: list[int] | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    thinking_token_budget: int | None = None
    routed_experts_prompt_start: int | None = None
    structured_outputs: StructuredOutputs | None = None


class GenerationRequest(SamplingFields, kw_only=True):
    """The fields that completions and chat completions share."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: str = ""
    request_id: str | None = None
    priority: int = 0
    response_format: dict[str, Any] | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: str | list[int | str | list[int]]
    logprobs: int | None = None


class Conversation(msgspec.Struct, kw_only=True):
    """The fields that go to the chat template."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None  # None means `not continue_final_message`.
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    documents: list[dict[str, Any]] | None = None


class Function(msgspec.Struct):
    name: str
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FunctionTool(msgspec.Struct):
    function: Function
    type: Literal["function"] = "function"


class ChatRequest(GenerationRequest, kw_only=True):
    """A chat request's fields, apart from those in `Conversation`."""

    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True


class TokenizeRequest(msgspec.Struct, kw_only=True):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(msgspec.Struct, kw_only=True):
    model: str | None = None
    tokens: list[int]
