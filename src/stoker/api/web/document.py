"""HTML pages that are sent as one document, and may run nothing but their own scripts."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from starlette.responses import HTMLResponse, Response


class Document(NamedTuple):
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
    """Returns the joined text of these files, whose names are relative to this package."""
    return "\n".join(
        (Path(__file__).parents[1] / name).read_text(encoding="utf-8") for name in names
    )


def assemble(html: str, style: str, scripts: Sequence[str]) -> Document:
    """Puts the style in place of `<!-- style -->`, and the scripts at the end, each as a module."""
    html = html.replace("<!-- style -->", f"<style>{style}</style>", 1)
    html += "".join(f'<script type="module">{script}</script>' for script in scripts)
    allowed_scripts = " ".join(map(_hash, scripts)) or "'none'"
    policy = (
        f"default-src 'none'; script-src {allowed_scripts}; style-src {_hash(style)}; "
        "img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'self'"
    )
    return Document(html, policy)


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
