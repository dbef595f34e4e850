"""Getting the bytes behind an image's URL, without becoming a way into the server's network."""

import contextlib
import contextvars
import io
import ipaddress
import math
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from stoker.contract.budget import ClientLeftError, keep, stop_if_client_left
from stoker.contract.errors import RequestError, StartupError, short_repr
from stoker.contract.files import user_path
from stoker.contract.settings import Settings
from stoker.media.images import data_url_bytes

MAX_FETCHED_BYTES = 64 << 20  # for all the images of one prompt, as is the next
FETCH_SECONDS = 20
MAX_REDIRECTS = 5

_PART_BYTES = 1 << 18  # of an image, read between looks at the budget
_LOOK_SECONDS = 0.05  # between looks at a deadline, and at whether the client is still there
_PORTS = {"http": 80, "https": 443}
# IPv6 ranges whose last 32 bits are an IPv4 address that a gateway would go on to.
_EMBEDDING = [ipaddress.ip_network(each) for each in ("::ffff:0:0/96", "64:ff9b::/96", "::/96")]


def is_public(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    if isinstance(parsed, ipaddress.IPv6Address):
        if any(parsed in network for network in _EMBEDDING):
            parsed = ipaddress.IPv4Address(parsed.packed[-4:])
        elif parsed.sixtofour or parsed.teredo or parsed.is_site_local:
            return False
    return parsed.is_global and not parsed.is_multicast


class _Deadline:
    """The time that a prompt's images have left. A wait for memory does not count."""

    def __init__(self) -> None:
        self._end = time.monotonic() + FETCH_SECONDS

    @property
    def passed(self) -> bool:
        return time.monotonic() >= self._end

    @property
    def seconds_left(self) -> float:
        return max(0.001, self._end - time.monotonic())

    def check(self) -> None:
        stop_if_client_left()
        if self.passed:
            raise TimeoutError

    def read(self, source: io.BufferedIOBase, most: int) -> bytes:
        """Reads up to `most` bytes, each of which the request may keep."""
        parts = []
        while most and (part := source.read(min(most, _PART_BYTES))):
            left, self._end = self._end - time.monotonic(), math.inf
            try:
                keep(len(part), "images", "messages")
            finally:
                self._end = time.monotonic() + left
            parts.append(part)
            most -= len(part)
        return b"".join(parts)

    def look_up(self, host: str, port: int) -> list[str]:
        """The resolver has no timeout and cannot be interrupted, so it gets a thread to leave."""
        found = Future[list[str]]()

        def resolve() -> None:
            try:
                entries = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
                found.set_result([str(entry[4][0]) for entry in entries])
            except Exception as error:
                found.set_exception(error)

        threading.Thread(target=resolve, name="stoker-resolver", daemon=True).start()
        while not wait([found], _LOOK_SECONDS).done:
            self.check()
        return found.result()

    @contextlib.contextmanager
    def watching(self, connection: socket.socket) -> Iterator[None]:
        """Hangs up when the time is over or the client leaves.

        A timeout covers one read, so a server could drip bytes for ever. This covers them all.
        """
        finished = threading.Event()

        def watch() -> None:
            with handle:
                try:
                    while not finished.wait(_LOOK_SECONDS):
                        self.check()
                except (TimeoutError, ClientLeftError):
                    with contextlib.suppress(OSError):
                        handle.shutdown(socket.SHUT_RDWR)

        handle, context = connection.dup(), contextvars.copy_context()
        watcher = threading.Thread(target=context.run, args=[watch], daemon=True)
        watcher.start()
        try:
            yield
        finally:
            finished.set()
            watcher.join()


class Fetcher:
    def __init__(self, settings: Settings) -> None:
        self._hosts = {host.lower() for host in settings.allowed_media_domains}
        self._folder = None
        if stated := settings.allowed_local_media_path:
            self._folder = user_path(stated).resolve()
            if not self._folder.is_dir():
                raise StartupError(f"--allowed-local-media-path: {stated} is not a folder")

    def read_all(self, urls: list[str]) -> dict[str, bytes]:
        """The bytes behind each URL of one prompt."""
        found, room, deadline = {}, MAX_FETCHED_BYTES, _Deadline()
        for url in dict.fromkeys(urls):
            stop_if_client_left()
            scheme = url.lstrip()[:5].lower()
            if scheme == "data:":
                found[url] = data_url_bytes(url)
                keep(len(found[url]), "images", "messages")
                continue
            try:
                found[url] = (
                    self._read_file(urlsplit(url.strip()), room, deadline)
                    if scheme == "file:"
                    else self._download(url.strip(), room, deadline)
                )
                if (room := room - len(found[url])) < 0:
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
        return found

    def _read_file(self, url: SplitResult, room: int, deadline: _Deadline) -> bytes:
        if self._folder is None:
            raise ValueError("local files need --allowed-local-media-path")
        with contextlib.suppress(RuntimeError):  # a loop of links
            path = Path(unquote(url.path)).resolve()
            if url.netloc in ("", "localhost") and self._folder in path.parents and path.is_file():
                with path.open("rb") as file:
                    return deadline.read(file, room + 1)
        raise ValueError("it is not a file inside --allowed-local-media-path")

    def _download(self, url: str, room: int, deadline: _Deadline) -> bytes:
        for _ in range(1 + MAX_REDIRECTS):
            data, location = self._get(urlsplit(url), room, deadline)
            if location is None:
                return data
            url = urljoin(url, location)
        raise ValueError("it redirects too often")

    def _get(self, url: SplitResult, room: int, deadline: _Deadline) -> tuple[bytes, str | None]:
        """The body, or else where the reply redirects to."""
        import http.client
        import ssl

        if url.scheme not in _PORTS or not url.hostname:
            raise ValueError("it is not a data:, http:, https: or file: URL")
        port = url.port or _PORTS[url.scheme]
        plain = self._connect(url.hostname, port, deadline)
        connection = http.client.HTTPConnection(url.hostname, port)
        connection.default_port = _PORTS[url.scheme]
        connection.sock = plain
        try:
            with deadline.watching(plain):
                if url.scheme == "https":
                    context = ssl.create_default_context()
                    connection.sock = context.wrap_socket(plain, server_hostname=url.hostname)
                target = (url.path or "/") + ("?" + url.query if url.query else "")
                headers = {"User-Agent": "stoker", "Accept": "image/*"}
                connection.request("GET", quote(target, "%/?&=:+,;@!$'()*[]"), headers=headers)
                with connection.getresponse() as reply:
                    if reply.status in (301, 302, 303, 307, 308):
                        return b"", reply.getheader("Location", "")
                    if reply.status != 200:
                        raise ValueError(f"its server answered {reply.status}")
                    data = deadline.read(reply, room + 1)
            deadline.check()
            return data, None
        except http.client.HTTPException:
            raise ValueError("its server's answer is not valid HTTP") from None
        finally:
            connection.close()

    def _connect(self, host: str, port: int, deadline: _Deadline) -> socket.socket:
        """Dials the very address that was checked, so that a second lookup cannot differ."""
        spelt = f"[{host}]" if ":" in host else host
        listed = bool({host, spelt, f"{spelt}:{port}"} & self._hosts)
        if self._hosts and not listed:
            raise ValueError(f"{short_repr(host)} is not among --allowed-media-domains")
        addresses = deadline.look_up(host, port)
        if not listed and not all(map(is_public, addresses)):
            raise ValueError("its address is private, and is not among --allowed-media-domains")
        for address in addresses[:-1]:
            with contextlib.suppress(OSError):
                return socket.create_connection((address, port), deadline.seconds_left / 2)
        return socket.create_connection((addresses[-1], port), deadline.seconds_left)
