"""Fetches the bytes behind an image's URL, without becoming a way into the server's network.

Connections are made by hand, and not by an HTTP library, because each must go to the very address
that was checked, also after a redirect.
"""

import base64
import contextlib
import ipaddress
import socket
from pathlib import Path
from urllib.parse import SplitResult, quote, unquote, unquote_to_bytes, urljoin, urlsplit

from stoker.contract.budget import keep, stop_if_client_left
from stoker.contract.errors import RequestError, StartupError, short_repr
from stoker.contract.files import user_path
from stoker.contract.settings import Settings
from stoker.media.deadline import Deadline

# These two limits are for all the images of one prompt together.
MAX_FETCHED_BYTES = 64 << 20
FETCH_SECONDS = 20
MAX_REDIRECTS = 5

_DEFAULT_PORTS = {"http": 80, "https": 443}
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_BASE64_CHUNK = 1 << 18  # digits that are decoded in one call, which holds the GIL
# In these IPv6 ranges the last 32 bits are an IPv4 address that a gateway would go on to.
_NETWORKS_EMBEDDING_IPV4 = [
    ipaddress.ip_network(network) for network in ("::ffff:0:0/96", "64:ff9b::/96", "::/96")
]


def is_public(address: str) -> bool:
    """Returns whether an IP address is on the public internet, and not inside some network."""
    parsed = ipaddress.ip_address(address)
    if isinstance(parsed, ipaddress.IPv6Address):
        if any(parsed in network for network in _NETWORKS_EMBEDDING_IPV4):
            parsed = ipaddress.IPv4Address(parsed.packed[-4:])
        elif parsed.sixtofour or parsed.teredo or parsed.is_site_local:
            return False
    return parsed.is_global and not parsed.is_multicast


def data_url_bytes(url: str) -> bytes:
    """Returns the data of a data: URL. Its media type is ignored, as clients often get it wrong."""
    header, comma, payload = url.partition(",")
    if not comma:
        raise RequestError("An image's data: URL has no comma before its data.", "messages")
    data = unquote_to_bytes(payload)
    if not header.lower().rstrip().endswith(";base64"):
        return data
    # Line breaks, missing padding and the URL-safe alphabet all occur.
    digits = b"".join(data.split()).rstrip(b"=")
    digits += b"=" * (-len(digits) % 4)
    chunks = (digits[at : at + _BASE64_CHUNK] for at in range(0, len(digits), _BASE64_CHUNK))
    try:
        return b"".join(base64.b64decode(chunk, altchars=b"-_", validate=True) for chunk in chunks)
    except ValueError:
        raise RequestError("An image's data: URL is not valid base64.", "messages") from None


