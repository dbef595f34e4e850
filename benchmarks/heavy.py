"""Requests that could each make the front hold much memory, or keep it from serving others.

They are for a local server of the model in `heavy_model.py`. `memory.py` measures that server under
them, and `tests/soak.py` kills its worker while they run. They use `http.client` and bare sockets,
because some are deliberately incomplete, and because the clients share the server's cores.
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

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
SCORING = "/generative_scoring"
GENERATE = "/inference/v1/generate"

TIMEOUT_SECONDS = 900
LOG_LINE = "09:12:44,123 INFO id=4711 ok\n"
EMOJI = "🙂"  # One of these makes Python store every character of a string in four bytes.
DISCONNECTED = "left"  # the outcome of a request whose client disconnected without a reply

# These arguments make Python run `stoker` with a resolver that hangs on any name under .test. It
# asks no name server about such a name.
WITH_SLOW_RESOLVER = (
    "-c",
    """
import runpy, socket, time
resolve = socket.getaddrinfo
def slowly(host, *args, **kwargs):
    if str(host).endswith(".test"):
        time.sleep(60)
        raise socket.gaierror
    return resolve(host, *args, **kwargs)
socket.getaddrinfo = slowly
runpy.run_module("stoker", run_name="__main__")
""",
)

Json = dict[str, Any]
Outcome = int | str  # an HTTP status, or DISCONNECTED


class Input(NamedTuple):
    """`send` takes the server's port and a client's index, and should return one of `outcomes`."""

    name: str
    send: Callable[[int, int], Outcome]
    outcomes: set[Outcome]


def connect(
    port: int, timeout: float = TIMEOUT_SECONDS
) -> contextlib.closing[http.client.HTTPConnection]:
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=timeout))


def post(port: int, path: str, body: Json | bytes, timeout: float = TIMEOUT_SECONDS) -> Outcome:
    """Reads the reply to its end without keeping it. An error in a stream counts as a 500."""
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    with connect(port, timeout) as connection:
        try:
            connection.request("POST", path, content)
            reply = connection.getresponse()
            last_bytes = b""
            while part := reply.read(1 << 20):
                last_bytes = (last_bytes + part[-1000:])[-1000:]
        except TimeoutError:
            return DISCONNECTED
    return 500 if b'data: {"error"' in last_bytes else reply.status


def post_for_json(port: int, path: str, body: Json) -> Any:
    """Returns the reply's JSON, and raises if the request failed."""
    with connect(port) as connection:
        connection.request("POST", path, json.dumps(body))
        reply = connection.getresponse()
        text = reply.read()
    if reply.status != 200:
        raise RuntimeError(f"{path} answered {reply.status}: {text[:300]!r}")
    return json.loads(text)


def _chat_body(content: Any) -> Json:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1}


def _random_ids(count: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(300, 1000), k=count)


def _encode_with(body: Json, content: bytes) -> bytes:
    """Encodes the body with `content`, which is already JSON, in place of the string "@".

    Encoding a huge value again for each request would take the client too long.
    """
    return json.dumps(body).encode().replace(b'"@"', content)


def _send_text(port: int, client: int, text: bytes) -> Outcome:
    """Sends the text, as a prompt, to a different route for each client."""
    routes: list[tuple[str, Json]] = [
        (COMPLETIONS, {"prompt": "@"}),
        (CHAT, _chat_body("@") | {"stream": True}),
        (MESSAGES, _chat_body("@")),
        (RESPONSES, {"input": "@"}),
        (SCORING, {"query": "@", "items": ["a"], "label_token_ids": [9]}),
        (f"{COMPLETIONS}/render", {"prompt": "@"}),
        (f"{CHAT}/render", _chat_body("@")),
        (f"{CHAT}/batch", {"messages": [_chat_body("@")["messages"]]}),
    ]
    path, body = routes[client % len(routes)]
    return post(port, path, _encode_with(body, text))


