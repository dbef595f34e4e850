"""Weight updates over HTTP, from a folder and by a trainer's broadcasts over Gloo."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from stoker import LLM
from support.http.server import complete, in_flight, serve
from support.processes import wait_for, worker_pids
from support.updates import (
    PROMPT,
    Trainer,
    bits,
    packed_aligned,
    packed_whole,
    perturbed,
    save_like,
    served_bits,
    stored_tensors,
    update_info,
)

NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def policy(tiny, tmp_path_factory):
    """A server, with two sets of weights and the replies that each gives."""
    root = tmp_path_factory.mktemp("updates")
    first = stored_tensors(tiny)
    second = perturbed(first, seed=1)
    folders = save_like(tiny, root / "first", {}), save_like(tiny, root / "second", second)
    with LLM(folders[1], max_model_len=4096) as fresh:
        second_bits = bits(fresh)
    flags = ["--enable-control-routes", "--allowed-control-folders", root, "--max-model-len", 4096]
    config = f'{{"backend": "nccl", "staging_dir": "{root}/staging"}}'
    with serve(tiny, *flags, "--weight-transfer-config", config) as server:
        server.root, server.folders, server.tensors = root, folders, (first, second)
        server.bits = served_bits(server), second_bits
        yield server


def load(server, index):
    server.post("/update_weights", weight_dir=str(server.folders[index]))


def error_of(reply, status):
    assert reply.status_code == status, reply.text
    return reply.json()["error"]["message"]


def test_a_folder_is_loaded_by_either_route(policy):
    assert policy.bits[0] != policy.bits[1]
    policy.post("/update_weights", weight_dir=str(policy.folders[1]), weight_version=3)
    assert served_bits(policy) == policy.bits[1]
    assert policy.http.get("/weight_info").json() == {"weight_version": "3"}
    kwargs = {"weights_path": str(policy.folders[0])}
    reply = policy.post("/collective_rpc", method="reload_weights", kwargs=kwargs)
    assert reply == {"results": [None]}
    assert served_bits(policy) == policy.bits[0]


@pytest.mark.full
def test_a_kept_request_goes_on_with_the_new_weights(policy):
    load(policy, 0)
    body = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True, "stream": False, "logprobs": 0}
    generated = policy.metric("generation_tokens_total")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(complete, policy, body | {"max_tokens": 2000})
        wait_for(lambda: policy.metric("generation_tokens_total") > generated)
        policy.post("/pause?mode=keep&clear_cache=false")
        num_old = int(policy.metric("generation_tokens_total") - generated)
        load(policy, 1)
        assert in_flight(policy) == 1
        policy.post("/resume")
    whole = running.result()[0]
    rest = complete(policy, body | {"prompt": PROMPT + whole["ids"][:num_old], "max_tokens": 8})[0]
    assert whole["scores"][num_old : num_old + 8] == rest["scores"]


def test_an_update_during_sleep_is_what_wakes_up(policy):
    load(policy, 0)
    policy.post("/sleep?level=2")
    policy.post("/wake_up?tags=weights")
    load(policy, 1)
    policy.post("/wake_up?tags=kv_cache")
    assert served_bits(policy) == policy.bits[1]


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/update_weights", {}, 400, "either weight_dir or update_info"),
        ("/update_weights", {"update_info": {"ipc_handles_pickled": "gAQu"}}, 400, "unpickling"),
        ("/update_weights", {"update_info": {"shapes": [[-1]]}}, 400, "Invalid update_info"),
        ("/update_weights", {"update_info": {"names": []}}, 409, "init_weight_transfer_engine"),
        ("/finish_weight_update", {}, 409, "Call start_weight_update first"),
        ("/init_weight_transfer_engine", {"init_info": {"world_size": 1}}, 400, "at least 2"),
        ("/init_weight_transfer_engine", {"init_info": {"world_size": 2}}, 400, "master_address"),
        ("/collective_rpc", {"method": "__init__"}, 400, "Its methods are reload_weights"),
        ("/collective_rpc", {"method": "reload_weights", "kwargs": {"x": 1}}, 400, "'x'"),
    ],
)
def test_a_bad_request_says_what_is_wrong(policy, path, body, status, message):
    policy.post("/shutdown_weight_transfer_engine")
    assert message in error_of(policy.http.post(path, json=body), status)


def test_only_allowed_folders_are_read(policy, tiny):
    rpc = {"method": "reload_weights", "args": [None, str(tiny)]}
    for path, body in (("/update_weights", {"weight_dir": str(tiny)}), ("/collective_rpc", rpc)):
        assert "--allowed-control-folders" in error_of(policy.http.post(path, json=body), 403)


def test_server_info_has_what_trl_reads(policy):
    config = policy.http.get("/server_info?config_format=json").json()["vllm_config"]
    model = config["model_config"]
    assert (model["dtype"], model["quantization"]) == ("torch.bfloat16", None)
    assert model["logprobs_mode"] == "raw_logprobs"
    assert (config["lora_config"], config["parallel_config"]["data_parallel_size"]) == (None, 1)


def test_broadcasts_update_all_or_nothing(policy):
    load(policy, 0)
    first, second = policy.tensors
    info = update_info(second)
    trainer = Trainer(policy)
    trainer.update(info, second.values(), weight_version="broadcast")
    assert served_bits(policy) == policy.bits[1]
    assert policy.http.get("/weight_info").json() == {"weight_version": "broadcast"}

    # A refused part spoils the whole update, and leaves the group usable.
    policy.post("/start_weight_update")
    assert trainer.send(info, first.values()).status_code == 200
    wrong = {NORM: torch.ones(3)}
    assert "has the shape [3]" in error_of(trainer.send(update_info(wrong), wrong.values()), 400)
    assert "has the shape [3]" in error_of(policy.http.post("/finish_weight_update"), 409)
    assert served_bits(policy) == policy.bits[1]

    # The group outlasts a worker too.
    os.kill(*worker_pids(policy.process.pid), signal.SIGKILL)
    assert served_bits(policy) == policy.bits[1]
    packing = {"packed": True, "packed_buffer_size_bytes": 9000}
    trainer.update(info | packing, packed_whole(first, 9000))
    assert served_bits(policy) == policy.bits[0]

    policy.post("/start_weight_update")
    reply = trainer.send(info, list(second.values())[:4], then_die=True)
    assert "changed nothing: the broadcast failed" in error_of(reply, 500)
    assert "given up" in error_of(policy.http.post("/finish_weight_update"), 409)
    assert served_bits(policy) == policy.bits[0]


@pytest.mark.full
def test_a_packed_update_may_reuse_the_last_names(policy):
    trainer = Trainer(policy, packed=True, packed_buffer_size_bytes=4000)
    for index, info in ((1, update_info(policy.tensors[1])), (0, {})):
        trainer.update(info, packed_aligned(policy.tensors[index], 4000))
        assert served_bits(policy) == policy.bits[index]


@pytest.mark.full
def test_a_trainer_before_vllm_0_35_packs_whole_tensors_though_it_says_the_same(policy, tiny):
    tensors = policy.tensors[1]
    flags = ["--weight-transfer-config.packing", "whole", "--max-model-len", 4096]
    with serve(tiny, "--enable-control-routes", *flags) as server:
        trainer = Trainer(server, packed=True, packed_buffer_size_bytes=4000)
        trainer.update(update_info(tensors), packed_whole(tensors, 4000))
        assert served_bits(server) == policy.bits[1]


@pytest.mark.full
def test_a_silent_trainer_is_given_up_on_time(tiny, tmp_path):
    config = f'{{"timeout": 4, "staging_dir": "{tmp_path}"}}'
    with serve(tiny, "--enable-control-routes", "--weight-transfer-config", config) as server:
        before = served_bits(server)
        tensors = perturbed(stored_tensors(tiny), seed=1)
        trainer = Trainer(server)
        server.post("/start_weight_update")
        assert trainer.send(update_info(tensors), tensors.values()).status_code == 200
        wait_for(lambda: not list(tmp_path.rglob("received-*")))
        assert "silent for 4 s" in error_of(server.http.post("/finish_weight_update"), 409)
        server.post("/start_weight_update")
        assert "the broadcast failed" in error_of(trainer.send(update_info(tensors), []), 500)
        assert served_bits(server) == before


@pytest.mark.full
@pytest.mark.parametrize("layout", ["-tp", "-pp", "-dp"])
def test_every_rank_and_replica_is_updated(tiny, tmp_path, layout):
    tensors = perturbed(stored_tensors(tiny), seed=1)
    with serve(save_like(tiny, tmp_path / "new", tensors), layout, 2) as fresh:
        expected = served_bits(fresh)
    flags = ["--enable-control-routes", "--weight-transfer-config.staging_dir", tmp_path]
    with serve(tiny, layout, 2, *flags) as server:
        assert server.http.get("/get_world_size").json() == {"world_size": 2}
        Trainer(server).update(update_info(tensors), tensors.values())
        for pid in (None, *worker_pids(server.process.pid)[: 2 if layout == "-dp" else 1]):
            if pid:
                os.kill(pid, signal.SIGKILL)
            assert served_bits(server) == expected
        if layout == "-dp":
            for size in (1, 2):
                server.post("/scale_elastic_ep", new_data_parallel_size=size)
            os.kill(worker_pids(server.process.pid)[0], signal.SIGKILL)
            assert served_bits(server) == expected
