"""Whole steps on the Triton backend: what a graph fixes, and when the host waits for the GPU."""

from array import array

import pytest
import torch

from stoker.contract.messages import ImageTile, RankInfo
from stoker.contract.settings import Settings
from stoker.ops.backend import Draw
from stoker.ops.triton.backend import TritonOps
from stoker.ops.triton.devices import gpu as gpu_device
from stoker.ops.triton.dry_run import DryRunDevice
from stoker.ops.triton.kernel import Hardware
from stoker.parallel.control import ControlChannel
from stoker.schedule.sequence import Sequence
from stoker.worker.loop import Worker
from stoker.worker.startup import gpu
from stoker.worker.startup.declaration import declare
from stoker.worker.step.commands import ChunkInput, RunStep
from support.checkpoints.tiny import write_hybrid
from support.kernels.fake_gpu import GIB, FakeGpu, TorchCalls, record_dry_runs
from support.kernels.triton_backend import ON_GPU
from support.marks import needs_fake_gpu
from support.worker.declaring import read_checkpoint
from support.worker.on_triton import HYBRIDS, generate, requests, start_on_triton


@pytest.fixture(scope="module")
def hybrids(tmp_path_factory):
    root = tmp_path_factory.mktemp("hybrids")
    for name in HYBRIDS:
        write_hybrid(root / name, name)
    return root


