"""The replies and the events of streams. These types only describe what the routes build.

A field whose default is `UNSET` may be absent.
"""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from stoker.api.dialects.tokens.derender import StreamState
from stoker.api.dialects.tokens.generate import GenerateRequest
from stoker.api.reference import inputs
from stoker.api.web.http import Json
from stoker.contract.pooling import PoolingTask

# Chat completions and completions

FinishReason = Literal["stop", "length", "tool_calls", "abort"]


class PromptTokenDetails(Struct):
    cached_tokens: int


class OutputTokenDetails(Struct):
    reasoning_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokenDetails
    completion_tokens_details: OutputTokenDetails | UnsetType = UNSET


class PromptLogprob(Struct):
    logprob: float
    rank: int
    decoded_token: str


PromptLogprobs = list[dict[str, PromptLogprob] | None] | None


class Alternative(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class Choice(Struct, kw_only=True):
    index: int
    finish_reason: FinishReason | None
    stop_reason: int | str | UnsetType | None = UNSET
    token_ids: list[int] | UnsetType | None = UNSET
    routed_experts: str | UnsetType | None = UNSET


class ReplyMessage(Struct):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[inputs.ChatFunctionCall | inputs.ChatCustomCall] | UnsetType = UNSET


class ChatChoice(Choice):
    message: ReplyMessage
    logprobs: ChatLogprobs | None


class Envelope(Struct):
    id: str
    created: int
    model: str


class ChatCompletion(Envelope):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: Usage
    prompt_token_ids: list[int] | None
    prompt_logprobs: PromptLogprobs


class FunctionDelta(Struct):
    name: str | UnsetType = UNSET
    arguments: str | UnsetType = UNSET


class CustomDelta(Struct):
    name: str | UnsetType = UNSET
    input: str | UnsetType = UNSET


class CallDelta(Struct):
    index: int
    id: str | UnsetType = UNSET
    type: Literal["function", "custom"] | UnsetType = UNSET
    function: FunctionDelta | UnsetType = UNSET
    custom: CustomDelta | UnsetType = UNSET


class Delta(Struct):
    content: str | None
    role: Literal["assistant"] | UnsetType = UNSET
    reasoning: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[CallDelta] | UnsetType = UNSET


class ChunkChoice(Choice):
    delta: Delta
    logprobs: ChatLogprobs | None


class ChatChunk(Envelope):
    object: Literal["chat.completion.chunk"]
    choices: list[ChunkChoice]
    usage: Usage | UnsetType | None = UNSET
    prompt_token_ids: list[int] | UnsetType | None = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Choice):
    text: str
    logprobs: CompletionLogprobs | None
    prompt_token_ids: list[int] | None
    prompt_logprobs: PromptLogprobs


class Completion(Envelope):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: Usage | UnsetType | None = UNSET


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: int


class Error(Struct):
    error: ErrorDetail


# Responses


class InputTokenDetails(PromptTokenDetails):
    cache_write_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: InputTokenDetails
    output_tokens_details: OutputTokenDetails


class ResponseError(Struct):
    code: Literal["invalid_prompt", "server_error"]
    message: str


class IncompleteDetails(Struct):
    reason: Literal["max_output_tokens"]


class ResponseObject(Struct):
    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    model: str
    status: Literal["queued", "in_progress", "completed", "incomplete", "failed", "cancelled"]
    output: list[inputs.OutputItem]
    usage: ResponseUsage | None
    error: ResponseError | None
    incomplete_details: IncompleteDetails | None
    # The rest repeat the request.
    background: bool
    instructions: str | None
    max_output_tokens: int | None
    max_tool_calls: int | None
    metadata: dict[str, str]
    parallel_tool_calls: bool
    previous_response_id: str | None
    prompt_cache_key: str | None
    reasoning: Json | None
    safety_identifier: str | None
    service_tier: str
    store: bool
    text: Json
    tool_choice: str | Json
    tools: list[Json]
    truncation: Literal["auto", "disabled"]
    temperature: float
    top_p: float
    top_logprobs: int
    presence_penalty: float
    frequency_penalty: float


class LifecycleEvent(Struct):
    type: Literal[
        "response.created",
        "response.in_progress",
        "response.completed",
        "response.incomplete",
        "response.failed",
    ]
    sequence_number: int
    response: ResponseObject


class ItemEvent(Struct):
    type: Literal["response.output_item.added", "response.output_item.done"]
    sequence_number: int
    output_index: int
    item: inputs.OutputItem


class WithinItem(Struct, kw_only=True):
    sequence_number: int
    output_index: int
    item_id: str
    content_index: int | UnsetType = UNSET