@cache
def _log_text(num_characters: int, suffix: str = "") -> bytes:
    """Returns a JSON string of repeated log lines."""
    return json.dumps(LOG_LINE * (num_characters // len(LOG_LINE)) + suffix).encode()


def long_text(port: int, client: int) -> Outcome:
    return _send_text(port, client, _log_text(8_000_000, EMOJI))


def long_word(port: int, client: int) -> Outcome:
    """Sends a text with no word boundary. Only "=" has a token long enough for its text to fit."""
    unit = ["a", " ", "\n", "ab", "7", "=", "🙂", "字"][client % 8]
    text = json.dumps(unit * (8_000_000 // len(unit)), ensure_ascii=False).encode()
    return _send_text(port, client, text)


def counted_text(port: int, client: int) -> Outcome:
    """Sends a long text to routes that cannot refuse it early, and must tokenise all of it."""
    routes: list[tuple[str, Json]] = [
        ("/tokenize", {"prompt": "@"}),
        (f"{MESSAGES}/count_tokens", _chat_body("@")),
        (COMPLETIONS, {"prompt": "@", "truncate_prompt_tokens": 100, "max_tokens": 1}),
        ("/tokenize", _chat_body("@")),
    ]
    path, body = routes[client % len(routes)]
    return post(port, path, _encode_with(body, _log_text(8_000_000, EMOJI)))


def long_ids(port: int, client: int) -> Outcome:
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
    path, body = routes[client % len(routes)]
    return post(port, path, _encode_with(body, b"[" + b"999," * 9_999_999 + b"999]"))


def large_body(port: int, client: int) -> Outcome:
    return _send_text(port, client, _log_text(60_000_000))


def many_parts(port: int, client: int) -> Outcome:
    part = [b"{}", b"[]", b'{"role":"user","content":"a"}', b'"ab"', b"1.5"][client % 5]
    num_repeats = 30_000_000 // (len(part) + 1)
    parts = b"[" + (part + b",") * num_repeats + part + b"]"
    return post(port, CHAT, _encode_with({"messages": "@"}, parts))


def _read_status(connection: socket.socket) -> int:
    return int(connection.recv(100).split()[1])


def long_header(port: int, client: int) -> Outcome:
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: a\r\nX-Long: " + b"a" * (32 << 20))
        return _read_status(connection)


def stalled_upload(port: int, client: int) -> Outcome:
    head = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 60000000\r\n\r\n"
    with socket.create_connection(("127.0.0.1", port), timeout=7) as connection:
        try:
            connection.sendall(head + b" " * 59_000_000)
            return _read_status(connection)
        except TimeoutError:
            return DISCONNECTED


def idle_connections(port: int, client: int) -> Outcome:
    with contextlib.ExitStack() as connections:
        for _ in range(600):
            connections.enter_context(socket.create_connection(("127.0.0.1", port), timeout=60))
        time.sleep(2)
    return DISCONNECTED


def slow_grammar(port: int, client: int) -> Outcome:
    schema: Json = {"properties": {f"field_{client}_{index}": {} for index in range(9000)}}
    body = {"prompt": "a", "max_tokens": 1, "guided_grammar": f"start: %json {json.dumps(schema)}"}
    return post(port, COMPLETIONS, body, timeout=5)


def scored_choices(port: int, client: int) -> Outcome:
    body = {
        "prompt": _random_ids(2000, seed=client),
        "prompt_logprobs": 20,
        "n": 32,
        "max_tokens": 1,
    }
    return post(port, COMPLETIONS, body | {"stream": client % 2 == 1})


def scored_stream(port: int, client: int) -> Outcome:
    body = {
        "prompt": _random_ids(30_000, seed=client),
        "prompt_logprobs": 20,
        "max_tokens": 1,
        "stream": True,
    }
    return post(port, COMPLETIONS, body)


def scored_items(port: int, client: int) -> Outcome:
    items = [_random_ids(2, seed=item) for item in range(1024)]
    body = {"query": _random_ids(20_000, seed=client), "items": items, "label_token_ids": [9]}
    return post(port, SCORING, body)


def _image_part(image: PIL.Image.Image) -> Json:
    file = io.BytesIO()
    image.save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def twenty_images(port: int, client: int) -> Outcome:
    """Sends large images in files of under 1 kB. Each differs in a pixel, so none is cached."""
    parts = []
    for row in range(20):
        image = PIL.Image.new("1", (2464, 2464))
        image.putpixel((client, row), 1)
        parts.append(_image_part(image))
    return post(port, CHAT, _chat_body(parts))


def largest_image(port: int, client: int) -> Outcome:
    """Sends an image of the largest size. Client 0's has transparency, which costs the most."""
    image = PIL.Image.new("RGBA" if client == 0 else "1", (8192, 8192))
    return post(port, CHAT, _chat_body([_image_part(image)]))


def slow_lookup(port: int, client: int) -> Outcome:
    """Sends an image's URL. The server must have been started `WITH_SLOW_RESOLVER`."""
    part = {"type": "image_url", "image_url": {"url": f"http://host{client}.test/a.png"}}
    return post(port, CHAT, _chat_body([part]), timeout=30)


def stored_turns(port: int, client: int) -> Outcome:
    """Chains stored responses. Their 4 kB are reasoning, which the prompt leaves out."""
    rng = random.Random(client)
    response_ids: list[str] = []
    for _ in range(380):
        content = [{"type": "reasoning_text", "text": rng.randbytes(2000).hex()}]
        items = [{"type": "reasoning", "content": content}, {"role": "user", "content": "a"}]
        body = {"input": items, "max_output_tokens": 1}
        previous = {"previous_response_id": response_ids[-1]} if response_ids else {}
        response_ids.append(post_for_json(port, RESPONSES, body | previous)["id"])
    return post(port, RESPONSES, body | {"previous_response_id": response_ids[0]})


def line_breaks(port: int, client: int) -> Outcome:
    """Has the server parse a reply whose reasoning is almost all line breaks."""
    think, line_break = post_for_json(port, "/tokenize", {"prompt": "<think>\n"})["tokens"]
    generated = {"choices": [{"token_ids": [think, 999, *[line_break] * 50_000, 999]}]}
    request = _chat_body("a") | {"max_tokens": 60_000}
    return post(port, f"{CHAT}/derender", {"chat_request": request, "generate_response": generated})


INPUTS = [
    Input("8M characters, on eight routes", long_text, {400}),
    Input("8M characters in one word", long_word, {200, 400}),
    Input("8M characters, counted or truncated", counted_text, {200}),
    Input("10M token ids", long_ids, {200, 400, 413}),
    Input("60 MB of ASCII text", large_body, {400}),
    Input("30 MB of small JSON values", many_parts, {400, 413}),
    Input("A 32 MiB header", long_header, {431}),
    Input("An upload that stalls after 59 MB", stalled_upload, {408, DISCONNECTED}),
    Input("600 idle connections", idle_connections, {DISCONNECTED}),
    Input("A slow grammar, whose client leaves", slow_grammar, {DISCONNECTED}),
    Input("`prompt_logprobs` of 2,000 tokens, `n` = 32", scored_choices, {200}),
    Input("`prompt_logprobs` of 30,000 tokens, streamed", scored_stream, {200}),
    Input("Scoring 1,024 items after 20,000 tokens", scored_items, {200}),
    Input("20 images of 6M pixels in 22 kB", twenty_images, {200}),
    Input("An image of 8,192 by 8,192 pixels", largest_image, {200}),
    Input("An image host whose lookup hangs", slow_lookup, {400}),
    Input("50,000 line breaks in reasoning", line_breaks, {200}),
    Input("380 stored turns of 4 kB", stored_turns, {200}),
]
