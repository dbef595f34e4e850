"""Describes each route of the route table: its summary, its body and its replies."""

from typing import Literal, NamedTuple

from msgspec import Struct

from stoker.api.control import lora_routes as lora
from stoker.api.control import weight_routes
from stoker.api.control.routes import AbortRequest, PauseQuery, ResetQuery, SleepQuery, WakeQuery
from stoker.api.control.server_info import ServerInfoQuery
from stoker.api.dialects.anthropic.request import CountTokensRequest, MessagesRequest
from stoker.api.dialects.openai.chat import Conversations
from stoker.api.dialects.pooling import schema as pooling_schema
from stoker.api.dialects.responses.request import ResponsesRequest
from stoker.api.dialects.tokens.derender import ChatDerenderRequest, CompletionDerenderRequest
from stoker.api.dialects.tokens.generate import GenerateRequest
from stoker.api.dialects.tokens.scoring import ScoringRequest
from stoker.api.generate import schema
from stoker.api.observe.routes import ScaleRequest
from stoker.api.reference import control, pooling, replies, weights
from stoker.api.web.http import Json


class RetrieveQuery(Struct):
    stream: bool = False
    starting_after: int = -1


class ItemsQuery(Struct):
    limit: int = 20
    order: Literal["asc", "desc"] = "desc"
    after: str | None = None


class RequestBody(NamedTuple):
    example: Json
    structs: tuple[type, ...]  # The body has the fields of them all.


class Operation(NamedTuple):
    summary: str
    body: RequestBody | None = None
    reply_types: tuple[object, ...] = ()  # A JSON reply has one of these types.
    event_types: tuple[type, ...] = ()  # Each event of a stream has one of these.
    error_type: type = replies.Error
    query: type | None = None  # a struct whose fields are the query's parameters
    media_type: str | None = None  # of a reply that is not JSON


_MESSAGES = [{"role": "user", "content": "Hello"}]
_CHAT_EXAMPLE = {"messages": _MESSAGES, "max_tokens": 32}
_GENERATED_EXAMPLE = {"choices": [{"index": 0, "token_ids": [72, 105], "finish_reason": "length"}]}

_CHAT_BODY = RequestBody(_CHAT_EXAMPLE, (schema.Conversation, schema.ChatRequest))
_COMPLETION_BODY = RequestBody({"prompt": "Hello", "max_tokens": 16}, (schema.CompletionRequest,))

_RESPONSE_EVENTS = (
    replies.LifecycleEvent,
    replies.ItemEvent,
    replies.PartEvent,
    replies.DeltaEvent,
    replies.DoneEvent,
)
_MESSAGE_EVENTS = (
    replies.MessageStart,
    replies.BlockStart,
    replies.BlockDelta,
    replies.BlockStop,
    replies.MessageDelta,
    replies.MessageStop,
    replies.Ping,
    replies.MessagesError,
)

_DOCUMENTS = ["Paris is in France.", "Cats sleep a lot."]
_SCORE = Operation(
    "Score documents against queries",
    body=RequestBody(
        {"queries": "Where is Paris?", "documents": _DOCUMENTS}, (pooling_schema.ScoreRequest,)
    ),
    reply_types=(pooling.PairScores,),
)
_RERANK = Operation(
    "Sort documents by their scores",
    body=RequestBody(
        {"query": "Where is Paris?", "documents": _DOCUMENTS}, (pooling_schema.RerankRequest,)
    ),
    reply_types=(pooling.Ranking,),
)

