"""How `make prove-gpu` keeps its checks apart, within its time, and on the record."""

import time

import pytest

from support.files import ROOT


@pytest.fixture
def prove_gpu(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import prove_gpu

    return prove_gpu


def test_each_check_leaves_its_outcome_and_what_it_had_said(prove_gpu, tmp_path):
    def check(name, program, **options):
        return prove_gpu.Check(name, ["-c", program], f"{name}.txt", 1, **options)

    ending = [
        check("crashes", "import os; print('begun'); os.kill(os.getpid(), 9)"),
        check("passes", "print('fine')", shares_file=True),
        check("skips", "print('1 skipped in 0.1s')", shares_file=True),
    ]
    hangs = check("hangs", "import time; print('so far'); time.sleep(600)")
    runner = prove_gpu.CheckRunner(tmp_path, time.time())
    runner.begin([*ending, hangs])
    for each in ending:
        runner.run(each, time.time() + 60)
    deadline = time.time() + 3
    runner.run(hangs, deadline)
    runner.run(ending[1], deadline)

    assert runner.outcomes == ["FAILED", "passed", "SKIPPED", "CUT OFF", "NOT RUN"]
    assert "CUT OFF  hangs" in (tmp_path / "summary.txt").read_text()
    assert (tmp_path / "crashes.txt").read_text() == "begun\n"
    assert (tmp_path / "hangs.txt").read_text() == "so far\n"
    assert (tmp_path / "passes.txt").read_text().split() == ["====", "passes", "fine"]


def test_one_gpu_stands_in_for_the_first_of_two_ranks(prove_gpu):
    assert prove_gpu.doctor_check("qwen3-next-80b", num_gpus=1).python_args[-2:] == ["--rank", "0"]
    assert "--rank" not in prove_gpu.doctor_check("qwen3-next-80b", num_gpus=2).python_args
    assert "--rank" not in prove_gpu.doctor_check("dense-8b", num_gpus=1).python_args
