"""The model of scaling in benchmarks/, on costs for which the answer is known."""

import argparse
import importlib
import re
import shutil
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def model(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("scaling_model")


def launch(serial, *shares):
    """Returns a launch of one job, in which each share is a list of its claims' times."""
    claims = [(share, 0, 1, time) for share, times in enumerate(shares) for time in times]
    return serial + sum(map(sum, shares)), [(len(claims), False, 0, claims)]


def test_a_launch_takes_its_serial_time_its_longest_share_and_a_barrier(model):
    prediction = model.predict_launch(launch(7, [100], [100], [130], [100]), 4, 10)
    assert prediction == (7 + 130 + 20, 7, 20, [(4, 150)])


def test_a_job_of_one_task_is_serial_and_has_no_barrier(model):
    assert model.predict_launch(launch(7, [100]), 64, 10) == (107, 107, 0, [(1, 100)])


def test_an_idle_thread_steals_in_its_team_at_once_and_from_another_later(model):
    assert model.predict_launch(launch(0, [100, 100], [50]), 2, 10).time == 50 + 10 + 100 + 10
    busy_team, idle_team = [[9000, 100], *[[9000]] * 7], [[500]] * 8
    prediction = model.predict_launch(launch(0, *busy_team, *idle_team), 16, 0)
    assert prediction.time == 9000
    busy_team[0] = [9000, 8000]
    prediction = model.predict_launch(launch(0, *busy_team, *idle_team), 16, 0)
    assert prediction.time == 500 + model.PATIENCE + 8000


def test_a_delay_that_moves_from_task_to_task_is_left_out(model):
    repeats = [launch(5, [900], [100]), launch(5, [100], [900]), launch(800, [100], [100])]
    assert model.predict_typical(repeats, 2, 0).time == 105
    repeats[2] = launch(5, [100, 100], [100])  # Another cut cannot be compared task by task.
    assert model.predict_typical(repeats, 2, 0).time == 905


@pytest.mark.full
@pytest.mark.parametrize("shape", ["decode", "mtp", "prefill"])
@pytest.mark.parametrize("name", ["qwen3-next-80b", "glm-5.3-flash"])
def test_the_script_runs_on_a_tiny_model(model, monkeypatch, tmp_path, capsys, name, shape):
    scaling = importlib.import_module("scaling")
    (tmp_path / name).mkdir()
    shutil.copy(BENCHMARKS / f"configs/tiny/{name}.json", tmp_path / name / "config.json")
    monkeypatch.setattr(scaling, "CONFIGS", tmp_path)
    monkeypatch.setattr(scaling, "second_core_slowdown", lambda cores: 1)
    monkeypatch.setenv("STOKER_THREADS", "2")
    own = scaling.SHAPES[shape]._replace(num_cached_tokens=64)
    monkeypatch.setitem(scaling.SHAPES, "mtp", own)
    monkeypatch.setattr(scaling, "MAX_TOKENS", 600)
    worker, lister = scaling.start(name, has_mtp=own.has_mtp)
    options = {"rounds": 1, "seconds": 0, "barrier": 0.1, "bandwidth": float("inf"), "ops": 99}
    args = argparse.Namespace(threads=[8], explain=8, cores=[0, 1], **options)
    scaling.measure(worker, lister, scaling.SLICES[name], own, args)
    printed = capsys.readouterr().out
    assert re.search(r"[\d.]+ by measurement. Predicted:(\n +[\d.]+ \(.*){2}", printed)
    assert {"moe", "delta_rule", "Python"} <= set(printed.split())
    assert ("copy" in printed.split()) == own.has_mtp
