"""The HTTP client of `chat`, `bench` and `run-batch`: errors, proxies, concurrency and signals."""

import asyncio
import json
import signal
import subprocess
import threading
from pathlib import Path

import pytest

from stoker.cli.client.http import COMPLETIONS, Client, ServerError
from stoker.system.limits import allow_many_files
from support.commands import ENVIRONMENT, STOKER, stoker
from support.http.mock_server import delta, mock_server
from support.marks import full
from support.processes import wait_for

OK = b"HTTP/1.1 200 OK\r\n\r\n"
LAST_EVENT = b'data: {"choices": [{"text": "a", "finish_reason": "stop"}]}\n\n'


async def read_request(reader):
    """Returns the request's head and its body."""
    head = await reader.readuntil(b"\r\n\r\n")
    length = head.lower().partition(b"content-length:")[2].split()[0]
    return head, await reader.readexactly(int(length))


def url_of(listener, scheme="http"):
    return f"{scheme}://127.0.0.1:{listener.sockets[0].getsockname()[1]}"


def stream_from(reply, *, body=None, received=None, **client_options):
    """Returns the chunks that the client reads from a server that sends the bytes of `reply`."""

    async def answer(reader, writer):
        request = await read_request(reader)
        if received is not None:
            received.extend(request)
        writer.write(reply)
        writer.close()

    async def ask():
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as listener:
            client = Client(url_of(listener), **client_options)
            return [chunk async for chunk in client.stream(COMPLETIONS, body or {})]

    return asyncio.run(ask())


@pytest.mark.parametrize(
    "reply, cause",
    [
        (b"HTTP/1.1 502 Bad Gateway\r\n\r\n<p>no\nupstream\x1b</p>", "502: <p>no upstream</p>"),
        (b'HTTP/1.1 400 Bad Request\r\n\r\n{"detail": "too hot"}', "400: too hot"),
        (b"HTTP/1.1 401 Unauthorized\r\n\r\n", "give one with --api-key"),
        (OK + b'data: {"error": {"message": "the worker died"}}\n\n', "^the worker died"),
        (OK + b'data: {"choices": [{"text": "a"}]}\n\n', "ended before the reply did"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n", "no answer from .*closed connection"),
        (b"", "no answer from .*disconnected"),
    ],
)
def test_a_failed_stream_names_its_cause(reply, cause):
    with pytest.raises(ServerError, match=cause):
        stream_from(reply)


def test_https_to_a_plain_server_names_tls_as_the_cause():
    async def answer(reader, writer):
        await reader.read(1 << 16)
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        writer.close()

    async def ask():
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as listener:
            await Client(url_of(listener, "https")).list_models()

    with pytest.raises(ServerError, match=r"no answer from https://.*\[SSL"):
        asyncio.run(ask())


def test_pings_are_skipped_and_a_large_event_is_read_whole():
    chunk = {"choices": [{"text": "\u2028é" * 500_000}]}
    event = f"data: {json.dumps(chunk, ensure_ascii=False)}\r\n\r\n".encode()
    assert stream_from(OK + b": ping\n\nevent: ping\n\n" + event + b"data: [DONE]\n\n") == [chunk]


def test_the_body_and_the_headers_reach_the_server_as_given():
    received = []
    body = {"prompt": "\ud83d", "temperature": float("inf")}
    headers = {"content-type": " text/json"}
    stream_from(OK + LAST_EVENT, body=body, received=received, api_key="clé", headers=headers)
    head, sent_body = received
    assert json.loads(sent_body).items() >= body.items()
    assert "Authorization: Bearer clé\r\n".encode() in head
    assert b"content-type: text/json\r\n" in head and b"application/json" not in head


def test_the_temporary_server_is_not_reached_through_a_proxy(tiny, tmp_path):
    request = {"custom_id": "a", "url": COMPLETIONS, "body": {"prompt": "a", "max_tokens": 1}}
    (tmp_path / "in").write_text(json.dumps(request))
    with mock_server(lambda body: (502, {})) as proxy:
        proxies = dict.fromkeys(["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"], proxy.url)
        environment = ENVIRONMENT | proxies | {"no_proxy": "", "NO_PROXY": ""}
        done = stoker("run-batch", tiny, "-i", "in", "-o", "out", cwd=tmp_path, env=environment)
    assert "1 answered" in done.stderr and not proxy.calls


@pytest.mark.parametrize("num_prompts", [300, full(4200)])
def test_bench_has_all_requests_in_flight_at_once_without_a_thread_for_each(num_prompts):
    allow_many_files()
    all_arrived = asyncio.Barrier(num_prompts)
    thread_counts = []

    async def answer(reader, writer):
        _, body = await read_request(reader)
        is_calibration = json.loads(body)["max_tokens"] == 1
        if not is_calibration and await all_arrived.wait() == 0:
            thread_counts.append(len(list(Path(f"/proc/{bench.pid}/task").iterdir())))
        writer.write(OK + LAST_EVENT)
        writer.close()

    async def run_bench():
        nonlocal bench
        async with await asyncio.start_server(answer, "127.0.0.1", 0, backlog=4096) as listener:
            line = f"bench --json --model m --input-len 1 --num-prompts {num_prompts}"
            command = [*STOKER, *line.split(), "--url", url_of(listener)]
            bench = subprocess.Popen(command, stdout=subprocess.PIPE, env=ENVIRONMENT)
            try:
                return (await asyncio.to_thread(bench.communicate, timeout=120))[0]
            finally:
                bench.kill()

    bench = None
    assert json.loads(asyncio.run(run_bench()))["completed"] == num_prompts
    assert thread_counts[0] <= 2  # tqdm has one of its own.


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_bench_reports_the_requests_that_had_ended(number):
    released = threading.Event()

    def answer(body):
        is_fourth_prompt = len(server.bodies) == 1 + 4  # The first request calibrates.
        yield delta(content="a")
        if is_fourth_prompt:
            released.wait(60)
        yield delta("stop")

    with mock_server(answer) as server:
        command = [*STOKER, "bench", "--json", "--max-concurrency", "1", "--url", server.url]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=ENVIRONMENT, **pipes) as bench:
            wait_for(lambda: len(server.bodies) == 1 + 4)
            bench.send_signal(number)
            printed, notes = bench.communicate(timeout=30)
        released.set()
    result = json.loads(printed)
    assert (bench.returncode, result["completed"], result["failed"]) == (130, 3, 0)
    assert notes == "Stopped. These figures count only the requests that had ended.\n"
