"""The limits on connections: the size of a head, deadlines, their number, and shutting down."""

import contextlib
import json
import os
import re
import signal
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from stoker.api.server import acceptor
from stoker.api.server import connection as connection_limits
from stoker.api.server.connection import MAX_HEAD_BYTES, MAX_HEADERS, MAX_PIPELINED
from support.commands import STOKER, after_shell, stoker_with
from support.faults.injection import serve_faulty
from support.http.server import certify, complete, in_flight, serve
from support.marks import full
from support.processes import wait_for, worker_pids

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"
UPLOAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
FEW_FILES = 96
LIMIT_FILES = f"ulimit -n {FEW_FILES}"


def connect(server, data=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    connection.sendall(data)
    return connection


def read_to_end(connection):
    received = b""
    with connection, contextlib.suppress(ConnectionError):
        while part := connection.recv(1 << 16):
            received += part
    return received


def statuses(received):
    return [int(status) for status in re.findall(rb"HTTP/1\.1 (\d+) ", received)]


def dribble(connection):
    """Sends a byte now and then, on a thread, until the connection ends."""

    def send():
        with contextlib.suppress(OSError):
            while connection.send(b"a"):
                time.sleep(0.05)

    threading.Thread(target=send, daemon=True).start()
    return connection


def head_of_size(size):
    start = HEALTH + b"Connection: close\r\nCookie: "
    return start + b"a" * (size - len(start) - 4) + b"\r\n\r\n"


@pytest.fixture(scope="module")
def hasty(tiny):
    command = stoker_with(
        {
            connection_limits: {"HEAD_SECONDS": 1, "DISCARD_SECONDS": 1},
            acceptor: {"SWEEP_SECONDS": 0.1},
        }
    )
    with serve(tiny, "--api-key", "key", command=command) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.mark.parametrize(
    "head, status",
    [
        pytest.param(head_of_size(MAX_HEAD_BYTES), 200, id="at the limit"),
        pytest.param(head_of_size(MAX_HEAD_BYTES + 1), 431, id="a byte more"),
        pytest.param(HEALTH + b"Cookie: " + b"a" * 2**23, 431, id="an endless header"),
        pytest.param(b"GET /" + b"a" * 2**23, 431, id="an endless path"),
        pytest.param(b"\r\n" * 2**20, 431, id="endless blank lines"),
        pytest.param(HEALTH + b"a: b\r\n" * MAX_HEADERS + b"\r\n", 431, id="many headers"),
    ],
)
def test_a_head_has_a_size_limit(server, head, status):
    received = read_to_end(connect(server, head))
    assert statuses(received) == [status]
    if status == 431:
        assert json.loads(received.partition(b"\r\n\r\n")[2])["error"]["code"] == 431


def test_the_limit_is_for_each_head_and_not_for_bodies(server):
    body = json.dumps({"prompt": "a", "max_tokens": 1}).encode().ljust(5 * MAX_HEAD_BYTES)
    large = HEALTH + b"Cookie: " + b"a" * (MAX_HEAD_BYTES - 100) + b"\r\n\r\n"
    sent = large + UPLOAD % len(body) + body + large + head_of_size(3 * MAX_HEAD_BYTES)
    assert statuses(read_to_end(connect(server, sent))) in ([200] * 3, [200] * 3 + [431])


@pytest.mark.parametrize("protocol", [b"h2c", b"websocket"])
@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("body_comes_later", [False, True])
def test_an_offer_to_upgrade_is_ignored(server, protocol, chunked, body_comes_later):
    """Java's HttpClient sends these headers by default."""
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: %s\r\nHTTP2-Settings: AAEA\r\n"
    body = b'{"prompt": "ab"}'
    head = b"POST /tokenize?a=b HTTP/1.1\r\nHost: localhost\r\n" + offer % protocol
    if chunked:
        head += b"Transfer-Encoding: chunked\r\n"
        body = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
    else:
        head += b"Content-Length: %d\r\n" % len(body)
    rest = body + HEALTH + offer % protocol + b"\r\n" + head + b"Connection: close\r\n\r\n" + body
    if body_comes_later:
        connection = connect(server, head + b"Expect: 100-continue\r\n\r\n")
        assert statuses(connection.recv(1 << 16)) == [100]
        connection.sendall(rest)
    else:
        connection = connect(server, head + b"\r\n" + rest)
    received = read_to_end(connection)
    assert statuses(received) == [200] * 3 and received.count(b'"tokens":[97,98]') == 2


@pytest.mark.parametrize(
    "sent, status",
    [(b"CONNECT /health HTTP/1.1\r\nConnection: close\r\n\r\n", 405), (b"\0\1\r\n\r\n", 400)],
)
def test_a_tunnel_and_what_is_not_http_are_refused(server, sent, status):
    assert statuses(read_to_end(connect(server, sent))) == [status]


def test_endless_trailers_end_the_connection(server):
    head = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
    with connect(server, head + b"2\r\n{}\r\n0\r\nTrailer: ") as connection:
        with pytest.raises(ConnectionError):
            for _ in range(1024):
                connection.sendall(b"a" * 2**16)
        assert server.http.get("/health").is_success


def test_pipelined_requests_do_not_queue_without_limit(server):
    answered = statuses(read_to_end(connect(server, (HEALTH + b"\r\n") * 500)))
    assert answered == [200] * (MAX_PIPELINED + 1)


def test_slow_heads_and_refused_bodies_have_deadlines_but_an_idle_connection_lives_on(hasty):
    idle = connect(hasty, HEALTH + b"\r\n")
    assert statuses(idle.recv(1 << 16)) == [200]
    silent = connect(hasty)
    stalled = connect(hasty, HEALTH)
    second_stalled = connect(hasty, HEALTH + b"\r\n" + HEALTH)
    slow = dribble(connect(hasty, HEALTH + b"Cookie: "))
    refused = dribble(connect(hasty, UPLOAD % 10**6))
    assert read_to_end(silent) == b""
    assert statuses(read_to_end(stalled)) == [408]
    assert statuses(read_to_end(second_stalled)) == [200, 408]
    assert statuses(read_to_end(slow)) == [408]
    assert statuses(read_to_end(refused)) == [401]
    idle.sendall(head_of_size(100))
    assert statuses(read_to_end(idle)) == [200]


@pytest.mark.full
def test_an_idle_connection_outlasts_a_go_proxys_and_is_then_closed(server):
    with connect(server, HEALTH + b"\r\n") as kept:
        left = connect(server, HEALTH + b"\r\n")
        assert statuses(kept.recv(1 << 16)) == [200]
        time.sleep(95)
        kept.sendall(HEALTH + b"\r\n")
        assert statuses(kept.recv(1 << 16)) == [200]
        assert statuses(read_to_end(left)) == [200]


def test_unfinished_heads_share_a_budget(tiny):
    command = stoker_with(
        {
            acceptor: {"HEADS_BUDGET_BYTES": 2 * MAX_HEAD_BYTES},
            connection_limits: {"HEAD_SECONDS": 600},
        }
    )
    head = head_of_size(MAX_HEAD_BYTES - 1000)
    with serve(tiny, command=command) as server:
        connections = []
        for _ in range(3):
            connections.append(connect(server, head[:-1]))
            server.http.get("/health")  # by now the server has read that head
        oldest, *others = connections
        assert read_to_end(oldest) == b""
        for connection in others:
            connection.sendall(head[-1:])
            assert statuses(read_to_end(connection)) == [200]


@pytest.mark.parametrize("tls", [False, full(True)])
def test_idle_connections_leave_room_for_a_restart_and_for_new_clients(tiny, tmp_path, tls):
    flags, verify = [], True
    if tls:
        key, certificate = certify(tmp_path)
        flags = ["--ssl-keyfile", key, "--ssl-certfile", certificate]
        verify = ssl.create_default_context(cafile=certificate)
    command = stoker_with({connection_limits: {"HEAD_SECONDS": 600}})
    with contextlib.ExitStack() as held:
        server = held.enter_context(serve(tiny, *flags, command=after_shell(LIMIT_FILES, command)))

        def answer():
            body = {"prompt": "a", "seed": 1}
            options = {"verify": verify, "trust_env": False, "timeout": 50}
            return httpx.post(f"{server.url}/v1/completions", json=body, **options).json()

        before = answer()["choices"]
        for number in range(2 * FEW_FILES):
            held.enter_context(connect(server, HEALTH if number % 2 and not tls else b""))
        wait_for(lambda: "connections are open" in server.log)
        os.kill(worker_pids(server.process.pid)[0], signal.SIGKILL)
        assert answer()["choices"] == before
        assert server.log.count("Worker crash") == 1 and "Traceback" not in server.log


def test_more_clients_than_descriptors_all_get_their_answers(tiny, tmp_path):
    body = json.dumps({"prompt": "a", "max_tokens": 2}).encode()
    with serve_faulty(tiny, tmp_path, command=after_shell(LIMIT_FILES, STOKER)) as server:
        with server.faults.held():
            clients = [connect(server, UPLOAD % len(body) + body) for _ in range(2 * FEW_FILES)]
            wait_for(lambda: "connections are open" in server.log)
        for client in clients:
            with client:
                assert statuses(client.recv(1 << 16)) == [200]


def test_stalled_clients_do_not_hold_up_a_shutdown_but_a_request_does(tiny, tmp_path):
    command = stoker_with(
        {
            acceptor: {"STALL_SECONDS": 1},
            connection_limits: {"HEAD_SECONDS": 600, "DISCARD_SECONDS": 600},
        }
    )
    body = {"prompt": "a", "seed": 1, "max_tokens": 4}
    with serve_faulty(tiny, tmp_path, command=command) as server, ThreadPoolExecutor(1) as pool:
        usual = complete(server, body)
        unread = socket.socket()
        unread.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        unread.connect(("127.0.0.1", server.port))
        # JSON takes six bytes for each of these characters, so the reply overflows the socket.
        echoed = {"prompt": "\x01" * 4000, "n": 256, "echo": True, "max_tokens": 1}
        large = json.dumps(echoed).encode()
        unread.sendall(UPLOAD % len(large) + large)
        assert statuses(unread.recv(100)) == [200]
        stalled = [connect(server), connect(server, HEALTH), connect(server, UPLOAD % 100 + b"{")]
        stalled.append(dribble(connect(server, UPLOAD % 10**6 + b'{"prompt": "')))
        with unread:
            with server.faults.held():
                reply = pool.submit(complete, server, body)
                wait_for(lambda: in_flight(server) == 1)
                server.process.terminate()
                assert [read_to_end(each) for each in stalled] == [b""] * len(stalled)
            assert reply.result() == usual
            assert server.process.wait(60) == 0 and "Traceback" not in server.log


@pytest.mark.full
def test_a_tls_client_that_never_says_goodbye_does_not_hold_up_a_shutdown(tiny, tmp_path):
    key, certificate = certify(tmp_path)
    flags = ["--ssl-keyfile", key, "--ssl-certfile", certificate]
    trusting = ssl.create_default_context(cafile=certificate)
    with serve(tiny, *flags, command=stoker_with({acceptor: {"STALL_SECONDS": 0.5}})) as server:

        def secure():
            return trusting.wrap_socket(connect(server), server_hostname="127.0.0.1")

        with secure() as refused, secure() as idle, connect(server):
            refused.sendall(head_of_size(2 * MAX_HEAD_BYTES))
            idle.sendall(HEALTH + b"\r\n")
            assert statuses(refused.recv(1 << 16) + idle.recv(1 << 16)) == [431, 200]
            server.process.terminate()
            # The event loop would wait for 30 seconds.
            assert server.process.wait(20) == 0 and "Traceback" not in server.log
