"""The page at `/`: a chat playground and live charts, sent as one document."""

import base64
import hashlib
import logging
from functools import cache
from pathlib import Path

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from stoker.api.service import Service


async def page(service: Service, http: Request) -> Response:
    html, policy = _document()
    headers = {"content-security-policy": policy, "cache-control": "no-cache"}
    return HTMLResponse(html, headers=headers)


def is_not_a_poll(record: logging.LogRecord) -> bool:
    """A filter for the access log, which an open page would fill with a line each second."""
    return not (isinstance(record.args, tuple) and str(record.args[2]).endswith("/metrics?page"))


@cache
def _document() -> tuple[str, str]:
    """The HTML, and a policy under which a browser runs no other script and loads nothing."""
    html, style, *scripts = (
        (Path(__file__).parent / name).read_text(encoding="utf-8")
        for name in ("page.html", "page.css", "chat.js", "charts.js")
    )
    html = html.replace("<!-- style -->", f"<style>{style}</style>")
    html += "".join(f'<script type="module">{script}</script>' for script in scripts)
    return html, (
        f"default-src 'none'; script-src {' '.join(map(_hash, scripts))}; "
        f"style-src {_hash(style)}; img-src data:; connect-src 'self'; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'self'"
    )


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
