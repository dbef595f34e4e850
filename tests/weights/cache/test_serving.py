"""The weight cache with real worker processes: ranks, replicas, crashes, sleep and updates."""

import fcntl
import os
import signal
import subprocess
import sys

import pytest

from stoker import LLM
from stoker.weights.cache.folder import UNFINISHED, WEIGHTS_FILE
from support.checkpoints.peft_adapters import request_for, served_logprobs, write_adapter
from support.http.server import restarts, serve
from support.processes import wait_for, worker_pids
from support.updates import bits, perturbed, save_like, served_bits, stored_tensors
from support.weight_cache import Started, entries, mapped_entries, write_moe


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return write_moe(tmp_path_factory.mktemp("moe"))


def kill_a_worker(server):
    earlier = restarts(server)
    os.kill(worker_pids(server.process.pid)[0], signal.SIGKILL)
    wait_for(lambda: restarts(server) > earlier)


def contents(cache):
    return {file: file.read_bytes() for entry in entries(cache) for file in entry.iterdir()}


SCRIPT = """
import sys
from stoker import LLM
from stoker.engine.replicas import fleet

fleet.WEIGHT_CACHE_SECONDS = fleet.QUIET_CLOSING_SECONDS = 0
fleet.SLOW_DISK_BYTES_PER_SECOND = 1000
llm = LLM(sys.argv[1], weight_cache_dir=sys.argv[2], max_model_len=128)
"""


@pytest.mark.parametrize("is_interrupted", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_script_waits_as_long_as_its_weights_take(moe, tmp_path, is_interrupted):
    Started(moe, tmp_path)
    (entry,) = entries(tmp_path)
    unfinished = entry.rename(entry.with_suffix(UNFINISHED))
    command = [sys.executable, "-c", SCRIPT, moe, tmp_path]
    with (unfinished / WEIGHTS_FILE).open("rb") as other_writer:
        fcntl.flock(other_writer, fcntl.LOCK_EX)
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as script:
            assert any("Waiting for the weight cache" in line for line in script.stderr)
            if is_interrupted:
                script.send_signal(signal.SIGINT)
            else:
                other_writer.close()
            script.communicate(timeout=60)
    assert entries(tmp_path) == [unfinished if is_interrupted else entry]


@pytest.mark.full
def test_an_entry_that_is_truncated_under_a_server_costs_a_restart(moe, tmp_path):
    Started(moe, tmp_path)
    with serve(moe, "--weight-cache-dir", tmp_path) as server:
        want = served_bits(server)
        os.truncate(entries(tmp_path)[0] / WEIGHTS_FILE, 0)
        assert served_bits(server) == want and restarts(server) == 1
        wait_for(lambda: "Weight cache: wrote" in server.log)


@pytest.mark.full
def test_a_restart_maps_the_cache_until_an_update_replaces_the_weights(moe, tmp_path):
    cache = tmp_path / "stoker" / "weights"
    updated = save_like(moe, tmp_path / "updated", perturbed(stored_tensors(moe), seed=1))
    flags = ["--enable-control-routes", "--allowed-control-folders", tmp_path]
    env = os.environ | {"STOKER_NO_WEIGHT_CACHE": "", "XDG_CACHE_HOME": str(tmp_path)}
    with serve(moe, *flags, env=env) as server:
        old = served_bits(server)
        wait_for(lambda: "Weight cache: wrote" in server.log)
        written = contents(cache)
        kill_a_worker(server)
        assert served_bits(server) == old and "Weight cache: mapped" in server.log
        assert mapped_entries(cache, *worker_pids(server.process.pid))

        kwargs = {"weights_path": str(updated)}
        server.post("/collective_rpc", method="reload_weights", kwargs=kwargs)
        new = served_bits(server)
        assert new != old and not mapped_entries(cache, *worker_pids(server.process.pid))
        server.post("/sleep?level=2")
        server.post("/wake_up")
        assert served_bits(server) == new
        kill_a_worker(server)
        assert served_bits(server) == new and server.log.count("Weight cache: ") == 3
    assert contents(cache) == written


@pytest.mark.full
@pytest.mark.parametrize(
    "layout",
    [
        {"tensor_parallel_size": 2},
        {"tensor_parallel_size": 2, "enable_expert_parallel": True},
        {"pipeline_parallel_size": 2},
    ],
)
def test_each_rank_has_an_entry_which_closing_waits_for(moe, tmp_path, layout):
    with LLM(moe, weight_cache_dir=tmp_path, **layout) as llm:
        want = bits(llm)
    assert [entry.suffix for entry in entries(tmp_path)] == ["", ""]
    with serve(moe, f"--weight-cache-dir={tmp_path}", *as_flags(layout)) as server:
        assert served_bits(server) == want and server.log.count("Weight cache: mapped") == 2


def as_flags(settings):
    words = (f"--{name.replace('_', '-')}={value}" for name, value in settings.items())
    return [word.removesuffix("=True") for word in words]


@pytest.mark.full
def test_replicas_write_one_entry_and_share_it(moe, tmp_path):
    with LLM(moe, weight_cache_dir=tmp_path, data_parallel_size=2) as llm:
        want = bits(llm)
    (entry,) = entries(tmp_path)
    with serve(moe, "--weight-cache-dir", tmp_path, "-dp", 2) as server:
        pids = worker_pids(server.process.pid)
        assert [mapped_entries(tmp_path, pid) for pid in pids] == [{entry}, {entry}]
        assert served_bits(server) == want


@pytest.mark.full
def test_an_adapter_works_on_a_mapped_base(tiny, tmp_path):
    write_adapter(tmp_path / "adapter", tiny, use_dora=True)
    results = []
    for _ in range(2):
        with LLM(tiny, weight_cache_dir=tmp_path / "cache", enable_lora=True) as llm:
            results.append(list(served_logprobs(llm, request_for(tmp_path / "adapter"))))
    assert results[0] == results[1] and len(entries(tmp_path / "cache")) == 1
