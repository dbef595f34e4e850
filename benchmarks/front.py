"""Measures how much a JSON schema slows decoding, and whether a long prompt stalls other clients.

    python benchmarks/front.py MODEL --text FILE [stoker serve's flags]

The model's context must hold 100,000 tokens; `--hf-overrides` can raise a small model's limit.
"""

import argparse
import itertools
import json
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx2
from launch import launch

CHAT = "/v1/chat/completions"
LONG_PROMPT_TOKENS = 100_000
MESSAGE_CHARACTERS = 1000  # in each message of the long prompt
PERSON = {
    "name": {"type": "string"},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "email": {"type": "string", "format": "email"},
    "role": {"enum": ["admin", "editor", "reader"]},
    "biography": {"type": "string", "maxLength": 200},
    "active": {"type": "boolean"},
}
SCHEMA = {
    "type": "array",
    "minItems": 50,  # so that every reply runs to `max_tokens`
    "items": {"properties": PERSON, "required": list(PERSON), "additionalProperties": False},
}


def token_times(
    http: httpx2.Client, stop: threading.Event | None = None, **fields: Any
) -> list[float]:
    """Streams a reply until it ends or `stop` is set, and returns when each token arrived."""
    messages = [{"role": "user", "content": "Invent some people, as JSON."}]
    body = {"messages": messages, "stream": True, "ignore_eos": True, "return_token_ids": True}
    times: list[float] = []
    with http.stream("POST", CHAT, json=body | fields) as reply:
        for event in httpx2.EventSource(reply.raise_for_status()):
            if event.data != "[DONE]":
                (choice,) = json.loads(event.data)["choices"]
                now = time.perf_counter()
                times += [now for _ in choice.get("token_ids", ())]
            if stop and stop.is_set():
                break
    return times


def decode_rate(http: httpx2.Client, *, num_streams: int, seed: int, use_schema: bool) -> float:
    """Returns the tokens per second in the period during which all the streams are decoding."""
    fields: dict[str, Any] = {"max_tokens": 40}
    if use_schema:
        fields["structured_outputs"] = {"json": SCHEMA}
    with ThreadPoolExecutor(num_streams) as pool:
        futures = [
            pool.submit(token_times, http, seed=seed * num_streams + index, **fields)
            for index in range(num_streams)
        ]
    streams = [future.result() for future in futures]
    start = max(times[0] for times in streams)
    end = min(times[-1] for times in streams)
    num_tokens = sum(start < moment <= end for times in streams for moment in times)
    return num_tokens / (end - start)


def measure_schema_cost(http: httpx2.Client, num_streams: int, num_rounds: int) -> None:
    """Alternates runs with and without the schema, and their order, so both see the same noise."""
    decode_rate(http, num_streams=1, seed=0, use_schema=True)  # This compiles the grammar.
    free_rates: list[float] = []
    schema_rates: list[float] = []
    for seed in range(num_rounds):
        for use_schema in (True, False) if seed % 2 else (False, True):
            rate = decode_rate(http, num_streams=num_streams, seed=seed, use_schema=use_schema)
            (schema_rates if use_schema else free_rates).append(rate)
    pairs = zip(free_rates, schema_rates, strict=True)
    percent_lost = [100 * (1 - schema_rate / free_rate) for free_rate, schema_rate in pairs]
    low, median, high = statistics.quantiles(percent_lost, n=4)
    print(
        f"{num_streams} stream(s): {statistics.median(free_rates):.1f} tokens/s free, "
        f"{statistics.median(schema_rates):.1f} with the schema; "
        f"cost {median:.1f}% (quartiles {low:.1f} to {high:.1f})"
    )


def long_request(http: httpx2.Client, text: str) -> bytes:
    """Returns the body of a chat with many turns, like an agent's, of `LONG_PROMPT_TOKENS`."""
    starts = range(0, len(text), MESSAGE_CHARACTERS)
    contents = itertools.cycle(text[start : start + MESSAGE_CHARACTERS] for start in starts)
    roles = itertools.cycle(["user", "assistant"])
    messages: list[dict[str, str]] = []
    num_tokens = 0
    while num_tokens < LONG_PROMPT_TOKENS:
        messages += [{"role": next(roles), "content": next(contents)} for _ in range(10)]
        num_tokens = http.post("/tokenize", json={"messages": messages}).json()["count"]
    return json.dumps({"messages": messages}).encode()


def measure_stalls(http: httpx2.Client, long_body: bytes | None, num_rounds: int) -> None:
    """Times a stream and /health while the front prepares `long_body`, or while it is idle.

    The render route does all of a chat request's work except the prefill, which is not at issue.
    """
    stop = threading.Event()
    health_seconds = []
    render_seconds = []

    def poll_health() -> None:
        while not stop.wait(0.01):
            start = time.perf_counter()
            http.get("/health").raise_for_status()
            health_seconds.append(time.perf_counter() - start)

    with ThreadPoolExecutor(2) as pool:
        stream = pool.submit(token_times, http, stop, max_tokens=4000)
        polling = pool.submit(poll_health)
        time.sleep(1)
        for _ in range(num_rounds):
            start = time.perf_counter()
            if long_body:
                http.post(f"{CHAT}/render", content=long_body).raise_for_status()
            else:
                time.sleep(0.5)
            render_seconds.append(time.perf_counter() - start)
        stop.set()
    polling.result()

    gaps = [later - earlier for earlier, later in itertools.pairwise(stream.result())]
    label = "alone"
    if long_body:
        label = f"beside long prompts of {statistics.median(render_seconds):.2f} s each"
    for name, seconds in (("gap between tokens", gaps), ("/health", health_seconds)):
        median_ms = 1000 * statistics.median(seconds)
        print(f"{name}, {label}: median {median_ms:.1f} ms, longest {1000 * max(seconds):.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, required=True, help="prose for the long prompt")
    parser.add_argument("--rounds", type=int, default=20)
    args, serve_flags = parser.parse_known_args()
    with launch(args.model, *serve_flags) as (http, _):
        for num_streams in (1, 16):
            measure_schema_cost(http, num_streams, args.rounds)
        long_body = long_request(http, args.text.read_text(encoding="utf-8-sig"))
        measure_stalls(http, long_body=None, num_rounds=args.rounds)
        measure_stalls(http, long_body=long_body, num_rounds=args.rounds)


if __name__ == "__main__":
    main()
