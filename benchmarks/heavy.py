"""Requests that each try to make the front hold much memory, or keep it from other requests.

They are for a server of `heavy_model.py` on this machine. `memory.py` measures that server under
them, and `tests/soak.py` kills its worker meanwhile.
"""

import base64
import contextlib
import http.client
import io
import json
import random
import socket
import time
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import PIL.Image

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
SCORING, GENERATE = "/generative_scoring", "/inference/v1/generate"
LOG_LINE = "09:12:44,123 INFO id=4711 ok\n"
EMOJI = "🙂"  # with one of these, Python holds every character of a text in four bytes
LEFT = "left"  # the outcome of a request whose client gave up

# The command `stoker`, but looking up any name under .test hangs, and asks no name server.
WITH_SLOW_RESOLVER = (
    "-c",
    """
import socket, time
resolve = socket.getaddrinfo
def slowly(host, *args, **kwargs):
    if str(host).endswith(".test"):
        time.sleep(60)
        raise socket.gaierror
    return resolve(host, *args, **kwargs)
socket.getaddrinfo = slowly
import stoker.__main__
""",
)

Json = dict[str, Any]
Outcome = int | str


class Input(NamedTuple):
    """`send` takes the server's port and a client's number, and returns one of `outcomes`."""

    name: str
    send: Callable[[int, int], Outcome]
    outcomes: set[Outcome]


def post(port: int, path: str, body: Json | bytes, patience: float = 900) -> Outcome:
    """Reads the reply to its end without keeping it. An error in a stream counts as a 500."""
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, patience)) as connection:
        try:
            connection.request("POST", path, content)
            reply, ending = connection.getresponse(), b""
            while part := reply.read(1 << 20):
                ending = (ending + part[-1000:])[-1000:]
        except TimeoutError:
            return LEFT
    return 500 if b'data: {"error"' in ending else reply.status


