"""A stand-in for torch.cuda and Triton's driver, so that `Gpu` itself runs without a GPU.

Kernels are interpreted. A graph is what it is on a GPU: a fixed list of launches, with the
addresses and numbers that they had when they were captured.
"""

import contextlib
import gc
import threading
import weakref
from types import SimpleNamespace
from unittest.mock import Mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget

from stoker.ops.triton.devices import gpu as gpu_device
from stoker.ops.triton.devices.interpreter import Interpreter
from stoker.ops.triton.kernel import Variant
from stoker.worker.startup import gpu

GIB = 1 << 30


class TorchCalls(TorchDispatchMode):
    """Notes every call to torch that does more than make a view."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view:
            self.names.add(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


class Graph:
    def __init__(self, fake_gpu):
        self.launches, self._fake_gpu = [], fake_gpu
        fake_gpu.graphs.add(self)

    def replay(self):
        self._fake_gpu.replays += 1
        for launch in self.launches:
            self._fake_gpu.run(*launch)


class FakeGpu:
    def __init__(self, monkeypatch, *, count=1, total=GIB, used=0, target=("cuda", 120)):
        self.compiled, self.pools, self.replays = [], set(), 0
        self.running = False  # start-up's launches are left out, since they are slow and unused
        self.used, self.spike = used, 0  # in bytes; a spike is what torch held and gave back
        self.events = []  # whether each has been waited for
        self.fault = None  # that asking after an event raises
        self.is_stuck = False  # so that no event is ever reached
        self.on_wait = lambda: None
        self.graph_bytes, self.graphs = 0, weakref.WeakSet()  # each live graph takes that much
        self.own_streams = set()  # the threads that have left the default stream
        self.launcher_threads = set()  # the names of those that have built a launcher
        self._interpreter, self.capturing = Interpreter(), None
        cuda = SimpleNamespace(
            is_available=lambda: count > 0,
            device_count=lambda: count,
            set_device=range(count).index,
            get_device_name=lambda index: "Pretended",
            mem_get_info=lambda: (total - self.used - len(self.graphs) * self.graph_bytes, total),
            memory_reserved=lambda: 0,
            max_memory_reserved=lambda: self.spike,
            reset_peak_memory_stats=lambda: setattr(self, "spike", 0),
            empty_cache=lambda: None,
            synchronize=lambda: None,
            init=Mock(side_effect=RuntimeError("No CUDA GPUs are available")),
            Stream=object,
            set_stream=lambda stream: self.own_streams.add(threading.current_thread()),
            Event=self._event,
            graph_pool_handle=object,
            CUDAGraph=lambda: Graph(self),
            graph=self._capture,
        )
        stand_in = SimpleNamespace(
            cuda=cuda,
            version=SimpleNamespace(cuda="13.0", hip=None),
            __version__=torch.__version__,
            float32=torch.float32,
            device=lambda kind, index: torch.device("cpu"),
            empty=lambda shape, dtype, pin_memory: torch.empty(shape, dtype=dtype),
        )
        limits = {"multiprocessor_count": 4, "max_shared_mem": 99 << 10}
        driver = SimpleNamespace(
            get_current_target=lambda: GPUTarget(*target, 32),
            utils=SimpleNamespace(get_device_properties=lambda index: limits),
            launcher_cls=lambda *_: self.launcher_threads.add(threading.current_thread().name),
        )
        monkeypatch.setattr(gpu_device, "torch", stand_in)
        monkeypatch.setattr(gpu_device, "driver", SimpleNamespace(active=driver))
        monkeypatch.setattr(gpu, "knobs", SimpleNamespace(runtime=SimpleNamespace(interpret=False)))
        monkeypatch.setattr(Variant, "compile", lambda variant, hardware: self._compile(variant))

    def run(self, kernel, grid, values):
        if self.capturing:
            self.capturing.launches.append((kernel, grid, values))
        elif self.running:
            self._interpreter.run(kernel, grid, values, 0, 0)

    def _event(self, enable_timing):
        place = len(self.events)
        return SimpleNamespace(
            record=lambda: self.events.append(False),
            elapsed_time=lambda later: 1.0,
            query=Mock(side_effect=self.fault or (lambda: not self.is_stuck)),
            synchronize=lambda: self.on_wait() or self.events.__setitem__(place, True),
        )

    def _compile(self, variant):
        self.compiled.append(variant)
        run = self.run

        class Compiled:
            src = metadata = None

            def __getitem__(self, grid):
                return lambda *values: run(variant.kernel, grid, values)

        return Compiled()

    @contextlib.contextmanager
    def _capture(self, graph, pool, capture_error_mode):
        assert not gc.isenabled(), "collecting a kernel would unload it, and spoil the capture"
        self.pools.add(pool)
        self.capturing = graph
        with TorchCalls() as calls:
            yield
        self.capturing = None
        assert not calls.names, "a step called torch, which this graph would not repeat"


def record_dry_runs(monkeypatch):
    """Returns a list to which the result of each start's dry run is added."""
    results = []
    dry_run_on = gpu.dry_run_on

    def run_and_record(*arguments):
        results.append(dry_run_on(*arguments))
        return results[-1]

    monkeypatch.setattr(gpu, "dry_run_on", run_and_record)
    return results