class Fetcher:
    """Reads data:, file:, http: and https: URLs, as far as the server's flags allow."""

    def __init__(self, settings: Settings) -> None:
        self._allowed_hosts = {host.lower() for host in settings.allowed_media_domains}
        self._allowed_folder = None
        if folder := settings.allowed_local_media_path:
            self._allowed_folder = user_path(folder).resolve()
            if not self._allowed_folder.is_dir():
                raise StartupError(f"--allowed-local-media-path: {folder} is not a folder")

    def read_all(self, urls: list[str]) -> dict[str, bytes]:
        """Returns the bytes behind each URL of one prompt, or raises `RequestError`."""
        contents = {}
        bytes_left = MAX_FETCHED_BYTES
        deadline = Deadline(FETCH_SECONDS)
        for url in dict.fromkeys(urls):
            stop_if_client_left()
            scheme = url.lstrip()[:5].lower()
            if scheme == "data:":
                contents[url] = data_url_bytes(url)
                keep(len(contents[url]), "images", "messages")
                continue
            read = self._read_file if scheme == "file:" else self._download
            try:
                # One byte more than is allowed shows that the image is too large.
                contents[url] = read(url.strip(), bytes_left + 1, deadline)
                bytes_left -= len(contents[url])
                if bytes_left < 0:
                    raise ValueError(f"a prompt's images may take {MAX_FETCHED_BYTES} bytes")
            except RequestError:
                raise
            except (OSError, ValueError) as error:
                reason = getattr(error, "strerror", None) or str(error)
                if deadline.passed:
                    reason = f"a prompt's images may take {FETCH_SECONDS} seconds"
                raise RequestError(
                    f"The image at {short_repr(url, 100)} cannot be read: {reason[:160]}.",
                    "messages",
                ) from None
        return contents

    def _read_file(self, url: str, max_bytes: int, deadline: Deadline) -> bytes:
        parts = urlsplit(url)
        if self._allowed_folder is None:
            raise ValueError("local files need --allowed-local-media-path")
        with contextlib.suppress(RuntimeError):  # `resolve` raises this for a loop of links
            path = Path(unquote(parts.path)).resolve()
            is_local = parts.netloc in ("", "localhost")
            if is_local and self._allowed_folder in path.parents and path.is_file():
                with path.open("rb") as file:
                    return deadline.read(file, max_bytes)
        raise ValueError("it is not a file inside --allowed-local-media-path")

    def _download(self, url: str, max_bytes: int, deadline: Deadline) -> bytes:
        for _ in range(1 + MAX_REDIRECTS):
            data, location = self._get(urlsplit(url), max_bytes, deadline)
            if location is None:
                return data
            url = urljoin(url, location)
        raise ValueError("it redirects too often")

    def _get(
        self, url: SplitResult, max_bytes: int, deadline: Deadline
    ) -> tuple[bytes, str | None]:
        """Makes one request, and returns the body and the location of a redirect, if it is one."""
        import http.client
        import ssl

        if url.scheme not in _DEFAULT_PORTS or not url.hostname:
            raise ValueError("it is not a data:, http:, https: or file: URL")
        port = url.port or _DEFAULT_PORTS[url.scheme]
        tcp_socket = self._connect(url.hostname, port, deadline)
        connection = http.client.HTTPConnection(url.hostname, port)
        connection.default_port = _DEFAULT_PORTS[url.scheme]
        connection.sock = tcp_socket
        try:
            with deadline.watching(tcp_socket):
                if url.scheme == "https":
                    context = ssl.create_default_context()
                    connection.sock = context.wrap_socket(tcp_socket, server_hostname=url.hostname)
                target = (url.path or "/") + ("?" + url.query if url.query else "")
                headers = {"User-Agent": "stoker", "Accept": "image/*"}
                target = quote(target, safe="%/?&=:+,;@!$'()*[]")
                connection.request("GET", target, headers=headers)
                with connection.getresponse() as response:
                    if response.status in _REDIRECT_STATUSES:
                        return b"", response.getheader("Location", "")
                    if response.status != 200:
                        raise ValueError(f"its server answered {response.status}")
                    data = deadline.read(response, max_bytes)
            deadline.check()
            return data, None
        except http.client.HTTPException:
            raise ValueError("its server's answer is not valid HTTP") from None
        finally:
            connection.close()

    def _connect(self, host: str, port: int, deadline: Deadline) -> socket.socket:
        """Connects to the very address that was checked, so that a second lookup cannot differ."""
        url_host = f"[{host}]" if ":" in host else host
        is_allowed = bool({host, url_host, f"{url_host}:{port}"} & self._allowed_hosts)
        if self._allowed_hosts and not is_allowed:
            raise ValueError(f"{short_repr(host)} is not among --allowed-media-domains")
        addresses = deadline.resolve(host, port)
        if not is_allowed and not all(map(is_public, addresses)):
            raise ValueError("its address is private, and is not among --allowed-media-domains")
        for address in addresses[:-1]:  # each leaves half of the time for the rest
            with contextlib.suppress(OSError):
                return socket.create_connection((address, port), deadline.seconds_left / 2)
        return socket.create_connection((addresses[-1], port), deadline.seconds_left)