def ask(port: int, path: str, body: Json) -> Any:
    """The JSON of a reply that must succeed."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, 900)) as connection:
        connection.request("POST", path, json.dumps(body))
        reply = connection.getresponse()
        text = reply.read()
    if reply.status != 200:
        raise RuntimeError(f"{path} answered {reply.status}: {text[:300]!r}")
    return json.loads(text)


def _said(content: Any) -> Json:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1}


def _ids(count: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(300, 1000), k=count)


def _filled(body: Json, content: bytes) -> bytes:
    """The body with `content` for the string "@". Encoding it all would take the client long."""
    return json.dumps(body).encode().replace(b'"@"', content)


def _to_any_route(port: int, number: int, text: bytes) -> Outcome:
    routes: list[tuple[str, Json]] = [
        (COMPLETIONS, {"prompt": "@"}),
        (CHAT, _said("@") | {"stream": True}),
        (MESSAGES, _said("@")),
        (RESPONSES, {"input": "@"}),
        (SCORING, {"query": "@", "items": ["a"], "label_token_ids": [9]}),
        (f"{COMPLETIONS}/render", {"prompt": "@"}),
        (f"{CHAT}/render", _said("@")),
        (f"{CHAT}/batch", {"messages": [_said("@")["messages"]]}),
    ]
    path, body = routes[number % len(routes)]
    return post(port, path, _filled(body, text))


@cache
def _log_file(characters: int, ending: str = "") -> bytes:
    return json.dumps(LOG_LINE * (characters // len(LOG_LINE)) + ending).encode()


def long_text(port: int, number: int) -> Outcome:
    return _to_any_route(port, number, _log_file(8_000_000, EMOJI))


def long_run(port: int, number: int) -> Outcome:
    """A text with no end of a word in it. The equals signs have so long a token that they fit."""
    unit = ["a", " ", "\n", "ab", "7", "=", "🙂", "字"][number % 8]
    text = json.dumps(unit * (8_000_000 // len(unit)), ensure_ascii=False).encode()
    return _to_any_route(port, number, text)


def counted_text(port: int, number: int) -> Outcome:
    """These routes have to tokenise all of it."""
    routes: list[tuple[str, Json]] = [
        ("/tokenize", {"prompt": "@"}),
        (f"{MESSAGES}/count_tokens", _said("@")),
        (COMPLETIONS, {"prompt": "@", "truncate_prompt_tokens": 100, "max_tokens": 1}),
        ("/tokenize", _said("@")),
    ]
    path, body = routes[number % len(routes)]
    return post(port, path, _filled(body, _log_file(8_000_000, EMOJI)))


def long_ids(port: int, number: int) -> Outcome:
    routes: list[tuple[str, Json]] = [
        (COMPLETIONS, {"prompt": "@"}),
        (GENERATE, {"token_ids": "@", "sampling_params": {}}),
        (SCORING, {"query": [9], "items": ["@"], "label_token_ids": [9]}),
        ("/detokenize", {"tokens": "@"}),
        (COMPLETIONS, {"prompt": ["@"], "truncate_prompt_tokens": 100, "max_tokens": 1}),
        (f"{COMPLETIONS}/derender", {"generate_responses": [{"choices": [{"token_ids": "@"}]}]}),
        (COMPLETIONS, {"prompt": "a", "allowed_token_ids": "@"}),
        (f"{COMPLETIONS}/render", {"prompt": "@"}),
    ]
    path, body = routes[number % len(routes)]
    return post(port, path, _filled(body, b"[%s999]" % (b"999," * 9_999_999)))


def large_body(port: int, number: int) -> Outcome:
    return _to_any_route(port, number, _log_file(60_000_000))


def many_parts(port: int, number: int) -> Outcome:
    part = [b"{}", b"[]", b'{"role":"user","content":"a"}', b'"ab"', b"1.5"][number % 5]
    parts = b"[%s%s]" % ((part + b",") * (30_000_000 // (len(part) + 1)), part)
    return post(port, CHAT, _filled({"messages": "@"}, parts))


def long_header(port: int, number: int) -> Outcome:
    with socket.create_connection(("127.0.0.1", port), 60) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: a\r\nX-Long: " + b"a" * (32 << 20))
        return int(connection.recv(100).split()[1])


def stalled_upload(port: int, number: int) -> Outcome:
    head = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 60000000\r\n\r\n"
    with socket.create_connection(("127.0.0.1", port), 7) as connection:
        try:
            connection.sendall(head + b" " * 59_000_000)
            return int(connection.recv(100).split()[1])
        except TimeoutError:
            return LEFT


def idle_connections(port: int, number: int) -> Outcome:
    with contextlib.ExitStack() as connections:
        for _ in range(600):
            connections.enter_context(socket.create_connection(("127.0.0.1", port), 60))
        time.sleep(2)
    return LEFT


def slow_grammar(port: int, number: int) -> Outcome:
    schema: Json = {"properties": {f"field_{number}_{n}": {} for n in range(9000)}}
    body = {"prompt": "a", "max_tokens": 1, "guided_grammar": f"start: %json {json.dumps(schema)}"}
    return post(port, COMPLETIONS, body, patience=5)


def scored_choices(port: int, number: int) -> Outcome:
    body = {"prompt": _ids(2000, number), "prompt_logprobs": 20, "n": 32, "max_tokens": 1}
    return post(port, COMPLETIONS, body | {"stream": number % 2 == 1})


def scored_stream(port: int, number: int) -> Outcome:
    body = {"prompt": _ids(30_000, number), "prompt_logprobs": 20, "max_tokens": 1, "stream": True}
    return post(port, COMPLETIONS, body)


def scored_items(port: int, number: int) -> Outcome:
    items = [_ids(2, item) for item in range(1024)]
    body = {"query": _ids(20_000, number), "items": items, "label_token_ids": [9]}
    return post(port, SCORING, body)


def _image_part(image: PIL.Image.Image) -> Json:
    image.save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def twenty_images(port: int, number: int) -> Outcome:
    """Each file has under a kilobyte, and differs from all the others in one pixel."""
    parts = []
    for row in range(20):
        image = PIL.Image.new("1", (2464, 2464))
        image.putpixel((number, row), 1)
        parts.append(_image_part(image))
    return post(port, CHAT, _said(parts))


def largest_image(port: int, number: int) -> Outcome:
    """The first is translucent, which takes the most memory, and long to put on white."""
    image = PIL.Image.new("1" if number else "RGBA", (8192, 8192))
    return post(port, CHAT, _said([_image_part(image)]))


def slow_lookup(port: int, number: int) -> Outcome:
    """The server must have been started `WITH_SLOW_RESOLVER`."""
    part = {"type": "image_url", "image_url": {"url": f"http://host{number}.test/a.png"}}
    return post(port, CHAT, _said([part]), patience=30)


def stored_turns(port: int, number: int) -> Outcome:
    """The 4 kB of a turn are reasoning, which is stored but keeps the prompt short."""
    rng, names = random.Random(number), list[str]()
    for _ in range(380):
        content = [{"type": "reasoning_text", "text": rng.randbytes(2000).hex()}]
        items = [{"type": "reasoning", "content": content}, {"role": "user", "content": "a"}]
        body = {"input": items, "max_output_tokens": 1}
        previous = {"previous_response_id": names[-1]} if names else {}
        names.append(ask(port, RESPONSES, body | previous)["id"])
    return post(port, RESPONSES, body | {"previous_response_id": names[0]})


def line_breaks(port: int, number: int) -> Outcome:
    start, line_break = ask(port, "/tokenize", {"prompt": "<think>\n"})["tokens"]
    made = {"choices": [{"token_ids": [start, 999, *[line_break] * 50_000, 999]}]}
    request = _said("a") | {"max_tokens": 60_000}
    return post(port, f"{CHAT}/derender", {"chat_request": request, "generate_response": made})


INPUTS = [
    Input("8M characters, on eight routes", long_text, {400}),
    Input("8M characters in one word", long_run, {200, 400}),
    Input("8M characters, counted or truncated", counted_text, {200}),
    Input("10M token ids", long_ids, {200, 400, 413}),
    Input("60 MB of ASCII text", large_body, {400}),
    Input("30 MB of small JSON values", many_parts, {400, 413}),
    Input("A 32 MiB header", long_header, {431}),
    Input("An upload that stalls after 59 MB", stalled_upload, {408, LEFT}),
    Input("600 idle connections", idle_connections, {LEFT}),
    Input("A slow grammar, whose client leaves", slow_grammar, {LEFT}),
    Input("`prompt_logprobs` of 2,000 tokens, `n` = 32", scored_choices, {200}),
    Input("`prompt_logprobs` of 30,000 tokens, streamed", scored_stream, {200}),
    Input("Scoring 1,024 items after 20,000 tokens", scored_items, {200}),
    Input("20 images of 6M pixels in 22 kB", twenty_images, {200}),
    Input("An image of 8,192 by 8,192 pixels", largest_image, {200}),
    Input("An image host whose lookup hangs", slow_lookup, {400}),
    Input("50,000 line breaks in reasoning", line_breaks, {200}),
    Input("380 stored turns of 4 kB", stored_turns, {200}),
]
