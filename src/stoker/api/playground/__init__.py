"""The page at `/`: a chat playground and live charts, sent as one document."""

import logging
from functools import cache

from starlette.requests import Request
from starlette.responses import Response

from stoker.api.web.document import Document, assemble, read_files
from stoker.api.web.service import Service

# These are joined into one module, so each may use the names of those before it.
_SCRIPTS = ("common", "storage", "server", "markdown", "settings", "turns", "chat", "charts")


async def page(service: Service, http: Request) -> Response:
    return _document().response()


def is_not_a_poll(record: logging.LogRecord) -> bool:
    """A filter for the access log, which an open page would fill with a line each second."""
    return not (isinstance(record.args, tuple) and str(record.args[2]).endswith("/metrics?page"))


@cache
def _document() -> Document:
    library = read_files("playground/vendor/markdown-it.umd.min.js")
    own = read_files(*(f"playground/{name}.js" for name in _SCRIPTS))
    style = read_files("playground/theme.css", "playground/page.css")
    return assemble(read_files("playground/page.html"), style, [library, own])
