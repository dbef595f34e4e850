"""One client's HTTP connection, with the limits that must hold before any route runs.

A request's *head* is its request line and headers. uvicorn parses it, but bounds neither its size
nor the time that it takes to arrive.
"""

import contextlib
import math
import socket
import struct
import time
from typing import Any, Literal, Protocol

import httptools
import msgspec
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from stoker.api.web.errors import error_body
from stoker.contract.errors import RequestError

MAX_HEAD_BYTES = 64 << 10
MAX_HEADERS = 256
MAX_PIPELINED = 64  # requests that may wait behind the one being answered
HEADER_OVERHEAD_BYTES = 128  # what the Python objects of one header take beyond its text
HEAD_SECONDS = 30
# A proxy must be the first to close an idle connection, or its next request may meet a reset.
# Go's transport keeps one for 90 seconds.
IDLE_SECONDS = 120
# Closing a socket with unread data resets it, which can destroy a refusal on its way. So what the
# client still sends after a refusal is discarded, for this long at most.
DISCARD_SECONDS = 30
_TCP_INFO_BYTES = struct.Struct("120xQQ")  # tcpi_bytes_acked and tcpi_bytes_received


class ConnectionOwner(Protocol):
    """The methods that a connection calls on the acceptor that made it."""

    @property
    def is_full(self) -> bool: ...

    def record_head_bytes(self, connection: "Connection", num_bytes: int) -> None:
        """Records the bytes held for the head of a request that has not wholly arrived."""

    def forget(self, connection: "Connection") -> None: ...


