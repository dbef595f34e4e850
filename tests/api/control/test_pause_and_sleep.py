"""Pause, sleep, abort and the cache's reset, over HTTP."""

import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.http.bodies import ASK, CHAT, MESSAGES, RESPONSES
from support.http.server import complete, in_flight, restarts, serve
from support.marks import full
from support.processes import wait_for, worker_pids

SHORT = {"prompt": "Once upon a time, in a small town", "max_tokens": 8, "seed": 1, "logprobs": 0}
LONG = SHORT | {"max_tokens": 1000, "ignore_eos": True, "n": 2}
ENDLESS = SHORT | {"max_tokens": 30000, "ignore_eos": True}
DEV_MODE = os.environ | {"VLLM_SERVER_DEV_MODE": "1"}


@pytest.fixture(scope="module")
def shared_server(tiny):
    with serve(tiny, "--enable-sleep-mode", env=DEV_MODE) as running:
        running.short, running.long = complete(running, SHORT), complete(running, LONG)
        yield running


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.post("/abort_requests")
    shared_server.post("/wake_up")


@pytest.fixture
def pool(server):
    with ThreadPoolExecutor() as threads:
        yield threads
        server.post("/pause")


def start(pool, server, body):
    """Returns the future of a completion that has its first tokens."""
    earlier = server.metric("generation_tokens_total")
    future = pool.submit(complete, server, body)
    wait_for(lambda: server.metric("generation_tokens_total") > earlier)
    return future


def state(server):
    paths = ("is_sleeping", "is_paused")
    sleeps, is_paused = (server.http.get(f"/{path}").json()[path] for path in paths)
    names = ("awake", "weights_offloaded", "discard_all")
    gauges = [name for name in names if server.metric("engine_sleep_state", f'"{name}"')]
    return sleeps, is_paused, gauges


def kill_a_worker(server):
    earlier = restarts(server)
    os.kill(worker_pids(server.process.pid)[-1], signal.SIGKILL)
    wait_for(lambda: restarts(server) > earlier)


def cached_tokens(server):
    usage = server.post("/v1/completions", **SHORT)["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(
    ("level", "gauges"), [(0, []), (1, ["weights_offloaded"]), (2, ["discard_all"])]
)
def test_sleep_refuses_requests_and_waking_gives_the_same_bits(server, level, gauges):
    cached_tokens(server)
    assert server.post(f"/sleep?level={level}") == {"status": "sleeping", "level": level}
    assert state(server) == (True, True, gauges)
    for path in (CHAT, RESPONSES, MESSAGES):
        for stream in (False, True):
            reply = server.http.post(path, json=ASK[path] | {"stream": stream})
            assert (reply.status_code, "is asleep" in reply.text) == (503, True)
    assert server.http.get("/health").status_code == 200
    assert server.post("/tokenize", prompt="a")["count"] == 1
    if level:
        assert server.post("/reset_prefix_cache") == {"success": True}

    assert server.post("/wake_up") == {"status": "awake", "tags": None}
    assert state(server) == (False, False, ["awake"])
    assert cached_tokens(server) == (0 if level else 32)
    assert complete(server, SHORT) == server.short


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("tags", [("weights", "kv_cache"), ("kv_cache", "weights")])
def test_it_is_awake_only_once_both_tags_are(server, level, tags):
    server.post(f"/sleep?level={level}")
    for tag in (tags[0], "scheduling", tags[0]):
        assert server.post(f"/wake_up?tags={tag}") == {"status": "sleeping", "tags": [tag]}
        assert complete(server, SHORT | {"stream": False})["code"] == 503
    refused = server.http.post("/resume")
    assert (refused.status_code, f"its {tags[1]} first" in refused.text) == (409, True)
    assert server.post(f"/wake_up?tags={tags[1]}")["status"] == "awake"
    assert complete(server, SHORT) == server.short


