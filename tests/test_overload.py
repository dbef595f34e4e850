"""More work than fits, urgent work, and clients that do not keep up."""

import http.client
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from clients import read_events
from faults import complete, in_flight, serve_faulty
from soak import mebibytes, soak
from stoker import LLM, SamplingParams
from stoker.api.generate.job import BATCH_TOKENS
from stoker.contract.settings import Settings
from support import begin, wait_for, workers, write_hybrid, write_model

LIMIT = 6
TALK = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
ROUTES = {
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": TALK,
    "/v1/messages": TALK,
    "/v1/responses": {"input": "a", "max_output_tokens": 2},
    "/inference/v1/generate": {"token_ids": [1], "sampling_params": {"max_tokens": 2}},
    "/generative_scoring": {"query": "a", "items": ["b"], "label_token_ids": [1]},
}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    flags = "--max-num-queued-reqs", LIMIT, "--max-num-seqs", 1, "--scheduling-policy", "Priority"
    with serve_faulty(tiny, tmp_path_factory.mktemp("faults"), *flags) as running:
        yield running


def test_past_the_limit_every_route_says_429_and_the_queue_is_still_served(server):
    body = {"prompt": "a", "seed": 1}
    assert len(complete(server, body | {"n": LIMIT + 1})) == LIMIT + 1  # as it was idle
    with ThreadPoolExecutor(LIMIT) as pool, server.faults.held():
        queued = [pool.submit(complete, server, body) for _ in range(LIMIT - 1)]
        wait_for(lambda: in_flight(server) == LIMIT - 1)
        assert server.http.post("/v1/completions", json=body | {"n": 2}).status_code == 429
        queued.append(pool.submit(complete, server, body))
        wait_for(lambda: in_flight(server) == LIMIT)
        for path, fields in ROUTES.items():
            for stream in (False, True):
                reply = server.http.post(path, json=fields | {"stream": stream})
                assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
                kind = "rate_limit_error" if path == "/v1/messages" else "RateLimitError"
                assert reply.json()["error"]["type"] == kind
        assert server.http.get("/health").status_code == 200
    assert [each.result() for each in queued] == [complete(server, body)] * LIMIT


@pytest.mark.parametrize("path", ROUTES)
def test_an_urgent_request_passes_an_earlier_one_on_every_route(server, path):
    endless = {"prompt": "a", "max_tokens": 30000, "ignore_eos": True}
    with ThreadPoolExecutor(1) as pool, begin(server, **endless) as first:
        wait_for(lambda: server.metric("num_requests_running") == 1)
        with begin(server, **endless):
            wait_for(lambda: in_flight(server) == 2)
            urgent = pool.submit(server.post, path, **ROUTES[path], priority=-1)
            wait_for(lambda: in_flight(server) == 3)
            first.close()
            assert urgent.result() and in_flight(server) == 1
    wait_for(lambda: in_flight(server) == server.metric("num_requests_running") == 0)
    refused = server.http.post(path, json=ROUTES[path] | {"priority": 2**63})
    assert refused.status_code == 400 and "priority" in refused.text


def test_llm_takes_priorities(tiny):
    with LLM(tiny, scheduling_policy="priority") as llm:
        params = SamplingParams(seed=1)
        ranked, plain = (llm.generate(["a", "b"], params, priority=p) for p in ([1, 0], None))
        assert [each.outputs for each in ranked] == [each.outputs for each in plain]
        for bad in ([1], 1, [0, "high"]):
            with pytest.raises(ValueError, match="priority"):
                llm.generate(["a", "b"], priority=bad)


@pytest.mark.parametrize(
    "name, value",
    [("step_timeout", bad) for bad in (0, -1, float("nan"), float("inf"), "soon", True)]
    + [("scheduling_policy", "random")],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ValueError, match=name.replace("_", "-")):
        Settings(model="", **{name: value})


@pytest.mark.full
def test_a_client_that_stops_reading_delays_nobody_and_catches_up_in_pieces(server):
    most = 4000  # of about 3 kB each, which is more than the sockets hold
    fields = {"logprobs": True, "top_logprobs": 20, "return_tokens_as_token_ids": True, "n": 2}
    fields |= TALK | {"max_tokens": most // 2, "ignore_eos": True, "stream": True}
    with begin(server, "/v1/chat/completions", **fields) as connection:
        wait_for(lambda: in_flight(server))
        assert complete(server, {"prompt": "a"})  # with one slot, that reply is now complete
        reply = http.client.HTTPResponse(connection)
        reply.begin()
        events = read_events(reply.read().decode())
    tables = [event["choices"][0]["logprobs"] for event in events]
    sizes = [len(table["content"]) for table in tables if table]
    assert sum(sizes) == most and max(sizes) == BATCH_TOKENS


@pytest.mark.full
def test_scoring_whole_contexts_at_once_takes_bounded_memory(tmp_path):
    write_model(tmp_path, vocab_size=40_000, max_position_embeddings=512)
    settings = {"max_num_batched_tokens": 2048, "kv_cache_memory_bytes": 129 * 4096}
    others = set(workers(os.getpid()))
    with LLM(tmp_path, **settings) as llm:
        (worker,) = set(workers(os.getpid())) - others
        before = mebibytes(worker, "VmHWM")
        params = SamplingParams(max_tokens=1, prompt_logprobs=20)
        results = llm.generate([[n] * 511 for n in range(4)], params)
        assert [len(each.prompt_logprobs) for each in results] == [511] * 4
        assert mebibytes(worker, "VmHWM") - before < 50  # the step's logits come to 312 MiB


@pytest.mark.parametrize(
    "requests, kills", [(150, 3), pytest.param(5000, 50, marks=pytest.mark.full)]
)
def test_soak(tmp_path, requests, kills):
    write_hybrid(tmp_path, "tiny-qwen3-next")
    soak(tmp_path, requests, kills)
