"""The front's budgets as clients meet them, on a server whose budgets and deadlines are small."""

import asyncio
import contextlib
import http.client
import json
import socket

import httpx
import pytest

from stoker.api.dialects.responses.history import gather_history
from stoker.api.dialects.responses.registry import ResponseRegistry
from stoker.api.dialects.responses.request import ResponsesRequest
from stoker.api.dialects.responses.store import StoredResponse
from stoker.api.dialects.tokens.scoring import MAX_GROUP_TOKENS
from stoker.api.web import admission, request_context, upload
from stoker.contract import budget
from stoker.contract.budget import current_account
from support.commands import stoker_with
from support.faults.injection import serve_faulty
from support.http.server import in_flight, send_without_reading
from support.processes import children, command_line, is_running, wait_for

CONTEXT, LIMIT = 2048, 4
SMALL_BUDGETS = {
    admission: {"BODY_BUDGET_BYTES": 1 << 20},
    upload: {"LARGE_BODY_BYTES": 1 << 19, "STALL_SECONDS": 600, "CONTENDED_STALL_SECONDS": 0.5},
    request_context: {"UNREAD_REPLY_SECONDS": 0.5},
    budget: {"LEAST_SHARED_BYTES": 1 << 20},
}
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
SCORE = "/generative_scoring"
SHORT = {"prompt": "a", "max_tokens": 1}
SLOW_GRAMMAR = "start: %json " + json.dumps({"properties": {f"a{n}": {} for n in range(9000)}})
SCORING = {"items": ["b"], "label_token_ids": [1]}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    flags = "--max-model-len", CONTEXT, "--max-num-queued-reqs", LIMIT
    flags += "--kv-cache-memory-bytes", 8 << 20
    command = stoker_with(SMALL_BUDGETS)
    with serve_faulty(tiny, tmp_path_factory.mktemp("faults"), *flags, command=command) as running:
        yield running
        assert "Traceback" not in running.log


def said(text):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1}


def status_of(connection):
    connection.settimeout(60)
    with contextlib.closing(http.client.HTTPResponse(connection)) as reply:
        reply.begin()
        return reply.status


@pytest.mark.parametrize("characters", [8000, 8_400_000])
def test_a_long_text_is_refused_on_every_route(server, characters):
    text = "id=7 ok " * (characters // 8)
    for path, body in {
        COMPLETIONS: {"prompt": text},
        CHAT: said(text),
        "/v1/messages": said(text),
        "/v1/responses": {"input": text},
        SCORE: SCORING | {"query": text},
        f"{CHAT}/render": said(text),
    }.items():
        reply = server.http.post(path, json=body)
        assert reply.status_code == 400, path
        assert f"maximum context length is {CONTEXT} tokens" in reply.text
        assert ("prompt is too long" in reply.text) == (path == "/v1/messages")


def test_too_many_messages_are_refused_before_they_are_rendered(server):
    messages = said("a")["messages"] * (2**17 + 1)
    for path, field in (
        (CHAT, "messages"),
        ("/v1/messages", "messages"),
        ("/v1/responses", "input"),
    ):
        reply = server.http.post(path, json={field: messages})
        assert reply.status_code == 400 and "131073 messages are more than the 131072" in reply.text


def test_many_ids_are_refused_truncated_or_decoded(server):
    ids = list(range(97, 123)) * 4000
    for path, body in {
        COMPLETIONS: {"prompt": [[1], ids]},
        "/inference/v1/generate": {"token_ids": ids, "sampling_params": {}},
        SCORE: SCORING | {"query": [1], "items": [ids]},
    }.items():
        assert f"your prompt has {len(ids)} tokens" in server.http.post(path, json=body).text
    for side, kept in (("left", ids[-5:]), ("right", ids[:5])):
        cut = {"truncate_prompt_tokens": 5, "truncation_side": side}
        assert server.post(f"{COMPLETIONS}/render", prompt=ids, **cut)[0]["token_ids"] == kept
    text = server.post("/detokenize", tokens=ids)["prompt"]
    assert text == bytes(ids).decode() and server.post("/tokenize", prompt=text)["tokens"] == ids


def test_products_of_limits_are_bounded(server):
    made = [{"choices": [{"token_ids": [97] * 20_000}]}]
    for path, body, cause in (
        (COMPLETIONS, {"prompt": [[1] * 2000] * 4, "prompt_logprobs": 20}, "log-probabilities"),
        (COMPLETIONS, {"prompt": [1] * 2000, "n": 1000}, "prompts times n"),
        (f"{COMPLETIONS}/derender", {"generate_responses": made}, "token ids"),
        # The last prompt is at fault too, but the refusal comes before it has been looked at.
        (COMPLETIONS, {"prompt": ["a" * 2000] * 200 + [""]}, "prompts"),
        (f"{COMPLETIONS}/render", {"prompt": ["a" * 2000] * 200}, "prompts"),
        (f"{CHAT}/batch", {"messages": [said("a" * 1900)["messages"]] * 200 + [[]]}, "prompts"),
        (SCORE, SCORING | {"query": "a" * 2000, "items": ["b"] * 500 + [[-1]]}, "items"),
        (f"{COMPLETIONS}/render", {"prompt": ["a"] * 500, "stop": "b" * 4000}, "parameters"),
    ):
        reply = server.http.post(path, json=body)
        assert reply.status_code == 400 and f"{cause}, this request would hold over" in reply.text
    reply = server.http.post(CHAT, json=said("a") | {"stop_token_ids": [1] * (2**20 + 1)})
    assert reply.status_code == 400 and "stop_token_ids has over 1048576" in reply.text


def test_a_stalled_upload_delays_no_small_body_and_gives_way_to_a_large_one(server):
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: test\r\nContent-Length: 60000000\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as stalled:
        stalled.sendall(head.encode() + b" " * 40_000_000)  # more than the sockets hold
        assert server.post(COMPLETIONS, **SHORT, user="a" * 200_000)
        with pytest.raises(BlockingIOError):
            stalled.recv(1, socket.MSG_DONTWAIT)
        assert server.post(COMPLETIONS, **SHORT, user="a" * 2_000_000)
        assert status_of(stalled) == 408


def test_a_reply_that_is_not_read_gives_way_to_a_request_that_waits_for_its_budget(server):
    # Its tables overdraw their budget, and its reply is more than the sockets hold.
    large = {"prompt": [1] * 2000, "prompt_logprobs": 20, "max_tokens": 1}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, 60)) as unread:
        unread.request("POST", COMPLETIONS, json.dumps(large | {"n": 16}))
        reply = unread.getresponse()
        assert reply.status == 200
        assert server.post(COMPLETIONS, **large | {"n": 2})
        with pytest.raises(http.client.IncompleteRead):
            reply.read()