@pytest.mark.parametrize(
    ("path", "param"),
    [
        ("/sleep?level=3", "level"),
        ("/sleep?level=deep", "level"),
        ("/sleep?mode=later", "mode"),
        ("/pause?mode=", "mode"),
        ("/pause?clear_cache=perhaps", "clear_cache"),
        ("/wake_up?tags=weights&tags=cache", "tags"),
        ("/reset_prefix_cache?reset_external=2", "reset_external"),
    ],
)
def test_a_bad_query_is_named_and_changes_nothing(server, path, param):
    error = server.http.post(path).json()["error"]
    assert (error["code"], error["param"]) == (400, param)
    assert state(server) == (False, False, ["awake"])


@pytest.mark.parametrize("stream", [False, True])
def test_a_pause_aborts_with_the_reply_so_far(server, pool, stream):
    running = start(pool, server, ENDLESS | {"stream": stream})
    assert server.post("/pause") == {"status": "paused"}
    reply = running.result()[0]
    assert reply["end"] == ("abort", None)
    assert reply["ids"][:1000] == server.long[0]["ids"][: len(reply["ids"])]
    assert state(server) == (False, True, ["awake"])
    assert "is paused" in complete(server, SHORT | {"stream": False})["message"]
    assert server.post("/resume") == {"status": "resumed"}
    assert complete(server, SHORT) == server.short


def test_a_dialect_without_the_finish_reason_gets_an_error(server, pool):
    body = ASK[MESSAGES] | {"max_tokens": 30000, "ignore_eos": True}
    running = pool.submit(server.http.post, MESSAGES, json=body)
    wait_for(lambda: in_flight(server))
    server.post("/pause")
    assert running.result().status_code == 503


@pytest.mark.parametrize("path", ["/pause", full("/sleep")])
def test_the_mode_wait_lets_requests_finish(server, pool, path):
    running = start(pool, server, LONG)
    server.post(f"{path}?mode=wait")
    assert in_flight(server) == 0
    assert running.result() == server.long


@pytest.mark.parametrize(
    "path",
    [
        "/pause?mode=keep",
        full("/pause?mode=keep&clear_cache=False"),
        full("/sleep?level=2&mode=keep"),
    ],
)
def test_kept_requests_stand_still_and_end_with_the_same_bits(server, pool, path):
    running = start(pool, server, LONG)
    server.post(path)
    num_tokens = server.metric("generation_tokens_total")
    late = pool.submit(complete, server, SHORT | {"stream": False})
    if "sleep" in path:
        assert late.result()["code"] == 503
    else:
        wait_for(lambda: in_flight(server) == 2)
    assert server.metric("generation_tokens_total") == num_tokens
    assert not running.done()
    server.post("/wake_up" if "sleep" in path else "/resume")
    assert running.result() == server.long
    assert "sleep" in path or late.result() == server.short


def test_a_pause_clears_the_cache_unless_told_not_to(server):
    cached_tokens(server)
    for query, expected in (("clear_cache=false", 32), ("", 0)):
        server.post(f"/pause?{query}")
        server.post("/resume")
        assert cached_tokens(server) == expected


def test_running_requests_fail_a_reset_unless_they_are_reset_too(server, pool):
    cached_tokens(server)
    running = start(pool, server, LONG)
    assert server.post("/reset_prefix_cache") == {"success": False}
    assert server.post("/reset_prefix_cache?reset_running_requests=1") == {"success": True}
    assert cached_tokens(server) == 0
    assert running.result() == server.long


def test_requests_are_aborted_by_id_or_all_at_once(server, pool):
    futures = [pool.submit(complete, server, ENDLESS | {"request_id": name}) for name in "abcd"]
    wait_for(lambda: in_flight(server) == 4)
    assert server.post("/abort_requests", request_ids=["e"])["aborted"] == 0
    assert server.http.post("/abort_requests", json={"request_ids": "a"}).status_code == 400
    reply = server.post("/abort_requests", request_ids=["a", "cmpl-b", "cmpl-c-0"])
    assert (reply, in_flight(server)) == ({"status": "aborted", "aborted": 3}, 1)
    assert server.http.post("/abort_requests").json()["aborted"] == 1
    assert [future.result()[0]["end"][0] for future in futures] == ["abort"] * 4
    assert complete(server, SHORT) == server.short


