"""The folder's place and its share of the disk, and `stoker cache`."""

import errno
import json
import os
import shutil
import time
from pathlib import Path

import pytest

from stoker.args.parser import Parser
from stoker.cli import cache as command
from stoker.contract.errors import StartupError
from stoker.contract.settings import Settings
from stoker.weights.cache import keys
from stoker.weights.cache.folder import CacheFolder
from support.commands import ENVIRONMENT, stoker
from support.weight_cache import Started, entries

DTYPES = ("float16", "bfloat16", "float32")


@pytest.fixture(scope="module")
def filled(tiny, tmp_path_factory):
    """It has an entry for each dtype, last used 30, 20 and 10 days ago."""
    cache = tmp_path_factory.mktemp("filled")
    for dtype, days in zip(DTYPES, (30, 20, 10), strict=True):
        Started(tiny, cache, dtype=dtype)
        os.utime(entries(cache)[-1], (0, time.time() - days * 24 * 3600))
    return cache


@pytest.fixture
def cache(filled, tmp_path):
    return shutil.copytree(filled, tmp_path / "cache")


@pytest.fixture
def run(cache, capsys):
    def run_command(*words):
        parser = Parser()
        command.add_arguments(parser)
        command.run(parser.parse_args([*map(str, words), f"--weight-cache-dir={cache}", "--json"]))
        printed = json.loads(capsys.readouterr().out)
        return printed["removed" if "prune" in words else "entries"]

    return run_command


def dtypes(listed):
    return [each["weights"].partition(",")[0] for each in listed]


def test_the_place(monkeypatch):
    monkeypatch.setenv("HOME", "/home/u")
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert str(CacheFolder().path) == "/home/u/.cache/stoker/weights"
    monkeypatch.setenv("XDG_CACHE_HOME", "/x")
    assert str(CacheFolder().path) == "/x/stoker/weights"
    monkeypatch.setenv("STOKER_WEIGHT_CACHE_DIR", "/y")
    assert (str(CacheFolder().path), str(CacheFolder("~/z").path)) == ("/y", "/home/u/z")


def test_a_relative_folder_stays_where_it_was_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = Settings(model="", weight_cache_dir=Path("here"))
    monkeypatch.chdir("/")
    assert CacheFolder(settings.weight_cache_dir).path == tmp_path / "here"


def test_without_a_home_nothing_is_written_to_the_working_folder(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    started = Started(tiny, "~no-such-user/cache")
    assert "no home folder" in started.news[-1].text and not list(tmp_path.iterdir())


def test_a_folder_in_memory_takes_at_most_half_of_what_is_free():
    if " /dev/shm tmpfs " not in Path("/proc/self/mounts").read_text():
        pytest.skip("there is no tmpfs at /dev/shm")
    folder = CacheFolder("/dev/shm/not made")
    folder.check_room(1000, free_memory=2000)
    with pytest.raises(OSError, match="held in memory"):
        folder.check_room(1001, free_memory=2000)


def test_another_users_leftovers_stop_no_write(tiny, cache, run, monkeypatch):
    foreign = cache / f"{'a' * 24}-{'b' * 24}.partial"
    foreign.mkdir()
    remove, access = shutil.rmtree, os.access

    def remove_own(path, **options):  # Permissions would not stop root.
        if path == foreign:
            raise PermissionError(errno.EACCES, "Permission denied")
        remove(path, **options)

    monkeypatch.setattr(shutil, "rmtree", remove_own)
    monkeypatch.setattr(os, "access", lambda path, mode: path != foreign and access(path, mode))
    assert Started(tiny, cache, quantization="int8").verbs == ["wrote"]
    assert len(run("prune")) == 4
    with pytest.raises(StartupError, match="may not remove"):
        run("prune")


def test_the_least_recently_used_entry_makes_room(tiny, cache, run, monkeypatch):
    held = sum(entry.size for entry in CacheFolder(str(cache)).entries())
    monkeypatch.setattr(CacheFolder, "limit", lambda folder: held + 100)
    Started(tiny, cache, dtype="float16")
    started = Started(tiny, cache, quantization="int4")
    assert "and removed" in started.news[-1].text
    assert dtypes(run("list")) == ["int4", "float16", "float32"]


def test_the_limit_is_half_of_the_disk_that_others_leave(cache, monkeypatch):
    usage = shutil.disk_usage(cache)._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    folder = CacheFolder(str(cache))
    assert folder.limit() == (10**6 + sum(entry.size for entry in folder.entries())) // 2


def test_pruning_by_age_size_and_name(tiny, run):
    assert dtypes(run("prune", "--older-than", 25)) == ["float16"]
    newest, _ = run()
    assert dtypes(run("prune", "--max-size", newest["bytes"])) == ["bfloat16"]
    with pytest.raises(StartupError, match="no model or entry 'other'"):
        run("prune", "other")
    assert run("prune", tiny) == [newest] and not run()


def test_a_name_may_follow_a_flag_and_be_the_path_from_the_log(cache, run):
    assert dtypes(run("prune", "--older-than", 1, entries(cache)[1])) == ["bfloat16"]


def test_pruning_spares_what_is_in_use_and_what_is_not_an_entry(tiny, cache, run):
    (cache / "photos").mkdir()
    (cache / f"{'a' * 24}-{'b' * 24}.partial").mkdir()
    (entries(cache)[0] / "summary").write_text("from another release")
    started = Started(tiny, cache, dtype="float32")
    assert {each["state"] for each in run()} == {"in use", "unfinished", "unreadable", "ready"}
    assert len(run("prune")) == 3 and dtypes(run()) == ["float32"]
    assert (cache / "photos").exists() and started.bits


def test_the_tables_name_picks_one_of_two_releases_entries(tiny, cache, run, monkeypatch):
    monkeypatch.setattr(keys, "release", lambda: "99.0")
    Started(tiny, cache, dtype="float32")
    newest = command._table(run()).splitlines()[1].split()[0]
    assert [each["release"] for each in run("prune", newest)] == ["99.0"]


def test_the_tests_own_commands_leave_the_users_cache_alone():
    assert ENVIRONMENT["STOKER_NO_WEIGHT_CACHE"] == "1"


def test_the_table(tiny, cache):
    shown = stoker("cache", "--weight-cache-dir", cache).stdout
    assert shown.count(str(tiny)) == 3 and f"{cache} holds " in shown