OPERATIONS = {
    "POST /v1/chat/completions": Operation(
        "Answer a conversation",
        body=_CHAT_BODY,
        reply_types=(replies.ChatCompletion,),
        event_types=(replies.ChatChunk, replies.Error),
    ),
    "POST /v1/chat/completions/batch": Operation(
        "Answer many conversations",
        body=RequestBody(
            _CHAT_EXAMPLE | {"messages": [_MESSAGES, _MESSAGES]},
            (Conversations, schema.ChatRequest),
        ),
        reply_types=(replies.ChatCompletion,),
    ),
    "POST /v1/completions": Operation(
        "Continue a text",
        body=_COMPLETION_BODY,
        reply_types=(replies.Completion,),
        event_types=(replies.Completion, replies.Error),
    ),
    "POST /v1/responses": Operation(
        "Create a response",
        body=RequestBody({"input": "Hello", "max_output_tokens": 32}, (ResponsesRequest,)),
        reply_types=(replies.ResponseObject,),
        event_types=_RESPONSE_EVENTS,
    ),
    "POST /v1/responses/input_tokens": Operation(
        "Count an input's tokens",
        body=RequestBody({"input": "Hello"}, (ResponsesRequest,)),
        reply_types=(replies.ResponsesTokenCount,),
    ),
    "GET /v1/responses/{response_id}": Operation(
        "Get a stored response, or rejoin its stream",
        reply_types=(replies.ResponseObject,),
        event_types=_RESPONSE_EVENTS,
        query=RetrieveQuery,
    ),
    "GET /v1/responses/{response_id}/input_items": Operation(
        "List a stored response's input", reply_types=(replies.ItemList,), query=ItemsQuery
    ),
    "DELETE /v1/responses/{response_id}": Operation(
        "Delete a stored response", reply_types=(replies.DeletedResponse,)
    ),
    "POST /v1/responses/{response_id}/cancel": Operation(
        "Cancel a background response", reply_types=(replies.ResponseObject,)
    ),
    "POST /v1/messages": Operation(
        "Answer in Anthropic's dialect",
        body=RequestBody(_CHAT_EXAMPLE, (MessagesRequest,)),
        reply_types=(replies.MessageReply,),
        event_types=_MESSAGE_EVENTS,
        error_type=replies.MessagesError,
    ),
    "POST /v1/messages/count_tokens": Operation(
        "Count a prompt's tokens",
        body=RequestBody({"messages": _MESSAGES}, (CountTokensRequest,)),
        reply_types=(replies.MessagesTokenCount,),
        error_type=replies.MessagesError,
    ),
    "POST /v1/embeddings": Operation(
        "Embed texts",
        body=RequestBody({"input": _DOCUMENTS}, (pooling_schema.EmbeddingRequest,)),
        reply_types=(pooling.Embeddings,),
        media_type="application/octet-stream",
    ),
    "POST /v2/embed": Operation(
        "Embed texts in Cohere's dialect",
        body=RequestBody({"texts": _DOCUMENTS}, (pooling_schema.CohereEmbedRequest,)),
        reply_types=(pooling.CohereEmbeddings,),
    ),
    "POST /pooling": Operation(
        "Get the results of any pooling task",
        body=RequestBody({"input": "Hello"}, (pooling_schema.PoolingRequest,)),
        reply_types=(pooling.PoolingResults,),
        media_type="application/octet-stream",
    ),
    "POST /classify": Operation(
        "Classify texts",
        body=RequestBody({"input": _DOCUMENTS}, (pooling_schema.ClassifyRequest,)),
        reply_types=(pooling.Classifications,),
    ),
    "POST /score": _SCORE,
    "POST /v1/score": _SCORE,
    "POST /rerank": _RERANK,
    "POST /v1/rerank": _RERANK,
    "POST /v2/rerank": _RERANK,
    "GET /v1/models": Operation("List the served names", reply_types=(replies.ModelList,)),
    "POST /tokenize": Operation(
        "Tokenise a prompt, or chat messages",
        body=RequestBody({"prompt": "Hello"}, (schema.TokenizeRequest,)),
        reply_types=(replies.Tokenized,),
    ),
    "POST /detokenize": Operation(
        "Decode token ids",
        body=RequestBody({"tokens": [72, 105]}, (schema.DetokenizeRequest,)),
        reply_types=(replies.Detokenized,),
    ),
    "POST /v1/chat/completions/render": Operation(
        "Make a job of token ids", body=_CHAT_BODY, reply_types=(replies.RenderedJob,)
    ),
    "POST /v1/completions/render": Operation(
        "Make a job per prompt", body=_COMPLETION_BODY, reply_types=(list[replies.RenderedJob],)
    ),
    "POST /inference/v1/generate": Operation(
        "Run a job",
        body=RequestBody(
            {"token_ids": [72], "sampling_params": {"max_tokens": 16}}, (GenerateRequest,)
        ),
        reply_types=(replies.GenerateReply,),
        event_types=(replies.GenerateReply, replies.Error),
    ),
    "POST /v1/chat/completions/derender": Operation(
        "Make a reply from ids",
        body=RequestBody(
            {"generate_response": _GENERATED_EXAMPLE, "chat_request": _CHAT_EXAMPLE},
            (ChatDerenderRequest,),
        ),
        reply_types=(replies.ChatCompletion, replies.DerenderedChunk),
    ),
    "POST /v1/completions/derender": Operation(
        "Make a text from ids",
        body=RequestBody(
            {"generate_responses": [_GENERATED_EXAMPLE]}, (CompletionDerenderRequest,)
        ),
        reply_types=(replies.Completion, replies.DerenderedChunk),
    ),
    "POST /generative_scoring": Operation(
        "Score a label after each item",
        body=RequestBody(
            {"query": "2 > ", "items": ["1? "], "label_token_ids": [89, 78]}, (ScoringRequest,)
        ),
        reply_types=(replies.Scores,),
    ),
    "POST /invocations": Operation(
        "Any request that runs the model, for SageMaker",
        body=RequestBody(_CHAT_EXAMPLE, (schema.GenerationRequest,)),
        reply_types=(
            *(replies.ChatCompletion, replies.Completion, pooling.Embeddings),
            *(pooling.PoolingResults, pooling.Classifications, pooling.PairScores, pooling.Ranking),
        ),
        event_types=(replies.ChatChunk, replies.Completion, replies.Error),
    ),
    "GET /server_info": Operation(
        "The settings that concern a trainer",
        reply_types=(weights.ServerInfo,),
        query=ServerInfoQuery,
    ),
    "GET /get_world_size": Operation(
        "Count the server's ranks in a trainer's group",
        reply_types=(weights.WorldSize,),
        query=weight_routes.WorldSizeQuery,
    ),
    "POST /init_weight_transfer_engine": Operation(
        "Join a trainer's group",
        body=RequestBody(
            {"init_info": {"master_address": "127.0.0.1", "master_port": 29500, "world_size": 2}},
            (weight_routes.InitTransferRequest,),
        ),
        reply_types=(weights.Acknowledgement,),
    ),
    "POST /shutdown_weight_transfer_engine": Operation(
        "Leave the trainer's group", reply_types=(weights.Acknowledgement,)
    ),
    "POST /start_weight_update": Operation(
        "Begin an update by broadcast",
        body=RequestBody({}, (weight_routes.StartUpdateRequest,)),
        reply_types=(weights.Acknowledgement,),
    ),
    "POST /update_weights": Operation(
        "Load a folder, or receive a broadcast",
        body=RequestBody(
            {"weight_dir": "/checkpoints/step-1"}, (weight_routes.UpdateWeightsRequest,)
        ),
        reply_types=(weights.Acknowledgement,),
    ),
    "POST /finish_weight_update": Operation(
        "Load what has been broadcast",
        body=RequestBody({"weight_version": "1"}, (weight_routes.FinishUpdateRequest,)),
        reply_types=(weights.Acknowledgement,),
    ),
    "POST /update_weight_version": Operation(
        "Label the weights",
        body=RequestBody({"new_version": "1"}, (weight_routes.NewVersionRequest,)),
        reply_types=(weights.VersionSet,),
    ),
    "GET /weight_info": Operation("The weights' label", reply_types=(weights.WeightInfo,)),
    "POST /collective_rpc": Operation(
        "Update weights by a worker's method",
        body=RequestBody({"method": "reload_weights"}, (weight_routes.RpcRequest,)),
        reply_types=(weights.RpcResults,),
    ),
    "POST /sleep": Operation("Free memory", reply_types=(control.Asleep,), query=SleepQuery),
    "POST /wake_up": Operation("End a sleep", reply_types=(control.Woken,), query=WakeQuery),
    "GET /is_sleeping": Operation("Whether the engine sleeps", reply_types=(control.IsSleeping,)),
    "POST /pause": Operation(
        "Stop generating", reply_types=(control.PauseStatus,), query=PauseQuery
    ),
    "POST /resume": Operation("End a pause", reply_types=(control.PauseStatus,)),
    "GET /is_paused": Operation("Whether the engine is paused", reply_types=(control.IsPaused,)),
    "POST /abort_requests": Operation(
        "End requests in flight",
        body=RequestBody({"request_ids": ["chatcmpl-1"]}, (AbortRequest,)),
        reply_types=(control.Aborted,),
    ),
    "POST /reset_prefix_cache": Operation(
        "Empty the prefix cache", reply_types=(control.CacheReset,), query=ResetQuery
    ),
    "POST /reset_encoder_cache": Operation("Forget the features of images"),
    "POST /reset_mm_cache": Operation("Accepted for vLLM's clients"),
    "POST /v1/load_lora_adapter": Operation(
        "Load a LoRA adapter",
        body=RequestBody(
            {"lora_name": "sql", "lora_path": "/adapters/sql"}, (lora.LoadAdapterRequest,)
        ),
        media_type="text/plain",
    ),
    "POST /v1/unload_lora_adapter": Operation(
        "Unload a LoRA adapter",
        body=RequestBody({"lora_name": "sql"}, (lora.UnloadAdapterRequest,)),
        media_type="text/plain",
    ),
    "POST /adapters": Operation(
        "Load a LoRA adapter, for SageMaker",
        body=RequestBody({"name": "sql", "src": "/adapters/sql"}, (lora.SageMakerAdapter,)),
        media_type="text/plain",
    ),
    "DELETE /adapters/{adapter_name}": Operation(
        "Unload a LoRA adapter, for SageMaker", media_type="text/plain"
    ),
    "GET /": Operation("A page to chat in, with live charts", media_type="text/html"),
    "GET /health": Operation("200 while the engine lives"),
    "GET /ping": Operation("The same as /health"),
    "POST /ping": Operation("The same as /health"),
    "GET /load": Operation("Count the requests in flight", reply_types=(replies.Load,)),
    "GET /version": Operation("Stoker's version", reply_types=(replies.Version,)),
    "GET /metrics": Operation("Prometheus metrics", media_type="text/plain"),
    "POST /is_scaling_elastic_ep": Operation(
        "Whether replicas are changing", reply_types=(replies.Scaling,)
    ),
    "POST /scale_elastic_ep": Operation(
        "Add or drain replicas",
        body=RequestBody({"new_data_parallel_size": 1}, (ScaleRequest,)),
        reply_types=(replies.Scaled,),
    ),
}