class PartEvent(WithinItem):
    type: Literal["response.content_part.added", "response.content_part.done"]
    part: inputs.OutputText | inputs.ReasoningText


class DeltaEvent(WithinItem):
    type: Literal[
        "response.output_text.delta",
        "response.reasoning_text.delta",
        "response.function_call_arguments.delta",
        "response.custom_tool_call_input.delta",
    ]
    delta: str
    logprobs: list[TokenLogprob] | UnsetType = UNSET


class DoneEvent(WithinItem):
    type: Literal[
        "response.output_text.done",
        "response.reasoning_text.done",
        "response.function_call_arguments.done",
        "response.custom_tool_call_input.done",
    ]
    text: str | UnsetType = UNSET
    logprobs: list[TokenLogprob] | UnsetType = UNSET
    name: str | UnsetType = UNSET
    arguments: str | UnsetType = UNSET
    input: str | UnsetType = UNSET


class DeletedResponse(Struct):
    id: str
    object: Literal["response"]
    deleted: bool


class ItemList(Struct):
    object: Literal["list"]
    data: list[inputs.InputItem]
    first_id: str | None
    last_id: str | None
    has_more: bool


class ResponsesTokenCount(Struct):
    object: Literal["response.input_tokens"]
    input_tokens: int


# Messages

ReplyBlock = inputs.TextPart | inputs.ThinkingBlock | inputs.ToolUseBlock
StopReason = Literal[
    "end_turn", "tool_use", "stop_sequence", "max_tokens", "model_context_window_exceeded"
]


class ThinkingTokenDetails(Struct):
    thinking_tokens: int


class MessageUsage(Struct):
    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingTokenDetails | UnsetType | None = UNSET


class MessageEnding(Struct, kw_only=True):
    stop_reason: StopReason | None
    stop_sequence: str | None


class MessageReply(MessageEnding):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ReplyBlock]
    usage: MessageUsage


class MessageStart(Struct):
    type: Literal["message_start"]
    message: MessageReply


class BlockStart(Struct):
    type: Literal["content_block_start"]
    index: int
    content_block: ReplyBlock


class BlockPiece(Struct):
    type: Literal["text_delta", "thinking_delta", "signature_delta", "input_json_delta"]
    text: str | UnsetType = UNSET
    thinking: str | UnsetType = UNSET
    signature: str | UnsetType = UNSET
    partial_json: str | UnsetType = UNSET


class BlockDelta(Struct):
    type: Literal["content_block_delta"]
    index: int
    delta: BlockPiece


class BlockStop(Struct):
    type: Literal["content_block_stop"]
    index: int


class MessageDelta(Struct):
    type: Literal["message_delta"]
    delta: MessageEnding
    usage: MessageUsage


class MessageStop(Struct):
    type: Literal["message_stop"]


class Ping(Struct):
    type: Literal["ping"]


class MessagesTokenCount(Struct):
    input_tokens: int


class MessagesErrorDetail(Struct):
    type: str
    message: str


class MessagesError(Struct):
    type: Literal["error"]
    error: MessagesErrorDetail


# The other routes


class RenderedJob(GenerateRequest, kw_only=True):
    cache_salt: str | None  # type: ignore[assignment]  # A request takes null as unset.


class GeneratedLogprob(Struct):
    token_id: int
    logprob: float
    rank: int
    top_logprobs: "list[GeneratedLogprob] | UnsetType" = UNSET


class GeneratedLogprobs(Struct):
    content: list[GeneratedLogprob]


class GenerateChoice(Choice):
    logprobs: GeneratedLogprobs | None
    text: str | UnsetType = UNSET


class GenerateReply(Struct):
    request_id: str
    choices: list[GenerateChoice]
    usage: Usage | UnsetType | None = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


class DerenderedChunk(Struct):
    chunk: Json
    stream_state: StreamState


class ItemScore(Struct):
    index: int
    object: Literal["score"]
    score: float


class Scores(Envelope):
    object: Literal["list"]
    data: list[ItemScore]
    usage: Usage


class ModelCard(Struct):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    parent: str | None
    max_model_len: int | None
    pooling_task: PoolingTask | UnsetType = UNSET


class ModelList(Struct):
    object: Literal["list"]
    data: list[ModelCard]


class Tokenized(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(Struct):
    prompt: str


class Load(Struct):
    server_load: int


class Version(Struct):
    version: str


class Scaling(Struct):
    is_scaling_elastic_ep: bool


class Scaled(Struct):
    message: str