class Connection(HttpToolsProtocol):
    """Extends uvicorn's HTTP protocol with size limits and deadlines.

    It exists from the moment of accepting, and has no `transport` until any TLS handshake is done.
    uvicorn's `cycle` is the latest request together with its response.
    """

    def __init__(
        self, owner: ConnectionOwner, accepted: socket.socket, **uvicorn_arguments: Any
    ) -> None:
        super().__init__(**uvicorn_arguments)
        self._owner = owner
        self._socket = accepted
        self.active_at = time.monotonic()  # when data last came, or a response last ended
        self.expires_at = self.active_at + HEAD_SECONDS
        self._reading: Literal["nothing", "head", "body", "refused"] = "nothing"
        # This counts the bytes parsed since a head last ended or a part of a body last came. They
        # are a head, trailers or chunk extensions, which the parser buffers.
        self._framing_bytes = 0
        self._head_bytes = 0  # of the latest complete head
        self._head_to_reparse = b""  # the latest head without its Upgrade header, if it had one

    @property
    def is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def waits_for_client(self) -> bool:
        """Whether nothing can happen until the client sends more, or takes what it was sent."""
        if not self.is_answering or self.flow.write_paused:
            return True
        server_is_behind = self.flow.read_paused or self.cycle.waiting_for_100_continue
        return self._reading == "body" and not server_is_behind

    @property
    def has_unsent_data(self) -> bool:
        return self.transport is not None and self.transport.get_write_buffer_size() > 0

    def bytes_transferred(self) -> int:
        """Returns the bytes that the client has sent or acknowledged, as the kernel counts them."""
        try:
            info = self._socket.getsockopt(
                socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO_BYTES.size
            )
            return sum(_TCP_INFO_BYTES.unpack(info))
        except (OSError, struct.error):
            return 0

    def has_unread_data(self) -> bool:
        try:
            return bool(self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except OSError:
            return False

    def expire(self) -> None:
        """Ends a connection whose `expires_at` has passed."""
        if self._reading == "head":
            self._refuse(408, f"The request's headers did not arrive in {HEAD_SECONDS} seconds.")
        if self.transport is None:
            self.drop()
        else:
            self.expires_at = math.inf
            self.transport.close()  # A slow reader still gets the rest of its reply.

    def drop(self) -> None:
        """Closes the connection at once, whatever it is doing."""
        if self.transport is not None:
            self.transport.abort()
            return
        with contextlib.suppress(OSError):  # This makes the TLS handshake fail.
            self._socket.shutdown(socket.SHUT_RDWR)

    # The event loop, uvicorn and its parser call the remaining public methods.

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()  # Its timer would keep this object alive.
        self._owner.forget(self)

    def data_received(self, data: bytes) -> None:
        """Feeds the parser no more than a head may hold, so an endless header costs nothing.

        The same limit covers trailers and chunk extensions.
        """
        self.active_at = time.monotonic()
        start = 0
        while start < len(data) and self._reading != "refused" and not self.transport.is_closing():
            piece = data[start : start + MAX_HEAD_BYTES - self._framing_bytes]
            start += len(piece)
            self._framing_bytes += len(piece)
            self._parse(piece)
            if self._framing_bytes >= MAX_HEAD_BYTES:
                self._refuse(431, f"The request line and headers are over {MAX_HEAD_BYTES} bytes.")
        held_bytes = 0
        if self._reading in ("head", "body"):
            held_bytes = self._head_bytes + self._framing_bytes
            held_bytes += HEADER_OVERHEAD_BYTES * len(self.headers)
        self._owner.record_head_bytes(self, held_bytes)

    def on_message_begin(self) -> None:
        if self._reading == "refused":
            return
        super().on_message_begin()
        self._reading = "head"
        self._head_bytes = 0
        if self.cycle is not None:  # The first request's time counts from connecting.
            self._set_expiry()

    def on_url(self, url: bytes) -> None:
        if self._reading != "refused":
            super().on_url(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._reading != "head":  # No route reads trailers.
            return
        if len(self.headers) == MAX_HEADERS:
            self._refuse(431, f"The request has over {MAX_HEADERS} headers.")
        else:
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if self._reading == "refused":
            return
        if self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers):
            self._head_to_reparse = self._head_without_upgrade()
            return
        if len(self.pipeline) == MAX_PIPELINED:
            self._refuse(429, f"Over {MAX_PIPELINED} requests are pipelined.")
            return
        super().on_headers_complete()
        self._reading = "body"
        self.expires_at = math.inf
        self._head_bytes = len(self.url) + sum(
            len(name) + len(value) for name, value in self.headers
        )
        self._framing_bytes = 0
        if self._owner.is_full:  # The clients that wait to connect get their turn.
            self.cycle.keep_alive = False

    def on_body(self, body: bytes) -> None:
        if self._reading != "refused":
            self._framing_bytes = 0
            super().on_body(body)

    def on_message_complete(self) -> None:
        if self._reading != "refused" and not self._head_to_reparse:
            super().on_message_complete()
            self._reading = "nothing"
            self._framing_bytes = 0
            self._set_expiry()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self.active_at = time.monotonic()
        self._set_expiry()

    def _parse(self, data: bytes) -> None:
        """Ignores a request's offer of another protocol, as HTTP allows.

        Java's client offers `h2c` by default. The parser takes all that follows such a head for the
        other protocol, so a fresh parser is given the head without the offer, and then the body.
        """
        self._unset_keepalive_if_required()
        while data and self._reading != "refused":
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                data = self._head_to_reparse + data[upgrade.args[0] :]
                self._head_to_reparse = b""
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn
            except httptools.HttpParserError:
                self.logger.warning("Invalid HTTP request received.")
                self.send_400_response("Invalid HTTP request received.")
                return

    def _head_without_upgrade(self) -> bytes:
        method = self.parser.get_method()
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (method, self.url, version)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([*lines, b"", b""])

    def _set_expiry(self) -> None:
        """Sets the deadline for the client's next move. There is none while a route is running."""
        if self.is_answering:
            seconds = math.inf
        elif self._reading == "nothing":
            seconds = IDLE_SECONDS
        elif self._reading == "head":
            seconds = HEAD_SECONDS
        else:
            seconds = DISCARD_SECONDS
        self.expires_at = time.monotonic() + seconds

    def _refuse(self, status: int, message: str) -> None:
        """Stops parsing. The client is told why, unless that would garble another response."""
        was_reading = self._reading
        self._reading = "refused"
        if was_reading == "refused":
            return
        if was_reading == "body":
            self.drop()
        elif self.is_answering:  # A pipelining client sends the unanswered requests again.
            self.cycle.keep_alive = False
        else:
            self.transport.write(_raw_error_response(status, message))
            if self.transport.can_write_eof():
                self.transport.write_eof()
            self.headers = []
            self.url = b""
            self._set_expiry()


def _raw_error_response(status: int, message: str) -> bytes:
    body = msgspec.json.encode(error_body(RequestError(message, status=status)))
    headers = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
    return STATUS_LINE[status] + headers % len(body) + body
