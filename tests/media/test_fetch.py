"""Image URLs. Every address here is that of a mock that the test itself has started."""

import base64
import contextlib
import contextvars
import http.server
import socket
import ssl
import threading

import pytest

from stoker.contract.budget import Account, Budget, ClientLeftError, current_account
from stoker.contract.errors import RequestError
from stoker.contract.settings import Settings
from stoker.media import fetch
from support.checkpoints.tiny import write_hybrid
from support.files import ROOT
from support.http.server import certify, serve

CAT = (ROOT / "tests/vectors/cat.jpg").read_bytes()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.headers["Host"], self.path))
        action, _, target = self.path.partition("?")
        self.send_response({"/to": 302, "/loop": 302, "/gone": 404}.get(action, 200))
        self.send_header("Location", target or "/loop")
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(CAT if action == "/cat" else b"pixels")
            while action == "/endless" or (action == "/drip" and not self.server.done.wait(0.02)):
                self.wfile.write(b"x" * (1 if action == "/drip" else 4096))

    def log_message(self, *_):
        pass


@pytest.fixture
def mocks():
    servers = [http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
    for server in servers:
        server.seen, server.done = [], threading.Event()
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield servers
    for server in servers:
        server.done.set()
        server.shutdown()
        server.server_close()


def read(url, **settings):
    return fetch.Fetcher(Settings(model="", **settings)).read_all([url])[url]


def test_a_private_address_is_refused_unless_it_is_listed(mocks):
    mock, _ = mocks
    for host in (mock.host, f"localhost:{mock.server_port}"):
        with pytest.raises(RequestError, match="private"):
            read(f"http://{host}/a")
    assert not mock.seen
    assert read(f"HTTP://{mock.host}/a é", allowed_media_domains=["127.0.0.1"]) == b"pixels"
    assert mock.seen == [(mock.host, "/a%20%C3%A9")]


def test_each_hop_is_checked(mocks, tmp_path):
    allowed, inner = mocks
    settings = {"allowed_media_domains": [allowed.host], "allowed_local_media_path": tmp_path}
    (tmp_path / "a").write_text("local")
    assert read(f"http://{allowed.host}/to?/a", **settings) == b"pixels"
    for path, cause in (
        (f"to?http://{inner.host}/a", "not among --allowed-media-domains"),
        (f"to?file://{tmp_path}/a", "not a data:"),
        ("loop", "too often"),
        ("gone", "answered 404"),
    ):
        with pytest.raises(RequestError, match=cause):
            read(f"http://{allowed.host}/{path}", **settings)
    assert not inner.seen


def test_the_checked_address_is_the_one_dialled(mocks, monkeypatch):
    mock, asked, lookup = mocks[0], [], socket.getaddrinfo

    def resolve(host, port, *rest, **options):
        asked.append(host)
        return lookup("127.0.0.1", mock.server_port, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(fetch, "is_public", lambda address: True)
    assert read("http://pictures.test/a") == b"pixels"
    assert asked.count("pictures.test") == 1 and mock.seen == [("pictures.test", "/a")]


@pytest.mark.parametrize("path, cause", [("endless", "100000 bytes"), ("drip", "0.3 seconds")])
def test_bytes_and_time_are_capped(mocks, monkeypatch, path, cause):
    monkeypatch.setattr(fetch, "MAX_FETCHED_BYTES", 100_000)
    monkeypatch.setattr(fetch, "FETCH_SECONDS", 0.3 if path == "drip" else 60)
    with pytest.raises(RequestError, match=cause):
        read(f"http://{mocks[0].host}/{path}", allowed_media_domains=[mocks[0].host])


@pytest.mark.parametrize("client_leaves", [False, True])
def test_a_lookup_that_hangs_ends_with_the_deadline_or_the_client(monkeypatch, client_leaves):
    account, over, returned = Account(Budget(1)), threading.Event(), []

    def resolve(*_, **__):
        if client_leaves:
            account.leave()
        returned.append(over.wait(60))
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(fetch, "FETCH_SECONDS", 600 if client_leaves else 0.1)
    context = contextvars.copy_context()
    context.run(current_account.set, account)
    expected = (ClientLeftError, None) if client_leaves else (RequestError, "may take 0.1 seconds")
    with pytest.raises(expected[0], match=expected[1]):
        context.run(read, "http://pictures.test/a")
    assert not returned
    over.set()


def test_which_addresses_are_public():
    """This only sorts strings; nothing is dialled."""
    private = "127.0.0.1 0.0.0.0 10.0.0.1 100.64.0.1 224.0.0.1 ::1 :: fe80::1 fc00::1"
    wrapped = "::ffff:127.0.0.1 64:ff9b::a00:1 2002:7f00:1::"
    assert not any(map(fetch.is_public, f"{private} {wrapped}".split()))
    assert all(map(fetch.is_public, ["11.0.0.1", "2a00::1", "::ffff:11.0.0.1"]))


def test_files_only_inside_the_allowed_folder(tmp_path):
    folder = tmp_path / "media"
    folder.mkdir()
    (folder / "a b").write_text("inside")
    (tmp_path / "media2").write_text("outside")
    (folder / "link").symlink_to(tmp_path / "media2")
    assert read((folder / "a b").as_uri(), allowed_local_media_path=folder) == b"inside"
    with pytest.raises(RequestError, match="need --allowed-local-media-path"):
        read((folder / "a b").as_uri())
    for ending in ("/link", "/../media2", "/%2e%2e/media2", "2", "/absent", "/"):
        with pytest.raises(RequestError, match="not a file inside"):
            read(folder.as_uri() + ending, allowed_local_media_path=folder)


def test_https_checks_the_certificate(mocks, tmp_path, monkeypatch):
    (key, certificate), mock = certify(tmp_path), mocks[0]
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    accept = mock.get_request
    mock.get_request = lambda: (context.wrap_socket(accept()[0], server_side=True), ("", 0))
    with pytest.raises(RequestError, match="certificate verify failed"):
        read(f"https://{mock.host}/a", allowed_media_domains=[mock.host])
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert read(f"https://{mock.host}/a", allowed_media_domains=[mock.host]) == b"pixels"


def test_an_image_gives_the_same_answer_by_every_route(mocks, tmp_path):
    write_hybrid(tmp_path, "tiny-glm5-next", max_position_embeddings=4096)
    url, data = f"http://{mocks[0].host}/cat", base64.b64encode(CAT).decode()
    fields = {"temperature": 0, "allowed_token_ids": list(range(97, 123))}

    def asking(part):
        return [{"role": "user", "content": [part]}]

    with serve(tmp_path, "--allowed-media-domains", mocks[0].host) as server:
        chat = {"messages": asking({"type": "image_url", "image_url": {"url": url}})}
        chat |= {"max_tokens": 12, "logprobs": True, **fields}
        reply = server.post("/v1/chat/completions", **chat)
        (choice,), length = reply["choices"], reply["usage"]["prompt_tokens"]
        job = server.post("/v1/chat/completions/render", **chat | {"cache_salt": "anew"})
        (made,) = server.post("/inference/v1/generate", **job)["choices"]
        scores = [[each["logprob"] for each in c["logprobs"]["content"]] for c in (choice, made)]
        assert scores[0] == scores[1]

        items = asking({"type": "input_image", "image_url": f"data:image/jpeg;base64,{data}"})
        response = server.post("/v1/responses", input=items, max_output_tokens=12, **fields)
        assert response["output"][0]["content"][0]["text"] == choice["message"]["content"]
        assert response["usage"]["input_tokens_details"]["cached_tokens"] > length - 64
        for source in ({"type": "base64", "data": data}, {"type": "url", "url": url}):
            turns = asking({"type": "image", "source": source})
            message = server.post("/v1/messages", messages=turns, max_tokens=12, **fields)
            assert message["content"][0]["text"] == choice["message"]["content"]
        assert server.post("/v1/messages/count_tokens", messages=turns) == {"input_tokens": length}
        assert server.post("/tokenize", **chat)["count"] == length > 100

        turns = asking(
            {"type": "image", "source": {"type": "url", "url": f"http://{mocks[1].host}"}}
        )
        assert server.http.post(
            "/v1/messages/count_tokens", json={"messages": turns}
        ).is_client_error
        assert not mocks[1].seen
