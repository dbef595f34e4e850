"""Whole steps on the Triton backend: graphs, start-up, memory and compiling."""

import json
import os
import subprocess
import sys
from array import array
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from devices import ON_GPU, UNINTERPRETED
from pretend import GIB, PretendedCard, TorchCalls
from stoker import LLM, SamplingParams
from stoker.contract.errors import StartupError
from stoker.contract.messages import ImageTile, RankInfo, Ready, Request
from stoker.contract.settings import Settings
from stoker.engine.engine import Engine
from stoker.models.assemble import language_model, vision_tower
from stoker.models.config import read_config
from stoker.ops.backend import Backend, Draw
from stoker.ops.torch import TorchOps
from stoker.ops.triton.backend import TritonOps, buckets
from stoker.ops.triton.devices import gpu as card
from stoker.ops.triton.dry_run import DryRunDevice
from stoker.ops.triton.kernel import Hardware
from stoker.parallel.control import ControlChannel
from stoker.schedule.sequence import Sequence
from stoker.weights.checkpoint import StoredTensor, read_headers
from stoker.worker.loop import Worker
from stoker.worker.startup import backends, gpu
from stoker.worker.startup.precision import blueprint
from stoker.worker.startup.sizing import UNSEEN_BYTES, UNTRIED_BYTES
from stoker.worker.step.model_runner import Run, Stage, Step
from support import ROOT, copy_model, shared_file, write_hybrid

HYBRIDS = ["tiny-qwen3-next", "tiny-glm5-next"]
pretending = pytest.mark.skipif(ON_GPU, reason="it stands in for a card")


@pytest.fixture(scope="module")
def hybrids(tmp_path_factory):
    root = tmp_path_factory.mktemp("hybrids")
    for name in HYBRIDS:
        write_hybrid(root / name, name)
    return root


def test_no_op_falls_to_its_twin():
    """Those that are left only make views."""
    ops = {*Backend.__abstractmethods__, "rotate_and_cache", "enter_streams"}
    left = {name for name in ops if getattr(TritonOps, name) is getattr(TorchOps, name)}
    assert left == {"kv_cache", "row_cache"}


