"""Speculation on the Triton backend, with graphs, against the twin with none."""

import pytest

from stoker.worker.loop import Worker
from stoker.worker.speculation.rollback import ReplayAccepted
from support.checkpoints.mtp import write_with_mtp
from support.kernels.fake_gpu import GIB, FakeGpu, record_dry_runs
from support.kernels.triton_backend import ON_GPU
from support.worker.drafts import force_drafts, watch_command
from support.worker.on_triton import generate, requests, start_on_triton

pytestmark = [pytest.mark.full, pytest.mark.gpu]
TWO_LAYERS = {
    "tiny-qwen3-next": {"num_hidden_layers": 2},
    "tiny-glm5-next": {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "deepseek_sparse_attention"],
        "mlp_layer_types": ["dense", "dense"],
        "indexer_types": ["full", "full"],
    },
}


@pytest.mark.parametrize("name", TWO_LAYERS)
def test_mtp_with_mixed_drafts_gives_the_twins_tokens(monkeypatch, tmp_path, name):
    write_with_mtp(tmp_path, name, **TWO_LAYERS[name])
    sizes = {"max_num_batched_tokens": 16, "kv_cache_memory_bytes": 1 << 20}
    wanted = requests(13, tokens=7)
    want = generate(start_on_triton(tmp_path, backend="torch", **sizes)[0], wanted)

    fake_gpu = None if ON_GPU else FakeGpu(monkeypatch, total=2 * GIB)
    dry_runs = record_dry_runs(monkeypatch)
    monkeypatch.setattr(Worker, "_warm_up", lambda worker: None)
    config = {"method": "mtp", "num_speculative_tokens": 3, "enable_adaptive_verification": False}
    worker, _ = start_on_triton(tmp_path, speculative_config=config, **sizes)
    if fake_gpu:
        fake_gpu.running = True
    tokens = want[:, 0].int().tolist()
    tokens[2] += 1  # so the first draft is right, then wrong
    force_drafts(worker, {13: tokens}, 1)
    replayed = []
    watch_command(worker, ReplayAccepted, lambda command, _: replayed.extend(command.chunks))

    assert (generate(worker, wanted) - want).abs().max() < 1e-4
    assert any(chunk.end - chunk.start > 1 for chunk in replayed)
    if fake_gpu:
        assert {*fake_gpu.compiled} == {*dry_runs[0].variants}


@pytest.mark.skipif(ON_GPU, reason="it stands in for a GPU")
@pytest.mark.parametrize("method", ["ngram", "mtp", "draft_model"])
def test_drafts_are_in_the_dry_run_and_share_the_measured_cache(
    monkeypatch, tiny, tmp_path, method
):
    """Capturing launches every step that speculation has, and here no kernel is run."""
    write_with_mtp(tmp_path, "tiny-glm5-next", **TWO_LAYERS["tiny-glm5-next"])
    (tmp_path / "processor_config.json").write_text('{"image_processor": {"max_image_tokens": 20}}')
    fake_gpu = FakeGpu(monkeypatch, total=2 * GIB)
    dry_runs = record_dry_runs(monkeypatch)
    monkeypatch.setattr(Worker, "_warm_up", lambda worker: None)
    config = {"method": method, "num_speculative_tokens": 3}
    config |= {"model": str(tiny)} if method == "draft_model" else {}
    worker, plan = start_on_triton(tmp_path, speculative_config=config, max_num_batched_tokens=40)

    assert {*fake_gpu.compiled} == {*dry_runs[0].variants}
    assert worker.ops.device.scratch_bytes == dry_runs[0].scratch_bytes
    num_pages = worker.scheduler.cache.pools[0].size
    assert num_pages != plan.pages
    for model in worker.declaration.models:
        assert {*map(len, model.snapshot_buffers)} == {num_pages}
