"""Files leave the page cache only when a NUMA node is short of free memory."""

import os
from pathlib import Path

import pytest

from stoker.system.page_cache import PageCache
from support.machines import GIB, write_free_memory


@pytest.fixture
def dropped(monkeypatch):
    """The names of the files that were dropped. A tmpfs could not show it for real."""
    names = []

    def advise(descriptor, offset, length, advice):
        assert (offset, length, advice) == (0, 0, os.POSIX_FADV_DONTNEED)
        names.append(Path(f"/proc/self/fd/{descriptor}").readlink().name)

    monkeypatch.setattr(os, "posix_fadvise", advise)
    return names


@pytest.fixture
def page_cache(tmp_path):
    write_free_memory(tmp_path, 0, 10 * GIB)
    write_free_memory(tmp_path, 1, 3 * GIB)
    write_free_memory(tmp_path, 2, 0)  # It has none of this rank's threads.
    (tmp_path / "weights").touch()
    page_cache = PageCache([0, 1], tmp_path)
    page_cache.may_drop(tmp_path, ["weights", "deleted"])
    return page_cache


def test_files_are_dropped_once_a_node_fills_up(tmp_path, page_cache, dropped):
    page_cache.commit(GIB)
    assert dropped == []
    write_free_memory(tmp_path, 1, GIB)
    page_cache.commit(GIB)
    assert dropped == ["weights"]
    page_cache.commit(4096)  # Small matrices do not each cost a look.
    assert dropped == ["weights"]


def test_room_is_kept_for_the_kv_cache(tmp_path, page_cache, dropped):
    page_cache.reserve(4 * GIB)
    assert dropped == []
    write_free_memory(tmp_path, 1, 2 * GIB)
    page_cache.files_were_used()
    assert dropped == ["weights"]
