"""Installing into an empty environment outside the checkout. This installs what is committed."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import pytest

from support.files import ROOT, SMOL, downloaded
from support.http.server import Server, serve
from support.kernels.triton_backend import UNINTERPRETED
from support.processes import wait_for

pytestmark = pytest.mark.full


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_install_is_small_and_answers(tmp_path, source):
    model, environment, target = downloaded(SMOL), tmp_path / "env", f"git+file://{ROOT}"
    if source == "wheel":
        subprocess.run(
            [sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, target], check=True
        )
        (target,) = tmp_path.glob("stoker-*.whl")
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    subprocess.run(
        [environment / "bin/pip", "install", "--quiet", target], check=True, cwd=tmp_path
    )

    size = sum(path.lstat().st_size for path in environment.rglob("*"))
    print(f"installed from {source}: {size / 1e6:.0f} MB")
    assert size < 300e6
    packages = {path.name for path in environment.glob("lib/*/site-packages/*")}
    assert "stoker" in packages and not {"torch", "transformers"} & packages
    with serve(model, command=[environment / "bin/stoker"], cwd=tmp_path) as server:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.post("/v1/chat/completions", messages=question, temperature=0)
    assert "Paris" in reply["choices"][0]["message"]["content"]


def test_the_readmes_commands_work_on_a_fresh_clone(tmp_path):
    """The suite cannot run all of itself, so `make test` gets one file."""
    assert re.findall(r"^make \w+", (ROOT / "README.md").read_text(), re.M) == [
        "make run",
        "make test",
    ]
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path], check=True)
    log = tmp_path / "log"
    with log.open("w") as file:
        words = ["make", "run", "ARGS=--port 0"]
        process = subprocess.Popen(words, cwd=tmp_path, stdout=file, stderr=file, process_group=0)
    try:
        wait_for(lambda: "Ready in" in log.read_text() or process.poll() is not None, 1800)
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = Server(process, log).post("/v1/chat/completions", messages=question, temperature=0)
        assert "Paris" in reply["choices"][0]["message"]["content"]
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    subprocess.run(["make", "test", "ARGS=tests/cli/test_commands.py"], cwd=tmp_path, check=True)


def test_the_gpu_targets_need_no_index_once_they_have_their_wheels(tmp_path):
    """This environment stands for the GPU machine's, which needs no C++ compiler."""
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path], check=True)
    make = ["make", "-C", tmp_path, f"PYTHON={sys.executable}"]
    subprocess.run([*make, "gpu-wheels"], check=True)
    assert not [*tmp_path.glob("wheels/torch-*")]

    offline = UNINTERPRETED | {"PIP_NO_INDEX": "1", "CXX": "false"}
    done = subprocess.run([*make, "prove-gpu"], env=offline, capture_output=True, text=True)
    assert "finds no GPU" in done.stderr, done.stderr
    assert not (tmp_path / ".venv").exists()


def test_the_gpus_tests_import_nothing_that_only_other_tests_need():
    absent = ["anthropic", "jsonschema", "nanobind", "openai", "playwright", "ray", "schemathesis"]
    script = f"import sys, pytest; sys.modules |= dict.fromkeys({absent}); sys.exit(pytest.main())"
    words = [sys.executable, "-c", script, "-m", "gpu", "--collect-only", "--quiet"]
    plain = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(words, cwd=ROOT, env=plain, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "test_graphs_against_eager" in done.stdout
