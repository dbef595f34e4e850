"""Sends mixed traffic to a server that has a small cache and whose worker keeps being killed.

Every well-formed reply must equal an undisturbed server's.
"""

import contextlib
import http.client
import json
import os
import random
import re
import resource
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from support.http.sdks import read_events
from support.http.server import in_flight, restarts, serve
from support.processes import mebibytes, wait_for, worker_pids

CLIENTS = 24
CONTEXT = 256
PAGES = 40  # two and a half contexts
ROOMY_BYTES = 1 << 28
GROWTH_MIB = 8  # that still counts as flat
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
PATHS = (COMPLETIONS, CHAT, RESPONSES, MESSAGES)
WORDS = ["coal", "steam", "valve", "gauge", "piston", "boiler", "ash", "shovel"]
OPTIONS = [
    {},
    {"temperature": 0},
    {"top_k": 30, "top_p": 0.9},
    {"presence_penalty": 1, "repetition_penalty": 1.2},
    {"structured_outputs": {"regex": "([a-z]{2,5} ){8}"}},
    {"ignore_eos": True},
]
MALFORMED = [
    lambda body: json.dumps(body)[:-9],
    lambda body: json.dumps([body]),
    lambda body: json.dumps(body | {"temperature": "hot"}),
    lambda body: json.dumps(body | {"logit_bias": {"-3": 1}}),
    lambda body: json.dumps(body | {"structured_outputs": {"regex": "(ab"}}),
    lambda body: json.dumps(body).replace("Note: ", "Note: " + "x y " * 2 * CONTEXT),
]


def well_formed(rng):
    """Prompts share one of a few openings, so the prefix cache is in play."""
    text = (
        "Note: " + f"{rng.choice(WORDS)} " * 8 + " ".join(rng.choices(WORDS, k=rng.randint(1, 12)))
    )
    path, most, talk = rng.choice(PATHS), rng.randint(1, 48), [{"role": "user", "content": text}]
    shared = {
        "max_tokens": most,
        "n": rng.choice([1, 1, 3]),
        "stop": rng.choice([None, ["e", "7"]]),
    }
    body = {
        COMPLETIONS: shared | {"prompt": text, "logprobs": 1},
        CHAT: shared | {"messages": talk},
        RESPONSES: {"input": text, "max_output_tokens": most, "store": False},
        MESSAGES: {"messages": talk, "max_tokens": most},
    }[path]
    return path, body | {
        "seed": rng.getrandbits(32),
        "stream": rng.random() < 0.6,
        **rng.choice(OPTIONS),
    }