def test_a_sleep_and_its_kept_requests_outlast_a_crash(server, pool):
    running = start(pool, server, LONG)
    server.post("/sleep?level=2&mode=keep")
    kill_a_worker(server)
    assert server.post("/wake_up?tags=weights")["status"] == "sleeping"
    assert state(server) == (True, True, ["discard_all"])
    assert not running.done()
    server.post("/wake_up?tags=kv_cache")
    assert running.result() == server.long


@pytest.mark.full
def test_level_2_stays_asleep_while_its_files_have_changed(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    weights = folder / "model.safetensors"
    with serve(folder, "--enable-control-routes") as server:
        before = complete(server, SHORT)
        server.post("/sleep?level=2")
        weights.rename(tmp_path / "away")
        weights.write_bytes((tmp_path / "away").read_bytes()[:-64] + bytes(64))
        refused = server.http.post("/wake_up")
        assert (refused.status_code, "cannot be loaded again" in refused.text) == (500, True)
        assert state(server) == (True, True, ["discard_all"])
        (tmp_path / "away").rename(weights)
        server.post("/wake_up")
        assert complete(server, SHORT) == before


@pytest.mark.full
@pytest.mark.parametrize(
    "flags",
    [
        ["-tp", "2"],
        ["-pp", "2", "--speculative-config", '{"method": "ngram"}'],
        ["-dp", "2", "--step-timeout", "2"],
    ],
    ids=["tensor", "pipeline", "replicas"],
)
def test_ranks_and_replicas_sleep_together(tiny, flags):
    body = LONG | {"max_tokens": 300}
    with serve(tiny, "--enable-control-routes", *flags) as server, ThreadPoolExecutor() as pool:
        expected = complete(server, body)
        for level in (1, 2):
            running = start(pool, server, body)
            server.post(f"/sleep?level={level}&mode=keep")
            if level == 2:
                kill_a_worker(server)
            server.post("/wake_up")
            assert running.result() == expected
        assert restarts(server) == 1


@pytest.mark.full
def test_held_requests_are_no_hang_and_a_new_replica_sleeps_too(tiny):
    flags = ["--enable-control-routes", "--step-timeout", "2"]
    with serve(tiny, *flags) as server, ThreadPoolExecutor() as pool:
        running = start(pool, server, LONG)
        server.post("/sleep?level=2&mode=keep")
        server.post("/scale_elastic_ep", new_data_parallel_size=2)
        time.sleep(2.5)
        assert (restarts(server), running.done()) == (0, False)
        server.post("/wake_up")
        again = [pool.submit(complete, server, LONG) for _ in range(2)]
        assert [each.result() for each in again] == [running.result()] * 2


@pytest.mark.full
def test_a_shutdown_does_not_wait_for_kept_requests(tiny):
    with serve(tiny, "--enable-control-routes") as server, ThreadPoolExecutor() as pool:
        running = start(pool, server, ENDLESS)
        server.post("/pause?mode=keep")
        server.process.terminate()
        assert "shutting down" in running.result()["message"]
        assert server.process.wait(30) == 0


@pytest.mark.full
def test_a_gpus_worker_that_dies_in_sleep_is_replaced_only_on_waking(tiny):
    flags = ["--backend", "triton", "--skip-kernel-check", "--max-model-len", "32"]
    body = {"prompt": "Hi", "max_tokens": 2, "seed": 0, "logprobs": 0}
    with serve(tiny, "--enable-control-routes", *flags) as server:
        before = complete(server, body)
        server.post("/sleep")
        os.kill(worker_pids(server.process.pid)[0], signal.SIGKILL)
        wait_for(lambda: "restarting" in server.log)
        time.sleep(1)
        assert not worker_pids(server.process.pid)
        server.post("/wake_up")
        assert complete(server, body) == before
