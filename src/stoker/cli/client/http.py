"""A client of an OpenAI-compatible server. It dials directly, and is safe on any thread."""

import contextlib
import http.client
import json
import os
import re
import ssl
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from stoker.cli.terminal import harmless
from stoker.contract.errors import EngineError, StartupError, short_repr

CONNECT_SECONDS = 10
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

Json = dict[str, Any]


class ServerError(EngineError):
    """The server refused a request, or its answer was of no use."""


class UnreachableError(ServerError):
    """The connection could not be made, or it broke."""


class Reply(NamedTuple):
    status: int
    body: Any
    retry_after: str


class Client:
    def __init__(
        self, url: str, key: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        """`url` may end in /v1, or in a route. Without a key, it takes the environment's."""
        whole = url.strip() if "://" in url else f"http://{url.strip()}"
        self.url = re.sub("(/v1(/chat/completions|/completions|/models)?)?/*$", "", whole)
        try:
            parts = urlsplit(self.url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError
            self._tls = ssl.create_default_context() if parts.scheme == "https" else None
            self._address = parts.hostname, parts.port or (443 if self._tls else 80)
        except ValueError:
            raise StartupError(
                f"{short_repr(url)} is not a URL like http://127.0.0.1:8000"
            ) from None
        self._prefix = parts.path
        key = key or os.environ.get("VLLM_API_KEY") or os.environ.get("OPENAI_API_KEY")
        self._headers = {"Content-Type": "application/json", **(headers or {})}
        if key:
            self._headers.setdefault("Authorization", f"Bearer {key.strip()}")
        if not all((name + value).isprintable() for name, value in self._headers.items()):
            raise StartupError("an API key or a header holds a line break or a control character")

    def models(self) -> list[str]:
        """The names that the server answers to."""
        with self._open("/v1/models", None) as response:
            self._check(response)
            match _decoded(response.read()):
                case {"data": [{"id": str()}, *_] as cards}:
                    return [str(card.get("id")) for card in cards if isinstance(card, dict)]
        raise ServerError(f"{self.url}/v1/models lists no model")

    def post(self, path: str, body: Json) -> Reply:
        """The reply, whatever its status."""
        with self._open(path, body) as response:
            wait = response.getheader("Retry-After", "")
            return Reply(response.status, _decoded(response.read()), wait)

    def stream(self, path: str, body: Json) -> Iterator[Json]:
        """The reply's chunks, with usage. Closing the iterator ends the request."""
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        ended = False
        with self._open(path, body | streamed) as response:
            self._check(response)
            for line in response:
                if not line.startswith(b"data:"):
                    continue
                if line[5:].strip() == b"[DONE]":
                    return
                chunk = _decoded(line[5:])
                if not isinstance(chunk, dict) or chunk.get("error"):
                    raise ServerError(error_message(chunk))
                ended |= any(each.get("finish_reason") for each in chunk.get("choices") or ())
                yield chunk
        if not ended:
            raise ServerError(f"the stream from {self.url} ended before the reply did")

    def _check(self, response: http.client.HTTPResponse) -> None:
        if response.status == 401:
            raise ServerError(f"{self.url} wants an API key that it knows; give one with --api-key")
        if response.status != 200:
            cause = error_message(_decoded(response.read()))
            raise ServerError(f"{self.url} answered {response.status}: {cause}")

    @contextlib.contextmanager
    def _open(self, path: str, body: Json | None) -> Iterator[http.client.HTTPResponse]:
        try:
            with contextlib.closing(
                http.client.HTTPSConnection(
                    *self._address, timeout=CONNECT_SECONDS, context=self._tls
                )
                if self._tls
                else http.client.HTTPConnection(*self._address, timeout=CONNECT_SECONDS)
            ) as connection:
                connection.connect()
                method, data = "GET", None
                if body is not None:
                    method, data = "POST", json.dumps(body).encode()
                    connection.sock.settimeout(None)  # a queue and a long reply take their time
                with contextlib.suppress(BrokenPipeError):  # a refusal may come before the end
                    connection.request(method, self._prefix + path, data, self._headers)
                with connection.getresponse() as response:
                    yield response
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or short_repr(str(error), 100)
            raise UnreachableError(f"no answer from {self.url}: {cause}") from None


def address(host: str, port: int) -> str:
    """The URL at which a server with this `--host` and `--port` is found."""
    host = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def error_message(body: Any) -> str:
    match body:
        case {"error": {"message": text}} | {"error": text} | {"message": text} | {"detail": text}:
            body = text
    return harmless(" ".join(str(body).split()))[:400]


def _decoded(data: bytes) -> Any:
    """JSON, or else the text."""
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return data.decode(errors="replace")