class Trace(DryRunDevice):
    """Notes all that a graph would fix: each launch's grid, numbers, addresses and shapes."""

    def __init__(self):
        super().__init__(Hardware(card.GPUTarget("cuda", 120, 32), 188, 99 << 10))
        self.launches = []

    def run(self, kernel, grid, values, warps, stages):
        def place(x):
            return x.untyped_storage(), x.storage_offset(), x.shape, x.stride()

        fixed = [place(each) if isinstance(each, torch.Tensor) else each for each in values]
        self.launches.append((kernel, grid, fixed))


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_step_reads_no_value_and_its_launches_depend_only_on_its_bucket(hybrids, name):
    """The tensors here have no values, so reading one on the host would raise."""
    settings = Settings(model="", max_num_batched_tokens=64, max_num_seqs=8)
    config = read_config(hybrids / name)
    plan = blueprint(settings, config, read_headers(hybrids / name))
    model, _ = language_model(plan, config), vision_tower(plan, config, wanted=False)
    ops = TritonOps(plan.dtype, 1, device := Trace())
    device.reserve_scratch(1 << 26)
    plan.build(ops, 64, 100, 8, lambda done: None)
    stage = Stage(ops, model, plan, settings, 512, ControlChannel(RankInfo(), 1), None)

    chosen, draws = ops.buffer((3,), "int32"), ops.buffer((3, len(Draw._fields)))

    def launches(*spans):
        runs = [
            Run(start, end, slot, array("i", range(end, end + -(-end // 16))).tobytes())
            for slot, (start, end) in enumerate(spans)
        ]
        tokens = [position % 200 for start, end in spans for position in range(start, end)]
        device.launches = []
        with TorchCalls() as calls:
            stage.launch(Step(tokens, runs, [], []), lambda: None)
            ops.draw(chosen, stage.logits([0] * 3), draws)
        assert calls.names <= {"fill_", "scalar_tensor", "copy_"}  # of live rows or a new state
        return device.launches

    decodes = launches(*[(n, n + 1) for n in range(20, 28)])
    assert len(decodes) > 50
    assert launches(*[(n, n + 1) for n in (400, 15, 16, 1, 90)]) == decodes
    assert launches((300, 301), (0, 6)) == decodes
    assert launches((300, 301), (0, 8)) != decodes
    assert launches((300, 301), (32, 50)) == launches((0, 32))


def start(folder, **changes):
    usual = {"backend": "triton", "dtype": "float32", "max_model_len": 64, "max_num_seqs": 3}
    usual["skip_kernel_check"] = True
    messages = []
    return Worker(Settings(model="", **usual | changes), folder, messages.append), messages[0]


def generate(worker, requests):
    """Each request's tokens and their log-probabilities. One request joins at each step."""
    made, waiting = {request.id: [] for request in requests}, list(requests)
    while waiting or not worker.idle:
        if waiting:
            worker.scheduler.add(Sequence(waiting.pop(0)))
        for output in worker.run(worker.scheduler.plan()).outputs:
            scores = [score.logprob for score in output.scores]
            made[output.id] += zip(output.tokens, scores, strict=True)
    return torch.tensor([pair for pairs in made.values() for pair in pairs])


def requests(*lengths, tokens):
    params = SamplingParams(max_tokens=tokens, logprobs=0, top_k=20, repetition_penalty=1.1)
    return [Request(n, [*range(n, 2 * n)], n, params, n, []) for n in lengths]


def pictured():
    (request,) = requests(9, tokens=1)
    request.image_tiles = [ImageTile(2, 6, 56, 84, bytes(range(168)) * 84, b"picture")]
    return request


@pretending
@pytest.mark.parametrize(
    "name, lengths, tokens",
    [(None, (14, 2), 3)]
    + [pytest.param(name, (45, 2, 14), 5, marks=pytest.mark.full) for name in HYBRIDS],
)
def test_graphs_replay_to_the_answers_of_native_and_nothing_compiles_late(
    monkeypatch, tiny, hybrids, name, lengths, tokens
):
    pretended, folder = PretendedCard(monkeypatch, total=2 * GIB), hybrids / name if name else tiny
    monkeypatch.setattr(card, "PINNED_BYTES", 1000)
    rehearsed, rehearse = [], gpu.rehearse
    monkeypatch.setattr(gpu, "rehearse", lambda *a: rehearsed.append(rehearse(*a)) or rehearsed[0])
    monkeypatch.setattr(Worker, "_warm_up", lambda worker: None)
    sizes = {"max_num_batched_tokens": 24, "kv_cache_memory_bytes": 1 << 20}
    worker, _ = start(folder, **sizes)
    pretended.running, wanted = True, requests(*lengths, tokens=tokens)
    wanted += [pictured()] * (name == "tiny-glm5-next")

    got = generate(worker, wanted)
    want = generate(start(folder, backend="native", **sizes)[0], wanted)
    torch.testing.assert_close(got, want, rtol=0, atol=1e-4)
    assert pretended.replays > 3 * tokens and len(pretended.pools) == 1
    assert {*pretended.compiled} == {*rehearsed[0].variants}
    assert {name.partition("_")[0] for name in pretended.launcher_threads} == {"stoker-compiler"}
    assert worker.ops.device.scratch_bytes == rehearsed[0].scratch_bytes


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
        worker, _ = start(hybrids / name, enforce_eager=eager, **sizes)
        results.append(generate(worker, wanted))
    assert torch.equal(*results)


@pretending
def test_enforce_eager_captures_nothing(monkeypatch, tiny):
    pretended = PretendedCard(monkeypatch)
    monkeypatch.setattr(Worker, "_warm_up", lambda worker: None)
    start(tiny, enforce_eager=True, kv_cache_memory_bytes=1 << 20)
    assert pretended.compiled and not pretended.pools


class Queue(DryRunDevice):
    """Counts the steps that are queued behind each result that the host waits for."""

    def __init__(self):
        super().__init__(Hardware(card.GPUTarget("cuda", 120, 32), 188, 99 << 10))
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
    worker, _ = start(hybrids / name, kv_cache_memory_bytes=1 << 20, language_model_only=True)
    (request,), saves, device.behind = requests(29, tokens=6), [], []
    request.params.prompt_logprobs, request.params.logprobs, request.bad_words = 1, 2, [[1, 5]]
    save, launch = worker.stage.states.save, worker.stage.launch
    monkeypatch.setattr(worker.stage, "launch", lambda *a: launch(*a) or device.count_step())
    monkeypatch.setattr(worker.stage.states, "save", lambda *a: saves.append(save(*a)))
    assert len(generate(worker, [request])) == 6 and saves
    assert device.behind == [1] * (3 + 5 * 4) + [0] * 4  # ids and scores; nothing follows the last


class StopAtCapacity(Exception):
    pass


def planned(folder, **changes):
    """The worker's first message, which comes before it reads a weight."""

    def stop(message):
        raise StopAtCapacity(message)

    with pytest.raises(StopAtCapacity) as caught:
        Worker(
            Settings(model="", backend="triton", skip_kernel_check=True, **changes), folder, stop
        )
    return caught.value.args[0]


@pretending
def test_the_cache_fills_the_stated_share_of_the_card(monkeypatch, hybrids):
    PretendedCard(monkeypatch, total=10 * GIB, used=GIB // 2)
    folder, sizes = hybrids / "tiny-glm5-next", {"max_num_batched_tokens": 2}
    (folder / "processor_config.json").write_text('{"image_processor": {"max_image_tokens": 2000}}')
    blind = sizes | {"language_model_only": True}
    usual, half = planned(folder, **blind), planned(folder, gpu_memory_utilization=0.5, **blind)
    assert usual.slots == 128
    assert usual.cache_bytes - half.cache_bytes == pytest.approx(4.2 * GIB, rel=1e-4)
    assert half.cache_bytes == pytest.approx(4.5 * GIB - UNSEEN_BYTES, rel=0.01)
    patches = 4 * 2000 * read_config(folder).vision.hidden_size
    assert usual.cache_bytes - planned(folder, **sizes).cache_bytes > (256 << 20) + 8 * patches


def costly_steps(monkeypatch, pretended, *, kept, passing):
    """A step of 1,030 rows takes memory that only the card can report."""
    body, used = Stage._body, pretended.used

    def run(stage, rows):
        if rows == 1030 and stage.ops.device.name == "Pretended":
            pretended.used, pretended.spike = used + kept, passing
        body(stage, rows)

    monkeypatch.setattr(Stage, "_body", run)
    monkeypatch.setattr(Worker, "_warm_up", lambda worker: None)


@pretending
def test_the_cache_gets_what_the_card_reports_after_the_largest_step(monkeypatch, tiny):
    pretended = PretendedCard(monkeypatch, total=2 * GIB, used=GIB // 8)
    costly_steps(monkeypatch, pretended, kept=GIB // 4, passing=GIB // 16)
    worker, plan = start(tiny, max_num_batched_tokens=1030, gpu_memory_utilization=0.5)
    held = worker.stage.states._buffers
    spare = GIB - GIB // 8 - GIB // 4 - GIB // 16 - UNTRIED_BYTES
    assert sum(each.nbytes for each in held) == pytest.approx(spare, rel=1e-4)
    assert worker.scheduler.pool.size == len(held[0]) > plan.pages


@pretending
def test_a_card_that_proves_too_full_for_the_context_says_what_fits(monkeypatch, tiny):
    pretended = PretendedCard(monkeypatch)
    costly_steps(monkeypatch, pretended, kept=GIB - UNTRIED_BYTES - (40 << 10), passing=0)
    with pytest.raises(StartupError, match=r"leaves 40.0 KiB .* --max-model-len \d\d,"):
        start(tiny, max_num_batched_tokens=1030, gpu_memory_utilization=1, max_model_len=512)


def test_the_front_takes_the_measured_cache_for_its_metrics_and_restarts(monkeypatch, tiny):
    def loading(engine, message, plain=Engine.loading):
        plain(engine, Ready(message.seconds, 9) if isinstance(message, Ready) else message)

    monkeypatch.setattr(Engine, "loading", loading)
    with LLM(tiny, backend="native", max_model_len=64) as llm:
        (replica,) = llm._engine.replicas
        assert llm._engine.plan.pages == replica._seat(replica).most_pages == 9


@pretending
def test_the_host_stays_within_a_step_of_the_card_during_a_long_prompt(monkeypatch, tiny):
    pretended = PretendedCard(monkeypatch)
    monkeypatch.setattr(Worker, "_warm_up", lambda worker: None)
    worker, _ = start(tiny, max_num_batched_tokens=4, kv_cache_memory_bytes=1 << 20)
    worker.scheduler.add(Sequence(requests(40, tokens=1)[0]))
    for _ in range(3):
        worker.run(worker.scheduler.plan())
    assert pretended.events == [True, True, False]


@pretending
def test_a_result_is_waited_for_only_when_it_is_read(monkeypatch):
    pretended = PretendedCard(monkeypatch)
    device = card.Gpu(0, 1)
    first, _ = (device.download(torch.tensor([n])) for n in (1, 2))
    assert pretended.events == [False, False]
    assert first() == [1] and pretended.events == [True, False]


@pretending
def test_a_fault_is_found_without_waiting(monkeypatch):
    pretended = PretendedCard(monkeypatch)
    ops = TritonOps("float32", 1, card.Gpu(0, 1))
    ops.check_queue()
    pretended.fault = RuntimeError("illegal memory access")
    with pytest.raises(RuntimeError, match="illegal"):
        ops.check_queue()
    assert not any(pretended.events)


@pretending
def test_a_rank_shows_that_it_waits_while_its_card_is_stuck(monkeypatch):
    """The front blames a hang on the ranks that are not waiting, or else on all."""
    pretended, waiting, seen = PretendedCard(monkeypatch), memoryview(bytearray(1)), []
    device = card.Gpu(0, 1, waiting)
    pretended.on_wait = lambda: seen.append(waiting[0])
    device.download(torch.tensor([1]))()
    assert seen == [1] and not waiting[0]
    for is_stuck in (False, True, False):
        pretended.is_stuck = is_stuck
        device.check_queue()
        assert waiting[0] == is_stuck


@pretending
@pytest.mark.parametrize("hip, pauses", [("7.1", 1), (None, 0)])
def test_rocm_lets_the_watchdog_drain_between_warming_and_capturing(monkeypatch, hip, pauses):
    pretended, events = PretendedCard(monkeypatch), []
    card.torch.version.hip = hip
    card.torch.distributed = SimpleNamespace(is_initialized=lambda: True)
    monkeypatch.setattr(card, "time", SimpleNamespace(sleep=lambda _: events.append("pause")))
    card.Gpu(0, 1).graphs([lambda: events.append("capture" if pretended.capturing else "warm")] * 2)
    assert events == ["warm"] * 2 + ["pause"] * pauses + ["capture"] * 2


@pytest.mark.parametrize("most_rows", [1, 3, 512, 1030, 2048, 16384])
def test_every_step_has_a_graph_that_wastes_little(most_rows):
    sizes = buckets(most_rows)
    assert sizes[0] == 1 and sizes[-1] == most_rows and len(sizes) <= 31
    for smaller, size in pairwise(sizes):
        assert smaller < size <= smaller * (1.25 if smaller >= 512 else 2)


@pretending
def test_the_trial_holds_every_graph_of_the_default_step_while_it_measures(monkeypatch, tiny):
    pretended = PretendedCard(monkeypatch, total=2 * GIB)
    monkeypatch.setattr(Worker, "_warm_up", lambda worker: None)
    pretended.graph_bytes = 1 << 20
    worker, _ = start(tiny, gpu_memory_utilization=0.5)
    assert len(worker.stage.model.hidden.value) == 2048
    graphs = 2 * len(buckets(2048)) + len(buckets(32))  # the embedding, the layers and the head
    spare = GIB - graphs * pretended.graph_bytes - UNTRIED_BYTES
    assert sum(each.nbytes for each in worker.stage.states._buffers) == pytest.approx(spare, 1e-4)
    assert len(start(tiny, backend="native")[0].stage.model.hidden.value) == 512


@pretending
@pytest.mark.parametrize("visible", [None, "0"])
def test_a_driver_that_torch_cannot_use_is_named(monkeypatch, visible):
    PretendedCard(monkeypatch, count=0)
    for name in card.VISIBILITY:
        monkeypatch.delenv(name, raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    card.torch.cuda.init = Mock(side_effect=RuntimeError("The NVIDIA driver is too old\nUpdate it"))
    with pytest.raises(StartupError, match="can use: The NVIDIA driver is too old; --backend"):
        card.check_gpus(1)


@pretending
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
    PretendedCard(monkeypatch, **machine)
    monkeypatch.delattr(StoredTensor, "rows")
    with pytest.raises(StartupError, match=cause):
        planned(tiny, max_num_batched_tokens=1)


@pretending
def test_a_head_too_wide_for_the_kernels_is_refused_before_loading(monkeypatch, tiny, tmp_path):
    PretendedCard(monkeypatch)
    folder = copy_model(tiny, tmp_path, head_dim=520)
    (folder / "model.safetensors").unlink()
    with pytest.raises(StartupError, match=r"attention heads are 520 wide.* at most 512"):
        planned(folder, load_format="dummy")


@pretending
@pytest.mark.parametrize("kernel, begin", [("attend", planned), ("multiply", start)])
def test_a_kernel_that_does_not_fit_stops_the_start(monkeypatch, tiny, kernel, begin):
    """Before any weight loads, if its tiles follow the model's widths."""

    def refuse(variant, hardware):
        if variant.kernel.name == kernel:
            raise StartupError(f"{variant} needs more shared memory")
        return pretended._compile(variant)

    pretended = PretendedCard(monkeypatch)
    monkeypatch.setattr(card.Variant, "compile", refuse)
    with pytest.raises(StartupError, match="needs more shared memory"):
        begin(tiny, max_num_batched_tokens=1, kv_cache_memory_bytes=1 << 20)


@pretending
def test_each_rank_needs_a_card(monkeypatch):
    PretendedCard(monkeypatch)
    with pytest.raises(StartupError, match="2 ranks need a GPU each, but torch sees only 1"):
        card.check_gpus(2)


@pretending
@pytest.mark.full
def test_asking_for_triton_without_a_gpu(tiny):
    command = [sys.executable, "-m", "stoker", "serve", tiny, "--backend", "triton", "--port", "0"]
    done = subprocess.run(command, env=UNINTERPRETED, capture_output=True, text=True)
    assert done.returncode and "finds no GPU" in done.stderr and "Traceback" not in done.stderr


@pretending
def test_the_default_backend_says_why_it_passes_over_a_gpu(monkeypatch, tiny, tmp_path):
    assert start(tiny, backend="auto")[1].why_no_gpu is None
    PretendedCard(monkeypatch, count=0)
    card.torch.cuda.init = Mock(side_effect=RuntimeError("The NVIDIA driver is too old"))
    monkeypatch.setattr(backends, "DRIVERS", [tmp_path])
    plan = start(tiny, backend="auto")[1]
    assert plan.backend.startswith("native") and "driver is too old" in plan.why_no_gpu
    assert start(tiny, backend="native")[1].why_no_gpu is None


def test_nvidias_driver_gives_its_version_through_nvml(monkeypatch):
    nvml = Mock(**{"nvmlInit_v2.return_value": 0})
    nvml.nvmlSystemGetDriverVersion = lambda text, size: setattr(text, "value", b"580.65.06")
    monkeypatch.setattr(card.ctypes, "CDLL", lambda name: nvml)
    monkeypatch.setattr(card.torch.version, "hip", None)
    assert card.driver_version() == "580.65.06"
    nvml.nvmlInit_v2.return_value = 18  # the library and the kernel module do not match
    assert card.driver_version().startswith("Linux ")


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


@pytest.mark.parametrize(
    "method", [pytest.param(None, marks=pytest.mark.full), "awq", "gptq", "fp8", "exl3"]
)
def test_dummy_weights_need_only_the_config(tiny, tmp_path, method):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).symlink_to(tiny / name)
    config = json.loads((tiny / "config.json").read_text())
    config["quantization_config"] = method and {"quant_method": method, "desc_act": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    if method:
        worker, plan = start(tmp_path, backend="native", load_format="dummy")
        assert " and " in plan.dtype and generate(worker, requests(5, tokens=3)).isfinite().all()
        return
    with LLM(tmp_path, load_format="dummy", backend="native") as llm:
        (result,) = llm.generate("a", SamplingParams(max_tokens=3, ignore_eos=True), use_tqdm=False)
    assert len(result.outputs[0].token_ids) == 3


@pytest.mark.parametrize(
    "ours, theirs",
    [
        ("glm-5.3-flash", "glm-5.3-flash-exl3-4bpw"),
        ("qwen3-next-80b", "qwen3-next-80b-a3b-instruct"),
    ],
)
def test_the_benchmarks_configs_mean_what_the_published_ones_do(tmp_path, ours, theirs):
    published = shared_file(f"reference/configs/{theirs}.config.json")
    (tmp_path / "config.json").symlink_to(published)
    got, want = read_config(ROOT / "benchmarks/configs" / ours), read_config(tmp_path)
    want.schemes = want.schemes or got.schemes  # Qwen's is published unquantised
    assert got == want
