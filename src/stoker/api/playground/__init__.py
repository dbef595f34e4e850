"""The page at `/`: a chat playground and live charts, sent as one document."""

import logging
from functools import cache

from starlette.requests import Request
from starlette.responses import Response

from stoker.api.web.html_page import HtmlPage, build_page, read_files
from stoker.api.web.service import Service

# These are joined into one module, so each may use the names of those before it.
_SCRIPTS = ("common", "storage", "server", "markdown", "settings", "turns", "chat", "charts")


async def page(service: Service, request: Request) -> Response:
    return _build_playground().response()


def is_not_a_poll(record: logging.LogRecord) -> bool:
    """Filters the page's requests for metrics, one each second, out of the access log."""
    return not (isinstance(record.args, tuple) and str(record.args[2]).endswith("/metrics?page"))


@cache
def _build_playground() -> HtmlPage:
    library = read_files("playground/vendor/markdown-it.umd.min.js")
    scripts = read_files(*(f"playground/{name}.js" for name in _SCRIPTS))
    style = read_files("playground/theme.css", "playground/page.css")
    return build_page(read_files("playground/page.html"), style, [library, scripts])
