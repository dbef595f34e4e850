"""What a JSON schema costs a decode, and whether preparing a long prompt stalls anyone else.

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

import httpx
from launch import launch

CHAT = "/v1/chat/completions"
LONG_TOKENS = 100_000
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
    "items": {"properties": PERSON, "required": [*PERSON], "additionalProperties": False},
}


def arrivals(http: httpx.Client, stop: threading.Event | None = None, **body: Any) -> list[float]:
    """The time at which each token of a streamed reply came."""
    ask = [{"role": "user", "content": "Invent some people, as JSON."}]
    body |= {"messages": ask, "stream": True, "ignore_eos": True, "return_token_ids": True}
    times: list[float] = []
    with http.stream("POST", CHAT, json=body) as reply:
        reply.raise_for_status()
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                (choice,) = json.loads(line[6:])["choices"]
                times += [time.perf_counter()] * len(choice.get("token_ids", ()))
            if stop and stop.is_set():
                break
    return times


def decode_speed(http: httpx.Client, streams: int, seed: int, **body: Any) -> float:
    """Tokens a second, while all of the streams are decoding."""
    with ThreadPoolExecutor(streams) as pool:
        runs = [
            pool.submit(arrivals, http, seed=seed * streams + n, max_tokens=40, **body)
            for n in range(streams)
        ]
    times = [run.result() for run in runs]
    start, end = max(each[0] for each in times), min(each[-1] for each in times)
    return sum(start < moment <= end for each in times for moment in each) / (end - start)


def schema_cost(http: httpx.Client, streams: int, rounds: int) -> None:
    """The two kinds alternate, and swap places, so that both see the same noise."""
    kinds: list[dict[str, Any]] = [{}, {"structured_outputs": {"json": SCHEMA}}]
    decode_speed(http, 1, 0, **kinds[1])
    pairs = []
    for seed in range(rounds):
        order = -1 if seed % 2 else 1
        pairs.append(
            [decode_speed(http, streams, seed, **kind) for kind in kinds[::order]][::order]
        )
    free, bound = map(statistics.median, zip(*pairs, strict=True))
    low, cost, high = statistics.quantiles([100 * (1 - b / a) for a, b in pairs], n=4)
    print(
        f"{streams} stream(s): {free:.1f} tokens/s free, {bound:.1f} with the schema; "
        f"cost {cost:.1f}% (quartiles {low:.1f} to {high:.1f})"
    )


def long_request(http: httpx.Client, text: str) -> bytes:
    """An agent's history of many turns, grown until it has the tokens."""
    pieces = (text[start : start + 1000] for start in itertools.cycle(range(0, len(text), 1000)))
    roles, messages = itertools.cycle(["user", "assistant"]), list[dict[str, str]]()
    while (
        not messages
        or http.post("/tokenize", json={"messages": messages}).json()["count"] < LONG_TOKENS
    ):
        messages += [{"role": next(roles), "content": next(pieces)} for _ in range(10)]
    return json.dumps({"messages": messages}).encode()


def stalls(http: httpx.Client, body: bytes | None, rounds: int) -> None:
    """Rendering runs all of a chat request but the model, whose prefill is not the subject."""
    stop, waits, taken = threading.Event(), [], []

    def poll() -> None:
        while not stop.wait(0.01):
            began = time.perf_counter()
            http.get("/health").raise_for_status()
            waits.append(time.perf_counter() - began)

    with ThreadPoolExecutor(2) as pool:
        stream, health = pool.submit(arrivals, http, stop, max_tokens=4000), pool.submit(poll)
        time.sleep(1)
        for _ in range(rounds):
            began = time.perf_counter()
            if body:
                http.post(f"{CHAT}/render", content=body).raise_for_status()
            else:
                time.sleep(0.5)
            taken.append(time.perf_counter() - began)
        stop.set()
    health.result()
    gaps = [later - earlier for earlier, later in itertools.pairwise(stream.result())]
    label = f"beside long prompts of {statistics.median(taken):.2f} s each" if body else "alone"
    for name, seconds in (("gap between tokens", gaps), ("/health", waits)):
        middle, worst = 1000 * statistics.median(seconds), 1000 * max(seconds)
        print(f"{name}, {label}: median {middle:.1f} ms, longest {worst:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, required=True, help="prose for the long prompt")
    parser.add_argument("--rounds", type=int, default=20)
    args, flags = parser.parse_known_args()
    with launch(args.model, *flags) as (http, _):
        for streams in (1, 16):
            schema_cost(http, streams, args.rounds)
        body = long_request(http, args.text.read_text(encoding="utf-8-sig"))
        stalls(http, None, args.rounds)
        stalls(http, body, args.rounds)


if __name__ == "__main__":
    main()
