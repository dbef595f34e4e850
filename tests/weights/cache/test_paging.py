"""Weights that fit only by being mapped: `serve`'s start, and what `plan` says of it."""

import os
import shutil

import pytest

from stoker.contract.errors import StartupError
from stoker.ops.packing import Packer
from stoker.planner import command as plan
from stoker.planner import forecast
from stoker.weights.cache import store
from stoker.worker.startup import backends
from stoker.worker.startup.sizing import workspace_bytes
from support.commands import plan_facts
from support.weight_cache import Started, entries, mapped_entries, write_moe


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return write_moe(tmp_path_factory.mktemp("moe"), num_experts=16, moe_intermediate_size=512)


@pytest.fixture(scope="module")
def uncached(moe):
    return Started(moe)


@pytest.fixture
def leave_room(uncached, monkeypatch):
    """Leaves each replica its workspace, and this share of what the weights take."""

    def set_free_memory(share, replicas=1):
        declaration = uncached.worker.declaration
        free = workspace_bytes(declaration.settings, declaration)
        free += int(share * declaration.manifest.weight_bytes)
        for module in (backends, forecast):
            monkeypatch.setattr(module, "free_memory", lambda ceiling: replicas * free)

    return set_free_memory


def test_a_first_start_packs_straight_to_the_disk(moe, uncached, tmp_path, leave_room, monkeypatch):
    leave_room(0.4)
    with pytest.raises(StartupError, match="of memory is free"):
        Started(moe)
    held = []
    release = Packer.release_arena
    monkeypatch.setattr(store, "MOST_UNWRITTEN_BYTES", 100_000)
    monkeypatch.setattr(
        Packer, "release_arena", lambda self: (held.append(self.arena_bytes), release(self))
    )
    first = Started(moe, tmp_path)
    assert first.verbs == ["packing", "wrote", "mapped"] and mapped_entries(tmp_path)
    assert max(held) < 0.1 * sum(held) and first.bits == uncached.bits
    with pytest.raises(StartupError, match="updated weights would not fit"):
        first.worker.weights.check(first.worker.weights.files)

    usage = shutil.disk_usage(tmp_path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    second = Started(moe, tmp_path)
    assert second.verbs == ["mapped"] and second.bits == uncached.bits


def test_replicas_count_their_mapping_once(moe, uncached, tmp_path, leave_room):
    leave_room(0.7, replicas=2)
    started = Started(moe, tmp_path, replicas=2)
    assert not started.worker.declaration.model.store.pages_experts
    assert started.verbs == ["packing", "wrote", "mapped"] and started.bits == uncached.bits


def test_without_room_on_the_disk_the_start_says_so(moe, tmp_path, leave_room, monkeypatch):
    def fail(descriptor):
        raise OSError("the disk is full")

    leave_room(0.4)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(StartupError, match=r"do not fit in memory.* the disk is full"):
        Started(moe, tmp_path)
    assert not entries(tmp_path)
    usage = shutil.disk_usage(tmp_path)._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(StartupError, match=r"memory is free.* 50% of the free disk"):
        Started(moe, tmp_path)
    assert not plan_facts(moe, f"--weight-cache-dir {tmp_path}")["fits"]


def test_plan_says_what_paging_costs(moe, tmp_path, leave_room):
    line = f"--weight-cache-dir {tmp_path / 'cache'} --max-model-len 128"
    roomy = plan_facts(moe, line)
    assert not roomy["needs_weight_cache"] and not roomy["disk_bytes_read_per_token"]
    leave_room(0.4)
    assert not plan_facts(moe, f"{line} --no-weight-cache")["fits"]
    tight = plan_facts(moe, line)
    (rank,) = tight["ranks"]
    assert tight["fits"] and tight["needs_weight_cache"] and rank["total"] == rank["available"]
    assert 0.4 < rank["experts_on_disk"] / rank["paged_experts"] < 0.6
    assert rank["disk_read_per_token"] == pytest.approx(rank["experts_on_disk"] * 2 / 16, abs=1)
    assert tight["decode_tokens_per_second"] < roomy["decode_tokens_per_second"] / 5
    shown = "\n".join(plan._lines(tight))
    assert "paged in from disk" in shown and "--quantization int4" in shown
    assert not (tmp_path / "cache").exists()
