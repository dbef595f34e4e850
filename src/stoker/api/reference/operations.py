"""What each route answers, and which parameters it takes besides its body."""

from typing import Literal, NamedTuple

from msgspec import Struct

from stoker.api.reference import replies


class RetrieveQuery(Struct):
    stream: bool = False
    starting_after: int = -1


class ItemsQuery(Struct):
    limit: int = 20
    order: Literal["asc", "desc"] = "desc"
    after: str | None = None


class Operation(NamedTuple):
    whole: tuple[object, ...] = ()  # A JSON reply has one of these types.
    events: tuple[type, ...] = ()  # A stream's events have these.
    error: type = replies.Error
    query: type | None = None
    media_type: str | None = None  # of a reply that is not JSON


_CHAT = Operation((replies.ChatCompletion,), (replies.ChatChunk, replies.Error))
_COMPLETION = Operation((replies.Completion,), (replies.Completion, replies.Error))
_RESPONSE = Operation(
    (replies.ResponseObject,),
    (
        replies.LifecycleEvent,
        replies.ItemEvent,
        replies.PartEvent,
        replies.DeltaEvent,
        replies.DoneEvent,
    ),
)
_MESSAGE = Operation(
    (replies.MessageReply,),
    (
        replies.MessageStart,
        replies.BlockStart,
        replies.BlockDelta,
        replies.BlockStop,
        replies.MessageDelta,
        replies.MessageStop,
        replies.Ping,
        replies.MessagesError,
    ),
    error=replies.MessagesError,
)

OPERATIONS = {
    "POST /v1/chat/completions": _CHAT,
    "POST /v1/chat/completions/batch": Operation(_CHAT.whole),
    "POST /v1/completions": _COMPLETION,
    "POST /v1/responses": _RESPONSE,
    "GET /v1/responses/{response_id}": _RESPONSE._replace(query=RetrieveQuery),
    "DELETE /v1/responses/{response_id}": Operation((replies.DeletedResponse,)),
    "POST /v1/responses/{response_id}/cancel": Operation(_RESPONSE.whole),
    "GET /v1/responses/{response_id}/input_items": Operation((replies.ItemList,), query=ItemsQuery),
    "POST /v1/responses/input_tokens": Operation((replies.ResponsesTokenCount,)),
    "POST /v1/messages": _MESSAGE,
    "POST /v1/messages/count_tokens": Operation(
        (replies.MessagesTokenCount,), error=replies.MessagesError
    ),
    "GET /v1/models": Operation((replies.ModelList,)),
    "POST /tokenize": Operation((replies.Tokenized,)),
    "POST /detokenize": Operation((replies.Detokenized,)),
    "POST /v1/chat/completions/render": Operation((replies.RenderedJob,)),
    "POST /v1/completions/render": Operation((list[replies.RenderedJob],)),
    "POST /inference/v1/generate": Operation(
        (replies.GenerateReply,), (replies.GenerateReply, replies.Error)
    ),
    "POST /v1/chat/completions/derender": Operation((*_CHAT.whole, replies.DerenderedChunk)),
    "POST /v1/completions/derender": Operation((*_COMPLETION.whole, replies.DerenderedChunk)),
    "POST /generative_scoring": Operation((replies.Scores,)),
    "POST /invocations": Operation(
        _CHAT.whole + _COMPLETION.whole, (replies.ChatChunk, *_COMPLETION.events)
    ),
    "GET /": Operation(media_type="text/html"),
    "GET /load": Operation((replies.Load,)),
    "GET /version": Operation((replies.Version,)),
    "GET /metrics": Operation(media_type="text/plain"),
    "POST /is_scaling_elastic_ep": Operation((replies.Scaling,)),
    "POST /scale_elastic_ep": Operation((replies.Scaled,)),
}