def test_a_long_input_s_items_are_resolved_over_several_turns_of_the_event_loop():
    async def resolve():
        body = ResponsesRequest(input=[{"role": "user", "content": str(n)} for n in range(5000)])
        task = asyncio.create_task(gather_history(ResponseRegistry(), body))
        turns = 0
        while not task.done():
            await asyncio.sleep(0)
            turns += 1
        assert turns >= 5 and task.result().items() == body.input

    asyncio.run(resolve())


def test_preparing_counts_toward_the_429_and_ends_when_its_client_leaves(server):
    def status(path, body):
        return server.http.post(path, json=body).status_code

    # These two hold the whole budget for tables, so the next ones wait for it as they prepare.
    large = {"prompt": [1] * 2000, "prompt_logprobs": 20, "max_tokens": 1}
    with contextlib.ExitStack() as holders, server.faults.held():
        for count in (1, 2):
            holders.enter_context(send_without_reading(server, **large))
            wait_for(lambda count=count: in_flight(server) == count)
        with send_without_reading(server, **large), send_without_reading(server, **large):
            # A later connection is answered after they have been let in.
            assert httpx.get(f"{server.url}/health", trust_env=False).is_success
            wait_for(lambda: status(COMPLETIONS, {"prompt": ""}) == 429)
            assert in_flight(server) == 2
        wait_for(lambda: status(COMPLETIONS, {"prompt": ""}) == 400)
        assert in_flight(server) == 2
    assert server.post(COMPLETIONS, **large)


def test_a_grammar_stops_compiling_when_its_client_leaves(server):
    assert server.post(COMPLETIONS, **SHORT, guided_regex="a")
    (checker,) = (
        pid for pid in children(server.process.pid) if b"grammar_check" in command_line(pid)
    )
    wait_for(lambda: not children(checker))
    with send_without_reading(server, **SHORT, guided_grammar=SLOW_GRAMMAR):
        (quick,) = wait_for(lambda: children(checker))
        (slow,) = wait_for(lambda: set(children(checker)) - {quick})
        assert server.post(COMPLETIONS, **SHORT, guided_regex="b")["choices"][0]["text"] == "b"
        assert is_running(slow)
    wait_for(lambda: not is_running(slow), 5)  # half of the time that it had


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_is_scored_once_for_all_its_choices(server, stream):
    def tables(n):
        body = {"prompt": prompt, "prompt_logprobs": 3, "max_tokens": 2, "n": n}
        before = server.metric("iteration_tokens_total_sum")
        chunks = (
            server.events(COMPLETIONS, **body) if stream else [server.post(COMPLETIONS, **body)]
        )
        assert (
            len(prompt) <= server.metric("iteration_tokens_total_sum") - before < 1.2 * len(prompt)
        )
        found = [choice.get("prompt_logprobs") for chunk in chunks for choice in chunk["choices"]]
        return [each for each in found if each]

    prompt = [n * 7 % 250 + stream for n in range(900)]
    shared, (alone,) = tables(3), tables(1)
    assert shared == [alone] * 3 and alone[0] is None
    assert all(str(token) in table for token, table in zip(prompt[1:], alone[1:], strict=True))


def test_a_long_query_s_items_score_in_several_jobs_as_each_does_alone(server):
    def scores(items):
        body = {"query": [n % 250 for n in range(2000)], "label_token_ids": [1, 2]}
        return [each["score"] for each in server.post(SCORE, **body, items=items)["data"]]

    items = [[n] for n in range(2 + MAX_GROUP_TOKENS // 2001)]
    together = scores(items)
    assert len({*together}) == len(items)
    assert [together[0], together[-1]] == scores(items[:1]) + scores(items[-1:])


@pytest.mark.parametrize("stored_bytes, draws", [(100, False), (100_000, True)])
def test_a_long_stored_conversation_counts_as_part_of_the_body(stored_bytes, draws):
    registry = ResponseRegistry()
    item = json.dumps({"role": "user", "content": "a" * stored_bytes}).encode()
    registry.store.put(StoredResponse({"id": "earlier", "output": []}), [item])
    context = request_context.RequestContext(
        admission.AdmissionControl(max_preparing=1, cache_bytes=0)
    )

    async def continue_it():
        current_account.set(context)
        await gather_history(registry, ResponsesRequest(previous_response_id="earlier"))

    asyncio.run(continue_it())
    assert bool(context.budgets_held()) == draws
    context.end_preparing()
    assert not context.budgets_held()
