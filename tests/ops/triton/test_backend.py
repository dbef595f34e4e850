"""The Triton backend and its `Gpu` device, mostly on a fake GPU."""

from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from stoker.contract.errors import StartupError
from stoker.ops.backend import Backend
from stoker.ops.torch import TorchOps
from stoker.ops.triton.backend import TritonOps, buckets
from stoker.ops.triton.devices import gpu as card
from support.kernels.fake_gpu import FakeGpu
from support.marks import needs_fake_gpu


def test_no_op_falls_to_its_reference():
    """Those that are left only make views, or allocate and upload."""
    ops = {*Backend.__abstractmethods__, "rotate_and_cache", "enter_streams"}
    left = {name for name in ops if getattr(TritonOps, name) is getattr(TorchOps, name)}
    assert left == {"kv_cache", "row_cache", "adapter_weights", "write_adapter"}


@needs_fake_gpu
def test_a_result_is_waited_for_only_when_it_is_read(monkeypatch):
    pretended = FakeGpu(monkeypatch)
    device = card.Gpu(0, 1)
    first, _ = (device.download(torch.tensor([n])) for n in (1, 2))
    assert pretended.events == [False, False]
    assert first() == [1] and pretended.events == [True, False]


@needs_fake_gpu
def test_a_fault_is_found_without_waiting(monkeypatch):
    pretended = FakeGpu(monkeypatch)
    ops = TritonOps("float32", 1, card.Gpu(0, 1))
    ops.check_queue()
    pretended.fault = RuntimeError("illegal memory access")
    with pytest.raises(RuntimeError, match="illegal"):
        ops.check_queue()
    assert not any(pretended.events)


@needs_fake_gpu
def test_a_rank_shows_that_it_waits_while_its_card_is_stuck(monkeypatch):
    """The front blames a hang on the ranks that are not waiting, or else on all."""
    pretended, waiting, seen = FakeGpu(monkeypatch), memoryview(bytearray(1)), []
    device = card.Gpu(0, 1, waiting)
    pretended.on_wait = lambda: seen.append(waiting[0])
    device.download(torch.tensor([1]))()
    assert seen == [1] and not waiting[0]
    for is_stuck in (False, True, False):
        pretended.is_stuck = is_stuck
        device.check_queue()
        assert waiting[0] == is_stuck


@needs_fake_gpu
@pytest.mark.parametrize("hip, pauses", [("7.1", 1), (None, 0)])
def test_rocm_lets_the_watchdog_drain_between_warming_and_capturing(monkeypatch, hip, pauses):
    pretended, events = FakeGpu(monkeypatch), []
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


@needs_fake_gpu
@pytest.mark.parametrize("visible", [None, "0"])
def test_a_driver_that_torch_cannot_use_is_named(monkeypatch, visible):
    FakeGpu(monkeypatch, count=0)
    for name in card.VISIBILITY:
        monkeypatch.delenv(name, raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    card.torch.cuda.init = Mock(side_effect=RuntimeError("The NVIDIA driver is too old\nUpdate it"))
    with pytest.raises(StartupError, match="can use: The NVIDIA driver is too old; --backend"):
        card.check_gpus(1)


@needs_fake_gpu
def test_each_rank_needs_a_card(monkeypatch):
    FakeGpu(monkeypatch)
    with pytest.raises(StartupError, match="2 ranks need a GPU each, but torch sees only 1"):
        card.check_gpus(2)


def test_nvidias_driver_gives_its_version_through_nvml(monkeypatch):
    nvml = Mock(**{"nvmlInit_v2.return_value": 0})
    nvml.nvmlSystemGetDriverVersion = lambda text, size: setattr(text, "value", b"580.65.06")
    monkeypatch.setattr(card.ctypes, "CDLL", lambda name: nvml)
    monkeypatch.setattr(card.torch.version, "hip", None)
    assert card.driver_version() == "580.65.06"
    nvml.nvmlInit_v2.return_value = 18  # the library and the kernel module do not match
    assert card.driver_version().startswith("Linux ")
