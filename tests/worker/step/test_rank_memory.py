"""A worker gives its memory back in sleep, and computes the same bits afterwards."""

import os

import pytest
import torch
from msgspec.structs import replace

from stoker.contract.messages import ResetPrefixCache, SetMemory, UseWeights
from stoker.contract.model_files import TensorPlace, WeightUpdate
from stoker.manifest.records import MatrixSpec
from stoker.weights.checkpoint import read_headers
from support.checkpoints.tiny import write_hybrid, write_model
from support.kernels.fake_gpu import FakeGpu
from support.marks import needs_fake_gpu
from support.processes import mebibytes
from support.updates import perturbed, save_like, stored_tensors
from support.worker.in_process import Replies, start_worker
from support.worker.on_triton import generate, requests, start_on_triton


def set_memory(worker, weights, *, has_cache):
    assert worker.handle_call(ResetPrefixCache(0)).result
    return worker.handle_call(SetMemory(0, weights, has_cache)).error


def test_each_level_frees_what_it_promises_on_a_cpu(tmp_path):
    write_model(tmp_path, hidden_size=512, intermediate_size=4096)
    worker = start_worker(tmp_path, dtype="float32", kv_cache_memory_bytes=64 << 20)
    model = worker.declaration.model
    for pages in model.cache_pages.values():
        pages[:] = 1
    awake = mebibytes(os.getpid())
    set_memory(worker, "host", has_cache=False)
    at_level_1 = mebibytes(os.getpid())
    set_memory(worker, "dropped", has_cache=False)
    assert awake - at_level_1 > 0.9 * 64
    assert at_level_1 - mebibytes(os.getpid()) > 0.9 * model.manifest.weight_bytes / 2**20


@pytest.mark.full
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_hybrid_with_a_draft_model_wakes_with_the_same_bits(tmp_path, backend):
    write_hybrid(tmp_path, "tiny-qwen3-next")
    config = {"model": str(tmp_path), "num_speculative_tokens": 2}
    worker = start_worker(tmp_path, config, backend=backend, dtype="float32")
    before = Replies(worker, [[5, 6, 7]])
    for weights in ("host", "dropped"):
        assert set_memory(worker, weights, has_cache=False) is None
        assert set_memory(worker, "device", has_cache=True) is None
        after = Replies(worker, [[5, 6, 7]])
        assert after.tokens == before.tokens
        assert backend == "torch" or after.bits == before.bits


@needs_fake_gpu
@pytest.mark.full
@pytest.mark.parametrize("weights", ["host", "dropped"])
def test_a_gpu_holds_nothing_asleep_and_replays_no_graph_from_before(tiny, monkeypatch, weights):
    gpu = FakeGpu(monkeypatch)
    worker, _ = start_on_triton(tiny, max_num_batched_tokens=4, kv_cache_memory_bytes=1 << 20)
    model = worker.declaration.model

    def run():
        gpu.running = True
        return generate(worker, requests(2, tokens=1))

    def bytes_held():
        matrices = [model.handles[spec].value for spec in model.manifest.local(MatrixSpec)]
        stacks = [bank.data for matrix in matrices if matrix for bank in matrix.banks]
        groups = stacks, model.cache_pages.values()
        return [sum(each.untyped_storage().nbytes() for each in group) for group in groups]

    before, (weight_bytes, cache_bytes) = run(), bytes_held()
    for graph in gpu.graphs:
        graph.launches = None  # Replaying it would raise.
    set_memory(worker, weights, has_cache=False)
    assert bytes_held() == [0, 0]
    set_memory(worker, "device", has_cache=False)
    assert bytes_held() == [weight_bytes, 0]
    set_memory(worker, "device", has_cache=True)
    assert bytes_held() == [weight_bytes, cache_bytes]
    gpu.running = False
    worker.ops.restore_captures()
    assert torch.equal(run(), before)


@pytest.mark.full
@pytest.mark.parametrize("weights", ["device", "host", "dropped"])
def test_an_update_on_triton_takes_no_memory_until_waking(tiny, tmp_path, weights):
    def run(worker):
        return generate(worker, requests(2, tokens=1))

    save_like(tiny, tmp_path, perturbed(stored_tensors(tiny), seed=1))
    places = {
        name: TensorPlace(str(each.path), each.offset, each.size, each.dtype, each.shape)
        for name, each in read_headers(tmp_path, ["model.safetensors"]).items()
    }
    settings = {"max_num_batched_tokens": 4, "kv_cache_memory_bytes": 1 << 20}
    worker, _ = start_on_triton(tiny, **settings)
    files = replace(worker.weights.files, update=WeightUpdate(1, "float32", places))
    set_memory(worker, weights, has_cache=False)
    assert worker.handle_call(UseWeights(0, files)).error is None
    assert worker.weights.are_loaded == (weights == "device")
    assert set_memory(worker, "device", has_cache=True) is None
    assert torch.equal(run(worker), run(start_on_triton(tmp_path, **settings)[0]))


def test_weights_that_find_no_room_stay_dropped_and_can_be_loaded_later(tiny, monkeypatch):
    worker = start_worker(tiny)
    before = Replies(worker, [[5, 6, 7]])
    set_memory(worker, "dropped", has_cache=False)

    def refuse():
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(worker.ops, "loaded", refuse)
        assert "not enough free memory" in set_memory(worker, "device", has_cache=True)
    model = worker.declaration.model
    assert all(model.handles[spec].value is None for spec in model.manifest.weights)
    assert set_memory(worker, "device", has_cache=True) is None
    assert Replies(worker, [[5, 6, 7]]).bits == before.bits


@pytest.mark.full
def test_waking_without_room_is_refused_and_can_be_tried_again(tiny, monkeypatch):
    worker = start_worker(tiny, backend="torch", dtype="float32")
    before = Replies(worker, [[5, 6, 7]])
    set_memory(worker, "host", has_cache=False)

    def refuse(storage, size):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(torch.UntypedStorage, "resize_", refuse)
        assert "not enough free memory" in set_memory(worker, "device", has_cache=True)
    assert set_memory(worker, "device", has_cache=True) is None
    assert Replies(worker, [[5, 6, 7]]).bits == before.bits
