"""Keeps keys and control characters out of the lines that uvicorn logs about requests."""

import logging
from typing import Any
from urllib.parse import quote

MAX_LOGGED_CHARACTERS = 300  # of a client's address, and of a path
_URL_PUNCTUATION = "%/:@!$&'()*+,;=[]"


def redact_request_logs() -> None:
    """Installs the filters. Call it after adding any filter that needs the query string."""
    logging.getLogger("uvicorn.access").addFilter(_redact_access_line)
    logging.getLogger("uvicorn.asgi").addFilter(_redact_trace_line)


def _redact_access_line(record: logging.LogRecord) -> bool:
    """Drops the query string, where some clients put their key, and escapes the rest.

    The client's address needs escaping too, since it may come from `X-Forwarded-For`.
    """
    if isinstance(record.args, tuple):
        client, method, target, *rest = record.args
        path = str(target).partition("?")[0]
        record.args = (_escape(str(client)), method, _escape(path), *rest)
    return True


def _redact_trace_line(record: logging.LogRecord) -> bool:
    """Redacts a line of the `trace` level, which has the client's address and an ASGI scope."""
    if isinstance(record.args, tuple):
        prefix, *rest = record.args
        record.args = (_escape(str(prefix), " "), *map(_without_query, rest))
    return True


def _without_query(value: Any) -> Any:
    if isinstance(value, dict) and value.get("query_string"):
        return value | {"query_string": "<...>"}
    return value


def _escape(text: str, also_safe: str = "") -> str:
    """Percent-encodes all that a URL could not hold. uvicorn decodes a request as Latin-1."""
    safe = _URL_PUNCTUATION + also_safe
    shown = quote(text[:MAX_LOGGED_CHARACTERS], safe, "latin-1", "replace")
    return shown + "..." if len(text) > MAX_LOGGED_CHARACTERS else shown