def send(server, path, content, *, leave_after=None):
    """The status and the reply. A client that leaves reads that many bytes first."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=300)
    with contextlib.closing(connection):
        connection.request("POST", path, content)
        if leave_after == 0:
            return time.sleep(0.01)
        with connection.getresponse() as reply:
            return reply.status, reply.read(leave_after).decode(errors="replace")


def said(server, path, body):
    """The text, scores and ending of each choice, without ids, times or the cuts between events."""
    status, text = send(server, path, json.dumps(body))
    found = {"status": [status]}

    def add(key, *items):
        found.setdefault(key, []).extend(item for item in items if item is not None)

    for event in read_events(text) if body["stream"] else [json.loads(text)]:
        add("error", event.get("error"))
        for choice in event.get("choices", ()):
            turn = choice.get("delta") or choice.get("message") or {}
            add(("text", choice["index"]), *choice.get("text", turn.get("content") or ""))
            add(("scores", choice["index"]), *(choice["logprobs"] or {}).get("token_logprobs", ()))
            add(("end", choice["index"]), choice["finish_reason"])
        if path == RESPONSES:
            response = event.get("response", event)
            add("streamed", *event.get("delta", ""))
            add("text", *(p["text"] for i in response.get("output", ()) for p in i["content"]))
            add("end", response.get("status"), (response.get("usage") or {}).get("output_tokens"))
        if path == MESSAGES:
            for part in (event.get("delta", event), *event.get("content", ())):
                add("text", *part.get("text", ""))
                add("end", part.get("stop_reason"))
            add("end", event.get("usage", {}).get("output_tokens"))
    return {key: items for key, items in found.items() if items}


def undisturbed(model, kinds):
    """What each request should get, and the bytes of a page."""
    flags = "--max-model-len", CONTEXT, "--kv-cache-memory-bytes", ROOMY_BYTES
    with serve(model, *flags) as server, ThreadPoolExecutor(CLIENTS) as pool:
        replies = list(pool.map(lambda kind: said(server, *kind), kinds))
        pages = int(re.search(r'num_gpu_blocks="(\d+)"', server.http.get("/metrics").text)[1])
    assert all(reply["status"] == [200] and "error" not in reply for reply in replies)
    pairs = zip(kinds, replies, strict=True)
    assert {path for (path, _), reply in pairs if {"text", ("text", 0)} & {*reply}} == {*PATHS}
    return replies, ROOMY_BYTES // pages


def soak(model, requests, kills, seed=0):
    """Returns what it saw, once that has passed every check."""
    rng, outcomes, memory = random.Random(seed), [], []
    kinds = [well_formed(rng) for _ in range(max(40, requests // 10))]
    expected, page_bytes = undisturbed(model, kinds)

    def client(number):
        rng = random.Random(f"{seed} {number}")
        kind, fate = rng.randrange(len(kinds)), rng.random()
        path, body = kinds[kind]
        if fate < 0.1:
            status, _ = send(server, path, rng.choice(MALFORMED)(body))
            outcomes.append("refused" if status == 400 else f"malformed, but got {status}")
        elif fate < 0.2:
            send(server, path, json.dumps(body), leave_after=rng.choice([0, 300 * body["stream"]]))
            outcomes.append("left")
        else:
            reply = said(server, path, body)
            outcomes.append("same" if reply == expected[kind] else f"altered: {body} got {reply}")

    flags = "--max-model-len", CONTEXT, "--kv-cache-memory-bytes", PAGES * page_bytes
    with serve(
        model, *flags, "--max-num-batched-tokens", 128, "--disable-uvicorn-access-log"
    ) as server:
        front = server.process.pid
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(client, number) for number in range(requests)]
            for kill in range(kills):
                due = clients[(kill + 1) * requests // (kills + 1)]
                due.result()
                wait_for(lambda kill=kill: server.log.count("Restarted in") == kill)
                (worker,) = worker_pids(front)
                memory.append((mebibytes(front), mebibytes(worker)))
                resource.prlimit(worker, resource.RLIMIT_CORE, (0, 0))
                os.kill(worker, rng.choice([signal.SIGKILL, signal.SIGSEGV]))
        for each in clients:
            each.result()
        wait_for(lambda: server.log.count("Restarted in") == kills)
        # Going idle, the worker checks that every page and slot is free, and crashes if one is not.
        wait_for(lambda: in_flight(server) == server.metric("num_requests_running") == 0)
        assert said(server, *kinds[0]) == expected[0]
        wait_for(lambda: server.metric("kv_cache_usage_perc") == 0)
        memory.append((mebibytes(front), mebibytes(*worker_pids(front))))
        seen = dict(Counter(outcomes), restarts=restarts(server))
        seen["preemptions"] = server.metric("num_preemptions_total")
        seen["kills in a step"] = kills - server.log.count("none was running")
        assert "Traceback" not in server.log, server.log[-3000:]

    assert {*outcomes} == {"same", "left", "refused"} and len(outcomes) == requests, seen
    assert seen["restarts"] == kills and seen["preemptions"] > 0, seen
    warm = len(memory) // 5 + 1
    for name, sizes in zip(("front", "worker"), zip(*memory, strict=True), strict=True):
        early, late = seen[f"{name} MiB, early and late"] = max(sizes[:warm]), max(sizes[-warm:])
        assert late - early < GROWTH_MIB, seen
    return seen
