"""Starting on a GPU: choosing the backend, sizing the KV cache, and refusing what cannot fit."""

import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch

from stoker import LLM
from stoker.contract.errors import StartupError
from stoker.contract.messages import Ready
from stoker.contract.settings import Settings
from stoker.engine.replicas.replica import Replica
from stoker.models.registry import read_config
from stoker.ops.triton.backend import buckets
from stoker.ops.triton.devices import gpu as gpu_device
from stoker.weights.checkpoint import StoredTensor
from stoker.worker.loop import Worker
from stoker.worker.startup import backends
from stoker.worker.startup.sizing import UNSEEN_BYTES, UNTRIED_BYTES
from stoker.worker.step.model_runner import ModelRunner
from support.checkpoints.editing import copy_model
from support.checkpoints.tiny import write_hybrid
from support.kernels.fake_gpu import GIB, FakeGpu
from support.kernels.triton_backend import UNINTERPRETED
from support.marks import needs_fake_gpu
from support.worker.on_triton import HYBRIDS, start_on_triton


@pytest.fixture(scope="module")
def hybrids(tmp_path_factory):
    root = tmp_path_factory.mktemp("hybrids")
    for name in HYBRIDS:
        write_hybrid(root / name, name)
    return root


@needs_fake_gpu
def test_enforce_eager_captures_nothing(monkeypatch, tiny):
    fake_gpu = FakeGpu(monkeypatch)
    monkeypatch.setattr(Worker, "_warm_up", lambda worker: None)
    start_on_triton(tiny, enforce_eager=True, kv_cache_memory_bytes=1 << 20)
    assert fake_gpu.compiled and not fake_gpu.pools


class StopAtCapacity(Exception):
    pass


def planned(folder, **changes):
    """The worker's first message, which comes before it reads a weight."""

    def stop(message):
        raise StopAtCapacity(message)

    with pytest.raises(StopAtCapacity) as caught:
        Worker.alone(
            Settings(model="", backend="triton", skip_kernel_check=True, **changes), folder, stop
        )
    return caught.value.args[0]


