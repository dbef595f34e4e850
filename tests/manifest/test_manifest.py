"""Constructing a model yields plain records, which say what loading will really allocate."""

import pickle

import pytest

from stoker.contract.settings import Settings
from stoker.manifest.records import CacheSpec, MatrixSpec, ScratchSpec, StateSpec
from stoker.weights.checkpoint import StoredTensor
from stoker.worker.startup.declaration import declare
from support.checkpoints.tiny import TINY_PAGE_BYTES, write_hybrid
from support.worker.declaring import read_checkpoint
from support.worker.in_process import start_worker


def manifest_of(folder, rank=0, **changes):
    return declare(Settings(model="", **changes), read_checkpoint(folder), rank).manifest


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("glm")
    write_hybrid(folder, "tiny-glm5-next")
    return folder


def test_the_records_are_named_plain_data_and_need_no_weight(tiny, monkeypatch):
    for reader in ("rows", "array"):
        monkeypatch.delattr(StoredTensor, reader)
    manifest = manifest_of(tiny)
    assert pickle.loads(pickle.dumps(manifest)) == manifest
    matrices = {each.name: each for each in manifest.local(MatrixSpec)}
    qkv = matrices["model.layers.1.self_attn.q_proj+k_proj+v_proj"]
    assert (qkv.shape.outputs, qkv.shape.inputs) == (96, 48)
    assert qkv.nbytes >= qkv.storage.bfloat16_bytes >= 96 * 48 * 2  # with padding
    assert matrices["model.embed_tokens"].role == "lookup"
    assert [each.name for each in manifest.local(CacheSpec)] == [
        "model.layers.0.self_attn",
        "model.layers.1.self_attn",
    ]
    assert manifest.page_bytes == TINY_PAGE_BYTES


@pytest.mark.parametrize(
    ("quantization", "may_round"), [(None, False), ("fp8", False), ("int4", True), ("int8", True)]
)
def test_a_cache_may_hold_integers_only_beside_integer_weights(tiny, quantization, may_round):
    caches = manifest_of(tiny, quantization=quantization).local(CacheSpec)
    assert [each.may_round for each in caches] == [may_round] * 2


def test_only_routed_experts_have_that_role(glm):
    for matrix in manifest_of(glm).local(MatrixSpec):
        assert (matrix.role == "expert") == (".experts" in matrix.name), matrix.name


def test_the_stages_of_a_pipeline_hold_each_matrix_once_and_know_of_all(glm):
    whole = set(manifest_of(glm).local(MatrixSpec))
    first, second = (manifest_of(glm, rank, pipeline_parallel_size=2) for rank in range(2))
    held = [set(stage.local(MatrixSpec)) for stage in (first, second)]
    assert all(held) and held[0].isdisjoint(held[1]) and held[0] | held[1] == whole
    assert set(second.everywhere(MatrixSpec)) == whole


def test_loading_allocates_what_the_manifest_says(glm):
    worker = start_worker(glm, max_num_batched_tokens=40, max_num_seqs=3)
    model = worker.declaration.model
    manifest, num_pages = model.manifest, worker.scheduler.cache.pools[0].size
    assert sum(each.nbytes for each in model.snapshot_buffers) == num_pages * manifest.page_bytes
    assert manifest.local(StateSpec) and model.states.nbytes == 3 * manifest.state_bytes
    scratch = [model.handles[each].value for each in manifest.local(ScratchSpec)]
    assert sum(each.nbytes for each in scratch) == 40 * manifest.scratch_bytes_per_token
