"""More work than fits, urgent work, and clients that do not keep up."""

import http.client
from concurrent.futures import ThreadPoolExecutor

import pytest

from stoker.api.generate.generation import MAX_BATCH_TOKENS
from support.faults.injection import serve_faulty
from support.http.sdks import read_events
from support.http.server import complete, in_flight, send_without_reading
from support.processes import wait_for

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
    with ThreadPoolExecutor(1) as pool, send_without_reading(server, **endless) as first:
        wait_for(lambda: server.metric("num_requests_running") == 1)
        with send_without_reading(server, **endless):
            wait_for(lambda: in_flight(server) == 2)
            urgent = pool.submit(server.post, path, **ROUTES[path], priority=-1)
            wait_for(lambda: in_flight(server) == 3)
            first.close()
            assert urgent.result() and in_flight(server) == 1
    wait_for(lambda: in_flight(server) == server.metric("num_requests_running") == 0)
    refused = server.http.post(path, json=ROUTES[path] | {"priority": 2**63})
    assert refused.status_code == 400 and "priority" in refused.text


@pytest.mark.full
def test_a_client_that_stops_reading_delays_nobody_and_catches_up_in_pieces(server):
    most = 4000  # of about 3 kB each, which is more than the sockets hold
    fields = {"logprobs": True, "top_logprobs": 20, "return_tokens_as_token_ids": True, "n": 2}
    fields |= TALK | {"max_tokens": most // 2, "ignore_eos": True, "stream": True}
    with send_without_reading(server, "/v1/chat/completions", **fields) as connection:
        wait_for(lambda: in_flight(server))
        assert complete(server, {"prompt": "a"})  # with one slot, that reply is now complete
        reply = http.client.HTTPResponse(connection)
        reply.begin()
        events = read_events(reply.read().decode())
    tables = [event["choices"][0]["logprobs"] for event in events]
    sizes = [len(table["content"]) for table in tables if table]
    assert sum(sizes) == most and max(sizes) == MAX_BATCH_TOKENS
