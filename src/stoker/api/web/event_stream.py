"""Server-sent events, and the keep-alives that stop a proxy from closing a silent stream."""

import asyncio
import time
from collections.abc import AsyncIterator

from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse

from stoker.api.web.http import Json
from stoker.api.web.lazy_json import JsonPart, encode_parts, stream_parts

KEEP_ALIVE_SECONDS = 4  # A stream that has been silent for this long sends a keep-alive.
_KEEP_ALIVE_COMMENT = b": keep-alive\n\n"


def event_stream(
    batches: AsyncIterator[list[Json]],
    *,
    final_data: bytes = b"",
    keep_alive_event: Json | None = None,
) -> Response:
    """Returns a response that sends each batch of events in one write, and then `final_data`.

    An empty batch sends a keep-alive if one is due: `keep_alive_event`, or else a comment.
    """
    keep_alive: list[JsonPart] = [_KEEP_ALIVE_COMMENT]
    if keep_alive_event is not None:
        keep_alive = _encode_event(keep_alive_event)

    async def writes() -> AsyncIterator[bytes]:
        last_write_at = time.monotonic()
        last_was_comment = False
        try:
            async for events in batches:
                if events:
                    parts = [part for event in events for part in _encode_event(event)]
                    # `vllm bench` strips each read, so it takes what follows a lone comment for
                    # more of that comment. A second comment in the same write ends the first.
                    if last_was_comment:
                        parts.insert(0, _KEEP_ALIVE_COMMENT)
                elif time.monotonic() - last_write_at >= KEEP_ALIVE_SECONDS:
                    parts = keep_alive
                else:
                    continue
                last_write_at = time.monotonic()
                last_was_comment = not events and keep_alive_event is None
                async for data in stream_parts(parts):
                    yield data
        except ClientDisconnect:
            return
        if final_data:
            yield b"data: %s\n\n" % final_data

    headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
    return StreamingResponse(writes(), media_type="text/event-stream", headers=headers)


def _encode_event(event: Json) -> list[JsonPart]:
    """Returns the event's lines. An event that has a `type` is named after it."""
    name_line = b"event: %s\n" % event["type"].encode() if "type" in event else b""
    return [name_line + b"data: ", *encode_parts(event), b"\n\n"]


class KeepAliveTimer:
    """Wakes the streams that have been silent for a while, so that they can send a keep-alive.

    One timer serves all streams. With one each, a token would cost more the more streams there are.
    """

    def __init__(self) -> None:
        self._silent_since: dict[asyncio.Event, float] = {}
        self._timer: asyncio.TimerHandle | None = None

    def reset(self, wake: asyncio.Event) -> None:
        """Times a stream's silence from now. Once that is long, `wake` is set at every tick."""
        self._silent_since[wake] = time.monotonic()
        if self._timer is None:
            self._tick()

    def remove(self, wake: asyncio.Event) -> None:
        self._silent_since.pop(wake, None)

    def _tick(self) -> None:
        cutoff = time.monotonic() - KEEP_ALIVE_SECONDS
        for wake, since in self._silent_since.items():
            if since <= cutoff:
                wake.set()
        self._timer = None
        if self._silent_since:
            self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS / 3, self._tick)
