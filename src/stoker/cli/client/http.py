"""An asynchronous client for an OpenAI-compatible server, built on httpx2."""

import contextlib
import json
import os
import re
import socket
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import httpx2

from stoker.cli.terminal import strip_control_characters
from stoker.contract.errors import EngineError, StartupError, short_repr

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MAX_ERROR_CHARACTERS = 400

_GET_TIMEOUT = httpx2.Timeout(10)
# A request may wait long in the server's queue, so only its connection has a time limit.
_POST_TIMEOUT = httpx2.Timeout(None, connect=10)

Json = dict[str, Any]


class ServerError(EngineError):
    """The server refused a request, or sent a reply that cannot be used."""


class UnreachableError(ServerError):
    """The connection could not be made, or it broke."""


class Reply(NamedTuple):
    status: int
    body: Any  # the parsed JSON, or the text of a body that is not JSON
    retry_after: str  # the Retry-After header, or "" if there is none


class Client:
    """Holds a server's address and credentials. It keeps no connection, and needs no closing."""

    def __init__(
        self, url: str, api_key: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        """`url` may end in /v1 or in a route. The default `api_key` comes from the environment."""
        self.url = _root_url(url)
        self._headers = _request_headers(api_key, headers or {})
        self._ssl_context = ssl.create_default_context()  # too slow to make for each request

    async def list_models(self) -> list[str]:
        """Returns the model names that the server accepts. There is at least one."""
        async with self._request("GET", "/v1/models") as response:
            await self._raise_for_status(response)
            match _json_or_text(await response.aread()):
                case {"data": [{"id": str()}, *_] as models}:
                    return [str(model.get("id")) for model in models if isinstance(model, dict)]
        raise ServerError(f"{self.url}/v1/models lists no model")

    async def post(self, path: str, body: Json) -> Reply:
        """Returns the whole reply, even if its status is an error."""
        async with self._request("POST", path, body) as response:
            return Reply(
                status=response.status_code,
                body=_json_or_text(await response.aread()),
                retry_after=response.headers.get("Retry-After", ""),
            )

    async def post_or_raise(self, path: str, body: Json, *, on_send: Callable[[], None]) -> Any:
        """Returns the body of a successful reply. `on_send` is called as in `stream`."""
        async with self._request("POST", path, body, on_send) as response:
            await self._raise_for_status(response)
            return _json_or_text(await response.aread())

    async def stream(
        self, path: str, body: Json, *, on_send: Callable[[], None] | None = None
    ) -> AsyncGenerator[Json]:
        """Yields the chunks of a streamed completion. Closing the generator aborts the request.

        `on_send` is called once the connection is open, just before the request is written.
        """
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        has_finish_reason = False
        async with self._request("POST", path, body, on_send) as response:
            await self._raise_for_status(response)
            # `EventSource` insists on this type, which not every server or gateway states.
            response.headers["Content-Type"] = "text/event-stream"
            async for event in httpx2.EventSource(response, max_event_size=None):
                data = event.data.strip()
                if data == "[DONE]":
                    return
                if not data:
                    continue
                chunk = _json_or_text(data)
                if not isinstance(chunk, dict) or chunk.get("error"):
                    raise ServerError(error_message(chunk))
                if any(choice.get("finish_reason") for choice in chunk.get("choices") or ()):
                    has_finish_reason = True
                yield chunk
        if not has_finish_reason:
            raise ServerError(f"the stream from {self.url} ended before the reply did")

    async def _raise_for_status(self, response: httpx2.Response) -> None:
        if response.status_code == 401:
            raise ServerError(f"{self.url} wants an API key that it knows; give one with --api-key")
        if response.status_code != 200:
            cause = error_message(_json_or_text(await response.aread()))
            raise ServerError(f"{self.url} answered {response.status_code}: {cause}")

    @contextlib.asynccontextmanager
    async def _request(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        on_send: Callable[[], None] | None = None,
    ) -> AsyncIterator[httpx2.Response]:
        """Sends a request, and yields the response before its body has been read."""

        async def trace(event: str, details: Json) -> None:
            if on_send and event == "http11.send_request_headers.started":
                on_send()

        # Each request has its own connection pool. A shared pool visits all of its connections
        # whenever a request starts or ends, which would show in the latencies of `bench`.
        # `trust_env=False` ignores HTTP_PROXY, so that no proxy sees a local server's traffic.
        http = httpx2.AsyncClient(headers=self._headers, verify=self._ssl_context, trust_env=False)
        request = http.stream(
            method,
            self.url + path,
            # `json=` would refuse NaN and lone surrogates, which are for the server to judge.
            content=None if body is None else json.dumps(body),
            timeout=_GET_TIMEOUT if method == "GET" else _POST_TIMEOUT,
            extensions={"trace": trace},
        )
        try:
            async with http, request as response:
                yield response
        except (httpx2.RequestError, httpx2.InvalidURL, UnicodeError) as error:
            raise UnreachableError(f"no answer from {self.url}: {_cause(error)}") from None


def server_url(host: str, port: int) -> str:
    """Returns the URL at which a server that was given this `--host` and `--port` is reached."""
    loopback_of_wildcard = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}
    host = loopback_of_wildcard.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def error_message(body: Any) -> str:
    """Returns the message of an error reply, in any usual format, as one line for a terminal."""
    match body:
        case {"error": {"message": text}} | {"error": text} | {"message": text} | {"detail": text}:
            message = str(text)
        case _:
            message = str(body)
    one_line = " ".join(message.split())
    return strip_control_characters(one_line)[:MAX_ERROR_CHARACTERS]