@needs_fake_gpu
def test_the_cache_fills_the_stated_share_of_the_gpu(monkeypatch, hybrids):
    FakeGpu(monkeypatch, total=10 * GIB, used=GIB // 2)
    folder, sizes = hybrids / "tiny-glm5-next", {"max_num_batched_tokens": 2}
    (folder / "processor_config.json").write_text('{"image_processor": {"max_image_tokens": 2000}}')
    blind = sizes | {"language_model_only": True}
    usual, half = planned(folder, **blind), planned(folder, gpu_memory_utilization=0.5, **blind)
    assert usual.slots == 128
    assert usual.cache_bytes - half.cache_bytes == pytest.approx(4.2 * GIB, rel=1e-4)
    assert half.cache_bytes == pytest.approx(4.5 * GIB - UNSEEN_BYTES, rel=0.01)
    patches = 4 * 2000 * read_config(folder).vision.hidden_size
    assert usual.cache_bytes - planned(folder, **sizes).cache_bytes > (256 << 20) + 8 * patches


def costly_steps(monkeypatch, fake_gpu, *, kept, passing):
    """A step of 1,030 rows takes memory that only the GPU can report."""
    layers, used = ModelRunner._layers, fake_gpu.used

    def run(runner, rows):
        if rows == 1030 and runner.ops.device.name == "Pretended":
            fake_gpu.used, fake_gpu.spike = used + kept, passing
        layers(runner, rows)

    monkeypatch.setattr(ModelRunner, "_layers", run)
    monkeypatch.setattr(Worker, "_warm_up", lambda worker: None)


@needs_fake_gpu
def test_the_cache_gets_what_the_gpu_reports_after_the_largest_step(monkeypatch, tiny):
    fake_gpu = FakeGpu(monkeypatch, total=2 * GIB, used=GIB // 8)
    costly_steps(monkeypatch, fake_gpu, kept=GIB // 4, passing=GIB // 16)
    worker, plan = start_on_triton(tiny, max_num_batched_tokens=1030, gpu_memory_utilization=0.5)
    held = worker.executor.runner.states._buffers
    spare = GIB - GIB // 8 - GIB // 4 - GIB // 16 - UNTRIED_BYTES
    assert sum(each.nbytes for each in held) == pytest.approx(spare, rel=1e-4)
    assert worker.scheduler.cache.pools[0].size == len(held[0]) > plan.pages


@needs_fake_gpu
def test_a_gpu_that_proves_too_full_for_the_context_says_what_fits(monkeypatch, tiny):
    fake_gpu = FakeGpu(monkeypatch)
    costly_steps(monkeypatch, fake_gpu, kept=GIB - UNTRIED_BYTES - (40 << 10), passing=0)
    with pytest.raises(StartupError, match=r"leaves 40.0 KiB .* --max-model-len \d\d,"):
        start_on_triton(
            tiny, max_num_batched_tokens=1030, gpu_memory_utilization=1, max_model_len=512
        )


def test_the_front_takes_the_measured_cache_for_its_metrics_and_restarts(monkeypatch, tiny):
    def track_start(replica, message, plain=Replica._track_start):
        plain(replica, Ready(message.seconds, 9) if isinstance(message, Ready) else message)

    monkeypatch.setattr(Replica, "_track_start", track_start)
    with LLM(tiny, backend="native", max_model_len=64) as llm:
        (replica,) = llm._engine.replicas
        assert llm._engine.capacity.pages == llm._engine.fleet.rank_info(replica).most_pages == 9


@needs_fake_gpu
def test_the_trial_holds_every_graph_of_the_default_step_while_it_measures(monkeypatch, tiny):
    fake_gpu = FakeGpu(monkeypatch, total=2 * GIB)
    monkeypatch.setattr(Worker, "_warm_up", lambda worker: None)
    fake_gpu.graph_bytes = 1 << 20
    worker, _ = start_on_triton(tiny, gpu_memory_utilization=0.5)
    assert len(worker.executor.runner.model.network.hidden.value) == 2048
    graphs = 2 * len(buckets(2048)) + len(buckets(32))  # the embedding, the layers and the head
    spare = GIB - graphs * fake_gpu.graph_bytes - UNTRIED_BYTES
    assert sum(each.nbytes for each in worker.executor.runner.states._buffers) == pytest.approx(
        spare, 1e-4
    )
    assert (
        len(start_on_triton(tiny, backend="native")[0].executor.runner.model.network.hidden.value)
        == 512
    )


@needs_fake_gpu
@pytest.mark.parametrize(
    "machine, cause",
    [
        ({"count": 0}, "finds no GPU with CUDA_VISIBLE_DEVICES=''"),
        ({"target": ("cuda", 75)}, r"Pretended \(sm_75\) is not supported"),
        ({"target": ("hip", "gfx1030")}, r"Pretended \(gfx1030\) is not supported"),
        ({"total": GIB // 2}, "only .* is free.*--gpu-memory-utilization"),
        ({"total": 90 * GIB, "used": int(89.5 * GIB)}, "only 512.0 MiB of memory is free"),
    ],
)
def test_a_machine_that_cannot_serve_is_refused_before_loading(monkeypatch, tiny, machine, cause):
    FakeGpu(monkeypatch, **machine)
    monkeypatch.delattr(StoredTensor, "rows")
    with pytest.raises(StartupError, match=cause):
        planned(tiny, max_num_batched_tokens=1)


@needs_fake_gpu
def test_a_head_too_wide_for_the_kernels_is_refused_before_loading(monkeypatch, tiny, tmp_path):
    FakeGpu(monkeypatch)
    folder = copy_model(tiny, tmp_path, head_dim=520)
    (folder / "model.safetensors").unlink()
    with pytest.raises(StartupError, match=r"attention heads are 520 wide.* at most 512"):
        planned(folder, load_format="dummy")


@needs_fake_gpu
@pytest.mark.parametrize("kernel, begin", [("attend", planned), ("multiply", start_on_triton)])
def test_a_kernel_that_does_not_fit_stops_the_start(monkeypatch, tiny, kernel, begin):
    """Before any weight loads, if its tiles follow the model's widths."""

    def refuse(variant, hardware):
        if variant.kernel.name == kernel:
            raise StartupError(f"{variant} needs more shared memory")
        return fake_gpu._compile(variant)

    fake_gpu = FakeGpu(monkeypatch)
    monkeypatch.setattr(gpu_device.Variant, "compile", refuse)
    with pytest.raises(StartupError, match="needs more shared memory"):
        begin(tiny, max_num_batched_tokens=1, kv_cache_memory_bytes=1 << 20)


@needs_fake_gpu
@pytest.mark.full
def test_asking_for_triton_without_a_gpu(tiny):
    command = [sys.executable, "-m", "stoker", "serve", tiny, "--backend", "triton", "--port", "0"]
    done = subprocess.run(command, env=UNINTERPRETED, capture_output=True, text=True)
    assert done.returncode and "finds no GPU" in done.stderr and "Traceback" not in done.stderr


@needs_fake_gpu
def test_the_default_backend_says_why_it_passes_over_a_gpu(monkeypatch, tiny, tmp_path):
    assert start_on_triton(tiny, backend="auto")[1].why_no_gpu is None
    FakeGpu(monkeypatch, count=0)
    gpu_device.torch.cuda.init = Mock(side_effect=RuntimeError("The NVIDIA driver is too old"))
    monkeypatch.setattr(backends, "DRIVERS", [tmp_path])
    plan = start_on_triton(tiny, backend="auto")[1]
    assert plan.backend.startswith("native") and "driver is too old" in plan.why_no_gpu
    assert start_on_triton(tiny, backend="native")[1].why_no_gpu is None


@pytest.mark.parametrize("driver, available", [(True, True), (True, False), (False, True)])
def test_triton_is_the_default_only_with_a_gpu(monkeypatch, tmp_path, driver, available):
    monkeypatch.setattr(backends, "DRIVERS", [tmp_path if driver else tmp_path / "absent"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    assert (backends.backend_name(Settings(model="")) == "triton") == (driver and available)


@pytest.mark.parametrize("stages, loading", [(1, None), (2, "EAGER")])
def test_a_pipeline_asks_for_eager_loading_before_the_driver_starts(monkeypatch, stages, loading):
    seen = []
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(backends, "has_gpu_driver", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "is_available", lambda: seen.append(os.environ.get("CUDA_MODULE_LOADING"))
    )
    backends.resolve_backend(Settings(model="", pipeline_parallel_size=stages))
    assert seen == [loading]
