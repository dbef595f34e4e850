"""Ranks placed by Ray, on a cluster that the tests start."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from stoker.worker.startup.machine import physical_cores
from support.checkpoints.editing import copy_model
from support.faults.injection import IMPATIENT
from support.files import PROGRAMS
from support.http.server import serve
from support.processes import children, is_running, wait_for, worker_pids

RAY = "--distributed-executor-backend", "ray"
BODY = {"prompt": "Once", "max_tokens": 300, "seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def no_cluster():
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:  # short
        loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
        yield os.environ | loopback | {"RAY_TMPDIR": folder, "RAY_ADDRESS": ""}


@pytest.fixture(scope="module")
def cluster(no_cluster):
    command, pipes = [sys.executable, PROGRAMS / "ray_cluster.py"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipes, stdout=pipes, env=no_cluster, text=True) as process:
        address = process.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield no_cluster | {"RAY_ADDRESS": address}, process.pid


def workers_by_node(root):
    """From the cluster's script: its raylets, their actors, and those actors' workers."""
    found = [[w for a in children(node) for w in worker_pids(a)] for node in children(root)]
    return [workers for workers in found if workers]


def refusal(model, env, *flags):
    command = [sys.executable, "-m", "stoker", "serve", model, "--port", "0", *RAY, *flags]
    ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=90)
    assert ended.returncode and "Traceback" not in ended.stderr
    return ended.stderr


@pytest.mark.full
def test_two_nodes_serve_one_model_and_killing_a_rank_changes_no_text(tiny, cluster):
    env, root = cluster
    with serve(tiny, "-tp", "2") as local:
        want = local.post("/v1/completions", **BODY)["choices"]
    with serve(tiny, "-tp", "2", *RAY, env=env) as server, ThreadPoolExecutor() as threads:
        (first,), (second,) = workers_by_node(root)
        reply = threads.submit(server.post, "/v1/completions", **BODY)
        wait_for(lambda: server.metric("generation_tokens_total") > 10)
        os.kill(second, signal.SIGKILL)
        assert not reply.exception(), server.log
        assert reply.result()["choices"] == want
        assert server.log.count("Worker crash") == 1 and "ended by signal 9" in server.log
        assert not is_running(first)
        (first,), (second,) = workers_by_node(root)
    wait_for(lambda: not is_running(first) and not is_running(second))


@pytest.mark.full
def test_a_restart_refuses_an_edit_that_the_nodes_samples_miss(tiny, cluster, tmp_path):
    env, root = cluster
    folder = copy_model(tiny, tmp_path)
    with serve(folder, *RAY, env=env, command=IMPATIENT) as server:
        ((worker,),) = workers_by_node(root)
        (folder / "model.safetensors").touch()  # the samples cover all of so small a file
        os.kill(worker, signal.SIGKILL)
        assert server.process.wait(120) != 0
        assert "has changed since the server started (by its time of modification)" in server.log


@pytest.mark.full
def test_too_few_devices(tiny, cluster):
    assert "4 rank(s) need a CPU each, but the Ray cluster has 2" in refusal(
        tiny, cluster[0], "-tp", "4"
    )


@pytest.mark.full
def test_an_unreachable_cluster(tiny, no_cluster):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        found = refusal(tiny, no_cluster | {"RAY_ADDRESS": address})
    assert f"cannot reach the Ray cluster at '{address}'" in found


def test_with_no_cluster_the_ranks_run_here(monkeypatch, caplog):
    from stoker.engine.replicas import ray_cluster as cluster

    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(cluster.ray, "init", Mock(side_effect=ConnectionError))
    assert cluster.connect() is None and "No Ray cluster is running" in caplog.text


def test_without_ray_the_error_names_the_extra(tiny, tmp_path):
    (tmp_path / "ray.py").write_text("raise ModuleNotFoundError(name='ray')")
    assert "pip install 'stoker[ray]'" in refusal(tiny, os.environ | {"PYTHONPATH": str(tmp_path)})


@pytest.mark.full
def test_replicas_on_one_host_get_cores_of_their_own(tiny, cluster):
    env, root = cluster
    flags = "-dp", "2", "--spec-model", tiny.name  # the nodes have another working folder
    with serve(tiny.name, *flags, *RAY, env=env, cwd=tiny.parent) as server:
        server.post("/v1/completions", prompt="a")
        first, second = (os.sched_getaffinity(pid) for (pid,) in workers_by_node(root))
    assert not first & second or len(physical_cores()) == 1
