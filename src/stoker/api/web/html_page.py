"""Builds HTML pages that are sent as one file, and may run nothing but their own scripts."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from starlette.responses import HTMLResponse, Response


class HtmlPage(NamedTuple):
    html: str
    policy: str  # its Content-Security-Policy

    def response(self) -> Response:
        headers = {
            "content-security-policy": self.policy,
            "cache-control": "no-cache",
            # A browser would otherwise look up the host of every link in a reply.
            "x-dns-prefetch-control": "off",
        }
        return HTMLResponse(self.html, headers=headers)


def read_files(*names: str) -> str:
    """Returns the joined text of these files, whose names are relative to `stoker/api`."""
    package = Path(__file__).parents[1]
    return "\n".join((package / name).read_text(encoding="utf-8") for name in names)


def build_page(html: str, style: str, scripts: Sequence[str]) -> HtmlPage:
    """Puts the style in place of `<!-- style -->`, and the scripts at the end, each as a module."""
    html = html.replace("<!-- style -->", f"<style>{style}</style>", 1)
    html += "".join(f'<script type="module">{script}</script>' for script in scripts)
    allowed_scripts = " ".join(map(_csp_hash, scripts)) or "'none'"
    policy = (
        f"default-src 'none'; script-src {allowed_scripts}; style-src {_csp_hash(style)}; "
        "img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'self'"
    )
    return HtmlPage(html, policy)


def _csp_hash(text: str) -> str:
    """Returns the source expression by which a Content-Security-Policy allows this inline text."""
    digest = hashlib.sha256(text.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"