def _root_url(url: str) -> str:
    """Returns the scheme, host, port and path prefix, to which a route such as /v1/models joins."""
    with_scheme = url.strip() if "://" in url else f"http://{url.strip()}"
    routes = "chat/completions|completions|embeddings|rerank|models"
    without_route = re.sub(f"(/v1(/({routes}))?)?/*$", "", with_scheme)
    with contextlib.suppress(ValueError):  # `parts.port` raises this if the port is out of range
        parts = urlsplit(without_route)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            # A user name in the URL would make httpx2 replace the API key by basic authentication.
            host_and_port = parts.netloc.rpartition("@")[2]
            return f"{parts.scheme}://{host_and_port}{parts.path}"
    raise StartupError(f"{short_repr(url)} is not a URL like http://127.0.0.1:8000")


def _request_headers(api_key: str | None, extra: Mapping[str, str]) -> httpx2.Headers:
    # A compressed stream could be buffered on its way, which would distort the tokens' timing.
    defaults = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    api_key = api_key or os.environ.get("VLLM_API_KEY") or os.environ.get("OPENAI_API_KEY")
    if api_key:
        defaults["Authorization"] = f"Bearer {api_key.strip()}"
    headers = httpx2.Headers(encoding="utf-8")
    for name, value in (defaults | dict(extra)).items():
        if not (name + value).isprintable():
            raise StartupError("an API key or a header holds a line break or a control character")
        headers[name] = value.strip()
    return headers


def _json_or_text(body: bytes | str) -> Any:
    """Parses JSON, but keeps any other body as text, since a gateway's error page names a cause."""
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return body if isinstance(body, str) else body.decode(errors="replace")


def _cause(error: Exception) -> str:
    """Returns the system's reason for a failed request, such as "Connection refused".

    The error of httpx2 only says that all attempts failed. The reason is further down its chain.
    """
    if isinstance(error, httpx2.TimeoutException):
        return "timed out"
    link: BaseException | None = error
    while link is not None:
        match link:
            case ssl.SSLError(strerror=str(reason)) | socket.gaierror(strerror=str(reason)):
                return reason
            case OSError(errno=int(number)):
                return os.strerror(number)
            case BaseExceptionGroup():  # one error for each of the host's addresses
                link = link.exceptions[0]
            case _:
                link = link.__cause__ or link.__context__
    return short_repr(str(error), 100)
