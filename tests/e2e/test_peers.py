"""Other people's programs against the server. Each is taken from PATH, or its test is skipped."""

import json
import os
import re
import shutil
import signal
import subprocess
import time

import httpx
import pytest

from stoker.api.web.event_stream import KEEP_ALIVE_SECONDS
from support.commands import ENVIRONMENT, stoker
from support.files import SMOL, downloaded
from support.http.mock_server import silent_port
from support.http.server import serve
from support.processes import children, wait_for

pytestmark = pytest.mark.full


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def test_promtool_minds_only_vllms_names(server):
    server.post("/v1/completions", prompt="a", max_tokens=3)
    done = subprocess.run(
        [program("promtool"), "check", "metrics"],
        input=server.http.get("/metrics").text,
        capture_output=True,
        text=True,
    )
    remarks = (done.stdout + done.stderr).splitlines()
    colon = r"vllm:\w+ metric names should not contain ':'"
    assert server.metric("iteration_tokens_total_count") >= 3
    assert remarks and [each for each in remarks if not re.fullmatch(colon, each)] == []


def test_prometheus_scrapes_a_server_that_has_a_key(tiny, tmp_path):
    command = [program("prometheus"), "--config.file=config.yaml"]
    with serve(tiny, "--api-key", "k") as server:
        server.http.headers["x-api-key"] = "k"
        server.post("/v1/completions", prompt="a", max_tokens=7, ignore_eos=True)
        job = {"job_name": "stoker", "scrape_interval": "1s"}
        job["static_configs"] = [{"targets": [f"127.0.0.1:{server.port}"]}]
        (tmp_path / "config.yaml").write_text(json.dumps({"scrape_configs": [job]}))
        with silent_port() as port:
            address = f"127.0.0.1:{port}"

        def query():
            try:
                url = f"http://{address}/api/v1/query?query=vllm:generation_tokens_total"
                return httpx.get(url, trust_env=False).json()["data"]["result"]
            except (httpx.TransportError, ValueError):  # it is still starting
                return None

        process = subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=tmp_path)
        try:
            (series,) = wait_for(query)
        finally:
            process.kill()
            process.wait()
    assert (series["metric"]["model_name"], series["value"][1]) == ("m", "7")


def test_vllm_bench_counts_what_stoker_bench_counts(tmp_path):
    """The worker is paused for long enough that the streams get keep-alive comments."""
    vllm, model = program("vllm"), downloaded(SMOL)
    with serve(model) as server:
        words = f"""bench serve --port {server.port} --model {model} --served-model-name m
            --dataset-name random --num-prompts 4 --random-input-len 32 --random-output-len 16
            --ignore-eos --save-result --result-filename result.json""".split()
        quiet = ENVIRONMENT | {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
        worker = children(server.process.pid)[0]
        os.kill(worker, signal.SIGSTOP)
        with subprocess.Popen([vllm, *words], cwd=tmp_path, env=quiet) as client:
            try:
                wait_for(
                    lambda: server.http.get("/load").json()["server_load"] or time.sleep(0.5), 300
                )
                time.sleep(2 * KEEP_ALIVE_SECONDS)
            finally:
                os.kill(worker, signal.SIGCONT)
        assert client.returncode == 0
        theirs = json.loads((tmp_path / "result.json").read_text())
        ours = json.loads(stoker(*words, "--json", cwd=tmp_path).stdout)
    for name in ("completed", "failed", "total_input_tokens", "total_output_tokens"):
        assert ours[name] == theirs[name]
