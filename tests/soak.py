"""Mixed traffic on loopback, with a small cache and a worker that keeps being killed.

    python tests/soak.py [--model MODEL] [--requests 5000] [--kills 50]

Every well-formed reply must equal an undisturbed server's. Without --model, it makes a tiny hybrid.
Then the heavy inputs of benchmarks/heavy.py go to a model of their own, among the same traffic.
"""

import argparse
import contextlib
import http.client
import json
import os
import random
import re
import resource
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from clients import read_events
from faults import in_flight, restarts
from stoker.contract.files import allow_many_files
from support import ROOT, serve, wait_for, workers, write_hybrid

sys.path.append(str(ROOT / "benchmarks"))
import heavy
import heavy_model

CLIENTS = 24
CONTEXT = 256
PAGES = 40  # two and a half contexts
ROOMY_BYTES = 1 << 28
GROWTH_MIB = 8  # that still counts as flat
HEAVY_AT_ONCE = 2
HEAVY_KEPT_MIB = 100  # that the front may hold after all the heavy inputs
COMPLETIONS, CHAT, RESPONSES, MESSAGES = PATHS = (
    *("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"),
)
WORDS = "coal steam valve gauge piston boiler ash shovel".split()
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


def mebibytes(pid, field="VmRSS"):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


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
                (worker,) = workers(front)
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
        memory.append((mebibytes(front), mebibytes(*workers(front))))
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


def soak_heavy(inputs, seed=0):
    """Sends each input among well-formed requests, and kills the worker once for each."""
    rng, seen = random.Random(seed), Counter()
    kinds = [well_formed(rng) for _ in range(20)]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        heavy_model.write_model(folder)
        command = sys.executable, *heavy.WITH_SLOW_RESOLVER
        server = stack.enter_context(serve(folder, *heavy_model.FLAGS, command=command))
        pool = stack.enter_context(ThreadPoolExecutor(HEAVY_AT_ONCE))
        front, expected = server.process.pid, [said(server, *kind) for kind in kinds]
        assert all(reply["status"] == [200] and "error" not in reply for reply in expected)
        rest = mebibytes(front)

        def compare():
            kind = rng.randrange(len(kinds))
            assert said(server, *kinds[kind]) == expected[kind], kinds[kind]
            seen["same beside heavy inputs"] += 1

        for kills, (name, send_one, outcomes) in enumerate(inputs, 1):
            numbers = rng.sample(range(8), HEAVY_AT_ONCE)
            sent = [pool.submit(send_one, server.port, number) for number in numbers]
            for _ in range(rng.randint(1, 5)):
                compare()
            os.kill(*workers(front), signal.SIGKILL)
            wait_for(lambda kills=kills: server.log.count("Restarted in") == kills)
            while wait(sent, 0.1).not_done:
                compare()
            replies = [each.result() for each in sent]
            assert {*replies} <= outcomes, (name, replies)
            seen["heavy inputs"] += len(replies)
        wait_for(lambda: in_flight(server) == server.metric("kv_cache_usage_perc") == 0)
        wait_for(lambda: mebibytes(front) - rest < HEAVY_KEPT_MIB)
        assert restarts(server) == len(inputs) and "Traceback" not in server.log, server.log[-3000:]
        return {**seen, "front MiB, before and after them": (rest, mebibytes(front))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    for name, default in (("requests", 5000), ("kills", 50), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not args.model:
            write_hybrid(Path(folder), "tiny-qwen3-next")
        for name, value in soak(args.model or folder, args.requests, args.kills, args.seed).items():
            print(f"{name}: {value}")
    allow_many_files()
    for name, value in soak_heavy(heavy.INPUTS, args.seed).items():
        print(f"{name}: {value}")
