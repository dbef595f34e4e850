"""Clients that leave, signals, a worker that dies, and a model that goes wrong."""

import json
import re
import signal
import socket

import pytest
from safetensors.torch import load_file, save_file

from stoker import LLM, SamplingParams
from support import children, copy_model, is_running, serve, wait_for

ENDLESS = {"max_tokens": 30000, "ignore_eos": True}


@pytest.fixture(scope="module")
def narrow_server(tiny):
    with serve(tiny, "--max-num-seqs", "1", "--max_num_batched_tokens=1") as running:
        yield running


def begin(server, path="/v1/completions", **body):
    """Sends a request and reads nothing."""
    content = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", server.port))
    head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(content)}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


def load(server):
    return server.metric("num_requests_running"), server.metric("num_requests_waiting")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["queued", "prefill", "decode"])
def test_a_client_that_leaves_is_aborted(narrow_server, stage, stream):
    server = narrow_server
    aborted = server.metric("request_success_total", "abort")
    made = server.metric("generation_tokens_total")
    prompt = f"{stream}" + "a" * (30000 if stage == "prefill" else 1)
    with begin(server, prompt=prompt, stream=stream, echo=True, logprobs=0, **ENDLESS):
        wait_for(lambda: load(server) == (1, 0))
        if stage == "decode":
            wait_for(lambda: server.metric("generation_tokens_total") > made)
        if stage == "queued":
            talk = [{"role": "user", "content": "a"}]
            with begin(server, "/v1/chat/completions", messages=talk, stream=stream, **ENDLESS):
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


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_worker_ends_with_the_front(tiny, number):
    with serve(tiny) as server:
        assert server.http.get("/health").status_code == 200
        (worker,) = children(server.process.pid)
        server.process.send_signal(number)
        assert server.process.wait(60) == (-number if number == signal.SIGKILL else 0)
        wait_for(lambda: not is_running(worker))
        assert "Traceback" not in server.log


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
