"""Decides which web pages may use the server.

CORS only keeps a page from reading a reply. A `text/plain` POST needs no preflight, so it would
run all the same if it were not refused here.
"""

import ipaddress
import logging
import socket

from starlette.datastructures import Headers

from stoker.api.web.options import ServerOptions
from stoker.contract.errors import RequestError, short_repr

log = logging.getLogger("stoker")


class OriginCheck:
    def __init__(self, options: ServerOptions) -> None:
        self._listed = frozenset(options.allowed_origins)
        self._allows_all = "*" in self._listed
        names = ("", "localhost", "127.0.0.1", options.host, socket.gethostname())
        self._own_names = {name.lower() for name in names}
        self._has_key = bool(options.api_key)
        self._should_warn = not self._has_key

    def check(self, headers: Headers) -> None:
        """Raises a 403 for an origin that is not allowed, and warns once of an open server."""
        origin = headers.get("origin")
        is_foreign = (
            origin is not None and origin not in self._listed and not _is_same_origin(headers)
        )
        if is_foreign and not self._allows_all:
            raise RequestError(
                f"The origin {short_repr(origin, 200)} is not in this server's --allowed-origins.",
                status=403,
            )
        if not self._should_warn:
            return
        if is_foreign:
            self._warn(f"from the origin {short_repr(origin, 200)}")
        elif not self._is_own_host(host := headers.get("host", "")):
            self._warn(f"for the Host {short_repr(host, 200)}")

    def check_control(self, headers: Headers) -> None:
        """Raises a 403 if a page other than the server's own sent this to a control route."""
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        if origin is None and site in (None, "none"):  # It is from a program, or the address bar.
            return
        if not (site == "same-origin" if origin is None else _is_same_origin(headers)):
            source = "another site" if origin is None else f"the origin {short_repr(origin, 200)}"
            raise RequestError(
                f"A control route refuses {source}, whatever --allowed-origins says.", status=403
            )
        # After DNS rebinding a foreign page has the server's origin, but it has no key.
        if not self._has_key and not self._is_own_host(host := headers.get("host", "")):
            raise RequestError(
                f"Without --api-key, a control route refuses a web page of the Host "
                f"{short_repr(host, 200)}.",
                status=403,
            )

    def _is_own_host(self, host: str) -> bool:
        """Returns whether the Host header rules out DNS rebinding.

        A foreign page can point a DNS name of its own at this server, but not an IP address.
        """
        is_ipv6 = host.startswith("[")
        name = host[1:].partition("]")[0] if is_ipv6 else host.partition(":")[0]
        name = name.lower().removesuffix(".")
        if name in self._own_names or name.endswith(".localhost"):
            return True
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return False
        return True

    def _warn(self, source: str) -> None:
        self._should_warn = False
        remedy = "--api-key closes that"
        if self._allows_all:
            remedy += ", and --allowed-origins refuses other origins"
        log.warning(
            "Served a request %s. This server has no key, so a web page can use it from the "
            "browser of anyone who can reach it. %s.",
            source,
            remedy,
        )


def _is_same_origin(headers: Headers) -> bool:
    """Returns whether a page of this server sent the request. No page can forge these headers."""
    if headers.get("sec-fetch-site") == "same-origin":  # This survives a proxy that changes Host.
        return True
    # A proxy may have ended TLS, so the page's scheme need not be the server's.
    scheme, _, authority = headers["origin"].lower().partition("://")
    default_port = ":443" if scheme == "https" else ":80"
    host = headers.get("host", "").lower().removesuffix(default_port)
    return bool(host) and authority.removesuffix(default_port) == host
