"""Weight updates through `LLM`. Each result must equal a fresh engine's, bit for bit."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from stoker import LLM
from stoker.contract.errors import EngineError
from support.checkpoints.tiny import write_model
from support.processes import worker_pids
from support.updates import bits, perturbed, save_like, stored_tensors

NORM = "model.norm.weight"
TABLE = "model.embed_tokens.weight"
KEYS = "model.layers.0.self_attn.k_proj.weight"


def fresh_bits(folder, **settings):
    with LLM(folder, max_model_len=128, **settings) as llm:
        return bits(llm)


class Policy:
    """An engine whose own folder the tests may spoil, and two sets of weights for it."""

    def __init__(self, root):
        self.folder = root / "model"
        self.staging = root / "staging"
        write_model(self.folder, dtype=torch.bfloat16, tie_word_embeddings=True)
        self.first = stored_tensors(self.folder)
        self.second = perturbed(self.first, seed=1)
        self.second_folder = save_like(self.folder, root / "second", self.second)
        self.second_bits = fresh_bits(self.second_folder)
        others = set(worker_pids(os.getpid()))
        config = {"staging_dir": self.staging, "timeout": 30}
        self.llm = LLM(self.folder, max_model_len=128, weight_transfer_config=config)
        self._other_workers = others
        self.first_bits = bits(self.llm)

    def kill_worker(self):
        (pid,) = set(worker_pids(os.getpid())) - self._other_workers
        os.kill(pid, signal.SIGKILL)

    @property
    def staged_bytes(self):
        return sum(path.stat().st_size for path in self.staging.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    made = Policy(tmp_path_factory.mktemp("policy"))
    assert made.first_bits != made.second_bits
    with made.llm:
        yield made
    assert not list(made.staging.iterdir())


def test_a_partial_update_keeps_the_other_tensors(policy):
    llm = policy.llm
    llm.update_weights({KEYS: policy.second[KEYS]})
    assert bits(llm) not in (policy.first_bits, policy.second_bits)
    # These come as NumPy's float64, in column order, under the names of a compiled model.
    rest = {name: each for name, each in policy.second.items() if name != KEYS}
    llm.update_weights(
        (f"_orig_mod.{name}", np.asfortranarray(each.double().numpy()))
        for name, each in rest.items()
    )
    assert bits(llm) == policy.second_bits


def test_a_crash_keeps_the_update_though_both_folders_have_changed(policy, tmp_path):
    llm = policy.llm
    llm.collective_rpc("reload_weights")
    assert bits(llm) == policy.first_bits
    shutil.copytree(policy.second_folder, tmp_path / "step")
    llm.update_weights(tmp_path / "step", weight_version="7")
    shutil.rmtree(tmp_path / "step")
    (policy.folder / "model.safetensors").write_bytes(b"overwritten")
    policy.kill_worker()
    assert bits(llm) == policy.second_bits
    assert llm.get_weight_version() == "7"


def test_either_name_of_a_tied_table_updates_it_and_one_copy_is_kept(policy):
    tensors = dict(policy.first)
    tensors["lm_head.weight"] = tensors.pop(TABLE)
    policy.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": tensors.items()})
    assert bits(policy.llm) == policy.first_bits
    policy.llm.update_weights(policy.second | {"lm_head.weight": policy.second[TABLE]})
    assert bits(policy.llm) == policy.second_bits
    assert policy.staged_bytes == sum(each.nbytes for each in policy.second.values())


def test_several_calls_are_one_update(policy):
    llm = policy.llm
    before = bits(llm)
    items = list(policy.first.items())
    llm.start_weight_update()
    llm.update_weights(items[:5])
    llm.update_weights(items[5:])
    assert bits(llm) == before
    llm.finish_weight_update("whole")
    assert (bits(llm), llm.get_weight_version()) == (policy.first_bits, "whole")


def test_the_parts_of_an_update_may_come_at_once(policy):
    llm = policy.llm
    llm.start_weight_update()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda pair: llm.update_weights([pair]), policy.second.items()))
    llm.finish_weight_update()
    assert bits(llm) == policy.second_bits


def test_the_rest_of_an_update_that_was_given_up_is_not_loaded_alone(policy):
    llm = policy.llm
    llm.start_weight_update()
    llm.shutdown_weight_transfer_engine()
    for call in (lambda: llm.update_weights({NORM: policy.first[NORM]}), llm.finish_weight_update):
        with pytest.raises(ValueError, match=r"given up.*its group was shut down"):
            call()


def truncated(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    return folder


def without_norm(folder):
    tensors = stored_tensors(folder)
    del tensors[NORM]
    save_file(tensors, folder / "model.safetensors")
    return folder


def with_an_empty_index(folder):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {}}')
    return folder


def broken_iterator(tensors):
    yield from tensors.items()
    raise ValueError("the trainer fell over")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda good, _: good | {NORM: good[NORM][1:]}, r"norm.weight' has the shape \[\d+\], and"),
        (lambda good, _: good | {"model.nope": good[NORM]}, "'model.nope' is not a tensor of"),
        (lambda good, _: good | {NORM: good[NORM] / 0}, "norm.weight' holds a value that is not"),
        (lambda good, _: good | {"lm_head.weight": good[TABLE] + 1}, "this model ties the two"),
        (lambda good, _: good | {NORM: [1.0]}, "must be a torch tensor or a NumPy array"),
        (lambda good, _: broken_iterator(good), "the trainer fell over"),
        (lambda _, folder: truncated(folder), "is truncated"),
        (lambda _, folder: with_an_empty_index(folder), "has no weight_map"),
        (lambda _, folder: without_norm(folder), "lacks 1 of the model's tensors, such as model.n"),
    ],
)
def test_a_bad_update_changes_nothing(policy, tmp_path, spoil, message):
    before = bits(policy.llm), policy.llm.get_weight_version(), policy.staged_bytes
    good = perturbed(policy.first, seed=2)
    update = spoil(good, save_like(policy.second_folder, tmp_path, good))
    with pytest.raises(ValueError, match=message):
        policy.llm.update_weights(update, weight_version="bad")
    assert (bits(policy.llm), policy.llm.get_weight_version(), policy.staged_bytes) == before


def test_an_update_whose_turn_fails_leaves_no_files(policy, monkeypatch):
    async def fail(work):
        raise EngineError("The worker crashed twice.")

    before = policy.staged_bytes
    monkeypatch.setattr(policy.llm._engine.control, "exclusively", fail)
    with pytest.raises(EngineError, match="crashed twice"):
        policy.llm.update_weights(policy.first)
    assert policy.staged_bytes == before


@pytest.mark.parametrize("method", ["close", "load_folder", print])
def test_collective_rpc_calls_no_other_method(policy, method):
    with pytest.raises(ValueError, match="Its methods are reload_weights"):
        policy.llm.collective_rpc(method)
