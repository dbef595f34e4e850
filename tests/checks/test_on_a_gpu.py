"""`doctor`'s cases and a first start's check, through `Gpu` on a fake GPU."""

import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from stoker.checks.passes import FOLDER
from stoker.checks.triton import TritonExamination
from stoker.contract.errors import StartupError
from stoker.contract.settings import Settings
from stoker.ops.triton.backend import TritonOps
from stoker.ops.triton.devices import gpu as card
from stoker.worker.doctor.run import declare_without_weights
from stoker.worker.loop import Worker
from stoker.worker.startup.dry_run import trace
from support.kernels.fake_gpu import FakeGpu
from support.kernels.triton_backend import ON_GPU

pytestmark = pytest.mark.skipif(ON_GPU, reason="it stands in for a card")

SMALL = {"backend": "triton", "dtype": "float32", "max_model_len": 32, "max_num_batched_tokens": 1}


@pytest.fixture
def pretended(monkeypatch):
    monkeypatch.setattr(card, "FLUSH_BYTES", 64)
    monkeypatch.setattr(card.Gpu, "timed_side", 16)
    return FakeGpu(monkeypatch)


def examine(pretended, folder, op_names):
    """Returns the result of each op's first case. The stand-in refuses torch's calls in a graph."""
    settings = Settings(model=str(folder), **SMALL)
    ops = TritonOps("float32", 1, card.Gpu(0, 1))
    examination = TritonExamination(
        ops, trace(ops, declare_without_weights(settings, 0)), settings, threads=1
    )
    examination.prepare()
    pretended.running = True
    cases = [next(case for case in examination.cases if case.call.op == op) for op in op_names]
    return [examination.run(case, rank=0) for case in cases]


def test_on_rocm_an_op_is_timed_with_no_pause_and_the_library_with_no_graph(
    monkeypatch, pretended, tiny
):
    card.torch.version.hip = "7.1"
    card.torch.distributed = SimpleNamespace(is_initialized=lambda: True)
    monkeypatch.setattr(card, "time", clock := Mock())
    (result,) = examine(pretended, tiny, ["linear"])
    assert result.fault is None and result.seconds == result.library_seconds == 1e-3
    assert pretended.replays == card.TIMED_RUNS and not clock.sleep.called


@pytest.mark.parametrize("kernel, op", [("attend", "attention"), ("rope_angles", "rope_angles")])
def test_a_kernel_that_does_not_compile_fails_only_its_own_op(
    monkeypatch, pretended, tiny, kernel, op
):
    def refuse(variant, hardware):
        if variant.kernel.name == kernel:
            raise StartupError(f"Triton cannot compile {variant}")
        return pretended._compile(variant)

    monkeypatch.setattr(card.Variant, "compile", refuse)
    refused, other = examine(pretended, tiny, [op, "embed"])
    assert f"cannot run: Triton cannot compile {kernel}(" in refused.fault and other.fault is None


@pytest.mark.full
def test_a_first_start_checks_on_a_stream_of_its_own(monkeypatch, pretended, tiny, tmp_path):
    """Only the launches of a thread that has left the default stream are run."""
    run = pretended.run

    def run_on_own_stream(*launch):
        pretended.running = threading.current_thread() in pretended.own_streams
        run(*launch)

    monkeypatch.setattr(pretended, "run", run_on_own_stream)
    monkeypatch.setattr(Worker, "_warm_up", lambda worker: None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    messages = []
    Worker.alone(Settings(model="", **SMALL), tiny, messages.append)
    assert messages[0].checks_kernels and len([*(tmp_path / FOLDER).iterdir()]) == 1
    assert threading.current_thread() not in pretended.own_streams
