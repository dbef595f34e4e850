"""Clients that leave, signals, an idle server, and a model that goes wrong."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from safetensors.torch import load_file, save_file

from stoker import LLM, SamplingParams
from support.checkpoints.editing import copy_model
from support.faults import actions, conditions
from support.faults.injection import Faults, serve_faulty
from support.http.server import Server, complete, in_flight, send_without_reading, serve
from support.processes import children, is_running, read_threads, wait_for

ENDLESS = {"max_tokens": 30000, "ignore_eos": True}


@pytest.fixture(scope="module")
def narrow_server(tiny):
    with serve(tiny, "--max-num-seqs", "1", "--max_num_batched_tokens=1") as running:
        yield running


def load(server):
    return server.metric("num_requests_running"), server.metric("num_requests_waiting")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["queued", "prefill", "decode"])
def test_a_client_that_leaves_is_aborted(narrow_server, stage, stream):
    server = narrow_server
    aborted = server.metric("request_success_total", "abort")
    made = server.metric("generation_tokens_total")
    prompt = f"{stream}" + "a" * (30000 if stage == "prefill" else 1)
    with send_without_reading(
        server, prompt=prompt, stream=stream, echo=True, logprobs=0, **ENDLESS
    ):
        wait_for(lambda: load(server) == (1, 0))
        if stage == "decode":
            wait_for(lambda: server.metric("generation_tokens_total") > made)
        if stage == "queued":
            talk = [{"role": "user", "content": "a"}]
            with send_without_reading(
                server, "/v1/chat/completions", messages=talk, stream=stream, **ENDLESS
            ):
                wait_for(lambda: load(server) == (1, 1))
            wait_for(lambda: load(server) == (1, 0))
    wait_for(lambda: load(server) == (0, 0))
    assert server.metric("request_success_total", "abort") == aborted + 1 + (stage == "queued")
    assert server.metric("kv_cache_usage_perc") == 0
    if stage == "prefill":
        assert server.metric("generation_tokens_total") == made
    assert server.post("/v1/completions", prompt="a", max_tokens=2, ignore_eos=True)["choices"]
    assert "Traceback" not in server.log


def test_the_periodic_log_line_has_vllms_wording(narrow_server):
    narrow_server.post("/v1/completions", prompt="a", max_tokens=2)
    line = (
        r"Engine 000: Avg prompt throughput: [\d.]+ tokens/s, Avg generation throughput: [\d.]+ "
        r"tokens/s, Running: \d+ reqs, Waiting: \d+ reqs, GPU KV cache usage: [\d.]+%, "
        r"Prefix cache hit rate: [\d.]+%\n"
    )
    assert wait_for(lambda: re.search(line, narrow_server.log))


@pytest.mark.parametrize("stage", ["loading", "stopped"])
def test_no_child_outlives_a_killed_front(tiny, tmp_path, stage):
    """Neither worker would ever see its socket close."""
    faults = Faults(tmp_path)
    if stage == "loading":
        faults.at_start(partial(actions.touch_and_hang, path=str(tmp_path / "begun")))
    command = [sys.executable, "-m", "stoker", "serve", tiny, "--port", "0"]
    with (log := tmp_path / "log").open("w") as file:
        front = subprocess.Popen(command, stderr=file, env=os.environ | faults.environment)
    try:
        if stage == "loading":
            wait_for((tmp_path / "begun").exists)
        else:
            server = Server(front, log)
            with contextlib.closing(server.http):
                server.post("/v1/completions", prompt="a", guided_choice=["starts a checker"])
        started = children(front.pid)
        for child in started if stage == "stopped" else ():
            os.kill(child, signal.SIGSTOP)
    finally:
        front.kill()
        front.wait()
    assert len(started) == 1 + (stage == "stopped")
    wait_for(lambda: not any(map(is_running, started)))


def test_a_worker_outlives_the_thread_that_started_it(tiny, caplog):
    with ThreadPoolExecutor(1) as pool:
        llm = pool.submit(LLM, tiny).result()
    with llm:
        assert llm.generate("a") and "crash" not in caplog.text


def refuses_connections(server):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", server.port)) != 0


@pytest.mark.parametrize(
    "number", [pytest.param(signal.SIGINT, marks=pytest.mark.full), signal.SIGTERM]
)
def test_a_signal_drains_even_through_a_crash(tiny, tmp_path, number):
    body = {"prompt": "a", "seed": 1, "max_tokens": 50, "ignore_eos": True}
    with serve_faulty(tiny, tmp_path) as server, ThreadPoolExecutor(2) as pool:
        usual = complete(server, body)
        with server.faults.held():
            replies = [pool.submit(complete, server, body | {"stream": s}) for s in (True, False)]
            wait_for(lambda: in_flight(server) == 2)
            (worker,) = children(server.process.pid)
            for pid in (server.process.pid, worker):  # as a terminal or a service manager does
                os.kill(pid, number)
            wait_for(lambda: refuses_connections(server))
            if number == signal.SIGTERM:
                server.faults.on_step(actions.kill, when=conditions.decoding, once=True)
        assert [reply.result() for reply in replies] == [usual] * 2
        assert server.process.wait(60) == 0
        assert server.log.count("Worker crash") == (number == signal.SIGTERM)
        assert not is_running(worker) and "Traceback" not in server.log


@pytest.mark.parametrize(
    "ending", ["second signal", pytest.param("timeout", marks=pytest.mark.full)]
)
def test_draining_can_be_cut_short(tiny, tmp_path, ending):
    flags = ["--shutdown-timeout", "0.1"] if ending == "timeout" else []
    with serve_faulty(tiny, tmp_path, *flags) as server, server.faults.held():
        (worker,) = children(server.process.pid)
        with send_without_reading(server, prompt="a", stream=True) as connection:
            wait_for(lambda: in_flight(server) == 1)
            server.process.terminate()
            if ending == "second signal":
                wait_for(lambda: refuses_connections(server))
                server.process.terminate()
            assert server.process.wait(60) == (0 if ending == "timeout" else 128 + signal.SIGTERM)
            assert (b"shutting down" in connection.makefile("rb").read()) == (ending == "timeout")
        assert not is_running(worker) and "Traceback" not in server.log


def test_an_idle_server_sleeps_and_logged_its_phases(narrow_server):
    def cpu_seconds(pid):
        return sum(int(text.split()[0]) for text in read_threads(pid, "schedstat")) / 1e9

    narrow_server.post("/v1/completions", prompt="a", max_tokens=2)
    everyone = [narrow_server.process.pid, *children(narrow_server.process.pid)]
    time.sleep(0.2)
    before = sum(map(cpu_seconds, everyone))
    time.sleep(1)
    assert sum(map(cpu_seconds, everyone)) - before < 0.05
    assert re.search(r"checks [\d.]+ s, weights [\d.]+ s, warm-up [\d.]+ s", narrow_server.log)


@pytest.fixture
def poisoned(tiny, tmp_path):
    """The tiny model, but an exclamation mark embeds as NaN."""
    folder = copy_model(tiny, tmp_path)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][ord("!")] = float("nan")
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("prompt_logprobs", [None, 1])
def test_nan_ends_one_request_and_spoils_no_other(tiny, poisoned, prompt_logprobs):
    prefix = "a shared beginning, then "
    prompts = [
        prefix + "one",
        prefix + "bad!" + "x" * 30,
        prefix + "bad!" + "x" * 40,
        prefix + "two",
    ]
    params = SamplingParams(seed=1, allowed_token_ids=list(b"abc"), prompt_logprobs=prompt_logprobs)
    with LLM(tiny) as healthy, LLM(poisoned) as broken:
        want = healthy.generate(prompts, params)
        for _ in range(2):
            got = broken.generate(prompts, params)
            assert [r.outputs[0].finish_reason for r in got] == [
                "length",
                "error",
                "error",
                "length",
            ]
            assert [got[0].outputs, got[3].outputs] == [want[0].outputs, want[3].outputs]
            assert got[1].num_cached_tokens <= 16
