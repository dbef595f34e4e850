"""Threads are pinned and memory is placed, as far as a machine with one NUMA node can show."""

import mmap
import os
import re
from pathlib import Path

import numpy as np
import pytest

from stoker.ops.layouts import RUN, Layout, MatrixShape, padded
from stoker.ops.native import NativeOps
from stoker.ops.placement import PlacedOps
from stoker.ops.rows import Floats, Part, Trellis
from stoker.ops.threads import Cluster
from stoker.system import page_cache
from stoker.weights.cache.entry import PART_ALIGNMENT
from stoker.weights.cache.folder import CacheFolder
from stoker.worker.startup import thread_plan
from support.marks import full
from support.weight_cache import Started, mapped_entries, write_moe

CPUS = sorted(os.sched_getaffinity(0))
CLUSTERS = [
    Cluster(2, frozenset(CPUS[:1]), node=0),
    Cluster(1, frozenset(CPUS[-1:]), node=1),
    Cluster(1, frozenset(CPUS[-1:]), node=1, speed=0.5),
]


@pytest.fixture
def ops():
    return PlacedOps("bfloat16", 4, CLUSTERS, [0, 1], squeeze=True)


def page_faults(ops):
    stats = [Path(f"/proc/self/task/{each}/stat").read_text() for each in ops._pool.thread_ids()]
    return np.array([int(stat.rpartition(")")[2].split()[7]) for stat in stats])


def test_all_threads_but_the_caller_are_pinned(ops):
    masks = [sorted(os.sched_getaffinity(each)) for each in ops._pool.thread_ids()]
    assert masks == [CPUS, CPUS[:1], CPUS[-1:], CPUS[-1:]]


@pytest.mark.parametrize(
    "column, outputs, sevenths", [(0, 7, [2, 2, 2, 1]), (3, 4, [0, 1, 2, 1]), (0, 3, [2, 1, 0, 0])]
)
def test_each_thread_first_touches_its_own_share(ops, column, outputs, sevenths):
    """A page lies in the node of the thread that faults it in."""
    unit, inputs = 256, 1024
    values = np.random.default_rng(0).random((outputs * unit, inputs), np.float32)
    rows = [Floats(values.view(np.uint8), "float32")]
    part = Part(Layout.plain("float32"), outputs * unit, rows, column=column * unit)
    shape = MatrixShape(7 * unit, inputs)
    packed = list(NativeOps("float32", 1).packer.pack(shape, [[part]]))
    before = page_faults(ops)
    (placed,) = ops.packer.localise(shape, packed)
    units = (page_faults(ops) - before) * mmap.PAGESIZE / (unit * inputs * 4)
    assert units.round().tolist() == sevenths
    assert np.array_equal(placed.memory, packed[0].memory)


def test_large_buffers_are_interleaved(ops):
    if not ops.interleaves:
        pytest.skip("this system refuses mbind")

    def policy(buffer):
        lines = re.findall(r"^(\w+) (\w+)", Path("/proc/self/numa_maps").read_text(), re.M)
        return [name for start, name in lines if int(start, 16) <= buffer.ctypes.data][-1]

    large, small = ops.buffer((1024, 4096)), ops.buffer((16, 16))
    assert (policy(large), policy(small)) == ("interleave", "default")


@pytest.mark.parametrize(
    "nodes, quantization", [([0, 1], None), full([0, 1], "int4"), full([0], None)]
)
def test_placed_weights_give_the_same_bits(tmp_path, monkeypatch, nodes, quantization):
    model, cache = write_moe(tmp_path / "model"), str(tmp_path / "cache")
    want = Started(model, quantization=quantization).bits
    plan = thread_plan.plan_threads(4)._replace(clusters=CLUSTERS, nodes=nodes)
    monkeypatch.setattr(thread_plan, "plan_threads", lambda threads: plan)
    cold = Started(model, cache, quantization=quantization)
    warm = Started(model, cache, quantization=quantization)
    assert (cold.verbs, warm.verbs) == (["wrote"], ["mapped"])
    assert cold.bits == warm.bits == want
    assert not mapped_entries(cache)  # The weights have been copied out of it.
    for started in cold, warm:
        names = {path.name for path in started.worker.ops.page_cache.files}
        assert names >= {"model.safetensors", "weights"}


def test_an_entry_is_not_dropped_before_it_is_read(tmp_path, monkeypatch):
    """Other files fill the nodes of most servers, which must not send a start to the disk."""
    model, cache = write_moe(tmp_path / "model"), str(tmp_path / "cache")
    Started(model, cache)
    plan = thread_plan.plan_threads(4)._replace(clusters=CLUSTERS, nodes=[0, 1])
    monkeypatch.setattr(thread_plan, "plan_threads", lambda threads: plan)
    monkeypatch.setattr(page_cache, "node_memory", lambda root, node: {"MemFree": 0})
    monkeypatch.setattr(page_cache, "BYTES_PER_LOOK", 0)
    lengths = []

    def advise(descriptor, offset, length, advice):
        if Path(f"/proc/self/fd/{descriptor}").readlink().name == "weights":
            lengths.append(length)

    monkeypatch.setattr(os, "posix_fadvise", advise)
    Started(model, cache)
    (entry,) = CacheFolder(cache).entries()
    assert lengths == sorted(lengths) and 0 < lengths[0] < lengths[-1]
    assert padded(lengths[-1], PART_ALIGNMENT) == entry.summary().index_offset


def test_room_is_made_again_after_every_load(ops, monkeypatch):
    """A wake-up and a weight update read the files again."""
    dropped = []
    ops.page_cache.may_drop(Path(__file__).parent, [Path(__file__).name])
    monkeypatch.setattr(page_cache, "node_memory", lambda root, node: {"MemFree": 0})
    monkeypatch.setattr(os, "posix_fadvise", lambda *arguments: dropped.append(arguments))
    ops.loaded()
    assert len(dropped) == 1


def random_part(kind, outputs, inputs, seed):
    random = np.random.default_rng(seed)
    if kind == "trellis":
        stored = padded(outputs, RUN)
        data = random.integers(0, 256, (inputs // 16, stored * 8), np.uint8)  # 4 bits a weight
        rows = Trellis(data, np.ones(inputs, "f4"), np.ones(stored, "f4"), 0, outputs)
        return Part(Layout("trellis", 4, codebook="3inst"), outputs, [rows])
    layout = Layout.plain(kind) if kind == "bfloat16" else Layout.rounded(kind, inputs)
    values = random.standard_normal((outputs, inputs), np.float32)
    return Part(layout, outputs, [Floats(values.view(np.uint8), "float32")])


@pytest.mark.parametrize("kind", ["bfloat16", "int4", "trellis"])
@pytest.mark.parametrize("outputs", [24, 600])
def test_experts_in_three_nodes_give_the_same_bits(kind, outputs):
    """Neither size divides evenly among the nodes, and the first leaves two of them nothing."""
    shape = MatrixShape(outputs, 128, experts=5)
    experts = [[random_part(kind, outputs, shape.inputs, seed)] for seed in range(shape.experts)]
    x = np.random.default_rng(0).standard_normal((3, shape.experts * shape.inputs), np.float32)
    clusters = [Cluster(2, frozenset(CPUS), node) for node in range(3)]
    results = np.full((2, len(x), shape.experts * outputs), np.nan, np.float32)
    backends = NativeOps("bfloat16", 1), PlacedOps("bfloat16", 6, clusters, [0, 1, 2], squeeze=True)
    for ops, out in zip(backends, results, strict=True):
        ops.linear(out, x, ops.matrix(shape, experts))
    assert np.array_equal(*results)