class Trace(DryRunDevice):
    """Notes all that a graph would fix: each launch's grid, numbers, addresses and shapes."""

    def __init__(self):
        super().__init__(Hardware(gpu_device.GPUTarget("cuda", 120, 32), 188, 99 << 10))
        self.launches = []

    def run(self, kernel, grid, values, warps, stages):
        def place(x):
            return x.untyped_storage(), x.storage_offset(), x.shape, x.stride()

        fixed = [place(each) if isinstance(each, torch.Tensor) else each for each in values]
        self.launches.append((kernel, grid, fixed))


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_step_reads_no_value_and_its_launches_depend_only_on_its_bucket(hybrids, name):
    """The tensors here have no values, so reading one on the host would raise."""
    settings = Settings(
        model="",
        max_num_batched_tokens=64,
        max_num_seqs=8,
        max_model_len=512,
        language_model_only=True,
    )
    declaration = declare(settings, read_checkpoint(hybrids / name), rank=0)
    ops = TritonOps(declaration.model.store.dtype, 1, device := Trace())
    device.reserve_scratch(1 << 26)
    declaration.load(ops, pages=(100,), num_slots=8, on_loaded=lambda weight: None)
    runner = declaration.capture(ops, ControlChannel(RankInfo(), 1)).runner

    chosen, draws = ops.buffer((3,), "int32"), ops.buffer((3, len(Draw._fields)))

    def launches(*spans):
        chunks = [
            ChunkInput(start, end, slot, (array("i", range(end, end + -(-end // 16))).tobytes(),))
            for slot, (start, end) in enumerate(spans)
        ]
        tokens = [position % 200 for start, end in spans for position in range(start, end)]
        device.launches = []
        with TorchCalls() as calls:
            runner.run(RunStep(tokens, chunks))
            ops.draw(chosen, runner.compute_logits([0] * 3), draws)
        assert calls.names <= {"fill_", "scalar_tensor", "copy_"}  # of live rows or a new state
        return device.launches

    decodes = launches(*[(n, n + 1) for n in range(20, 28)])
    assert len(decodes) > 50
    assert launches(*[(n, n + 1) for n in (400, 15, 16, 1, 90)]) == decodes
    assert launches((300, 301), (0, 6)) == decodes
    assert launches((300, 301), (0, 8)) != decodes
    assert launches((300, 301), (32, 50)) == launches((0, 32))


def image_request():
    (request,) = requests(9, tokens=1)
    request.image_tiles = [ImageTile(2, 6, 56, 84, bytes(range(168)) * 84, b"image")]
    return request


@needs_fake_gpu
@pytest.mark.parametrize(
    "name, lengths, tokens",
    [(None, (14, 2), 3)]
    + [pytest.param(name, (45, 2, 14), 5, marks=pytest.mark.full) for name in HYBRIDS],
)
def test_graphs_replay_to_the_answers_of_native_and_nothing_compiles_late(
    monkeypatch, tiny, hybrids, name, lengths, tokens
):
    fake_gpu, folder = FakeGpu(monkeypatch, total=2 * GIB), hybrids / name if name else tiny
    monkeypatch.setattr(gpu_device, "PINNED_BYTES", 1000)
    dry_runs = record_dry_runs(monkeypatch)
    monkeypatch.setattr(Worker, "_warm_up", lambda worker: None)
    sizes = {"max_num_batched_tokens": 24, "kv_cache_memory_bytes": 1 << 20}
    worker, _ = start_on_triton(folder, **sizes)
    fake_gpu.running, wanted = True, requests(*lengths, tokens=tokens)
    if name == "tiny-glm5-next":
        wanted.append(image_request())

    got = generate(worker, wanted)
    want = generate(start_on_triton(folder, backend="native", **sizes)[0], wanted)
    torch.testing.assert_close(got, want, rtol=0, atol=1e-4)
    assert fake_gpu.replays > 3 * tokens and len(fake_gpu.pools) == 1
    assert {*fake_gpu.compiled} == {*dry_runs[0].variants}
    assert {name.partition("_")[0] for name in fake_gpu.launcher_threads} == {"stoker-compiler"}
    assert worker.ops.device.scratch_bytes == dry_runs[0].scratch_bytes


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("name", HYBRIDS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"] if ON_GPU else ["bfloat16"])
def test_graphs_against_eager(hybrids, name, dtype):
    """Few enough rows that padding leaves every kernel its variant, and so its bits.

    The interpreter has no graphs, but it pads each step to its bucket as they do.
    """
    wanted = requests(45, 2, 14, tokens=15) if ON_GPU else requests(11, 2, tokens=3)
    sizes = {"dtype": dtype, "kv_cache_memory_bytes": 1 << 24, "max_num_batched_tokens": 32}
    results = []
    for eager in (False, True):
        worker, _ = start_on_triton(hybrids / name, enforce_eager=eager, **sizes)
        results.append(generate(worker, wanted))
    assert torch.equal(*results)


class Queue(DryRunDevice):
    """Counts the steps that are queued behind each result that the host waits for."""

    def __init__(self):
        super().__init__(Hardware(gpu_device.GPUTarget("cuda", 120, 32), 188, 99 << 10))
        self.steps, self.behind = 0, []

    def count_step(self):
        self.steps += 1

    def download(self, x):
        step = self.steps
        return lambda: (
            self.behind.append(self.steps - step) or torch.ones_like(x, device="cpu").tolist()
        )


@pytest.mark.parametrize("name", HYBRIDS)
def test_the_host_reads_results_only_once_the_next_step_is_queued(monkeypatch, hybrids, name):
    """The tensors here have no values, so reading one in any other way would raise."""
    ops = TritonOps("float32", 1, device := Queue(), eager=True)
    monkeypatch.setattr(gpu, "open_triton", lambda *a: ops)
    worker, _ = start_on_triton(
        hybrids / name, kv_cache_memory_bytes=1 << 20, language_model_only=True
    )
    (request,), saves, device.behind = requests(29, tokens=6), [], []
    request.params.prompt_logprobs, request.params.logprobs, request.bad_words = 1, 2, [[1, 5]]
    runner = worker.executor.runner
    copy_out, forward = runner.states.copy_out, runner.forward
    monkeypatch.setattr(runner, "forward", lambda step: forward(step) or device.count_step())
    monkeypatch.setattr(
        runner.states, "copy_out", lambda each: saves.extend(each) or copy_out(each)
    )
    assert len(generate(worker, [request])) == 6 and saves
    assert device.behind == [1] * (3 + 5 * 4) + [0] * 4  # ids and scores; nothing follows the last


@needs_fake_gpu
def test_the_host_stays_within_a_step_of_the_gpu_during_a_long_prompt(monkeypatch, tiny):
    fake_gpu = FakeGpu(monkeypatch)
    monkeypatch.setattr(Worker, "_warm_up", lambda worker: None)
    worker, _ = start_on_triton(tiny, max_num_batched_tokens=4, kv_cache_memory_bytes=1 << 20)
    worker.scheduler.add(Sequence(requests(40, tokens=1)[0]))
    for _ in range(3):
        worker.run(worker.schedule())
    assert fake_gpu.events == [True, True, False]
