"""Stoker beside a broken temporary folder, forked children, and pipes that nobody reads."""

import contextlib
import fcntl
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
from functools import partial

import httpx
import pytest

from stoker.system.streams import BACKLOG_BYTES
from support.commands import STOKER, after_shell
from support.faults import actions
from support.faults.injection import Faults
from support.http.mock_server import mock_server
from support.http.server import serve
from support.marks import full
from support.processes import children, is_running, wait_for, worker_pids


@pytest.mark.parametrize("layout", ["", "-tp 2", full("-pp 2")])
def test_a_start_and_a_restart_need_no_temporary_folder(tiny, tmp_path, layout):
    scratch = tmp_path / ("longer than a Unix socket's path may be " * 3)
    scratch.mkdir()
    body = {"prompt": "a", "max_tokens": 8, "seed": 1}
    with serve(tiny, *layout.split(), env=os.environ | {"TMPDIR": str(scratch)}) as server:
        before = server.post("/v1/completions", **body)["choices"]
        shutil.rmtree(scratch)
        os.kill(worker_pids(server.process.pid)[-1], signal.SIGKILL)
        assert server.post("/v1/completions", **body)["choices"] == before
        assert server.log.count("Worker crash") == 1


def run_python(program, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(program), *map(str, arguments)]
    return subprocess.run(command, text=True, timeout=120, **options)


def test_a_forked_child_neither_ends_nor_uses_its_parents_worker(tiny):
    program = """
        import os, sys
        from stoker import LLM, SamplingParams

        def answer():
            return llm.generate("a", SamplingParams(seed=1), use_tqdm=False)[0].outputs

        def close_and_exit():
            llm.close()
            os._exit(0)

        llm = LLM(sys.argv[1], max_model_len=64)
        before = answer()
        for ending in (sys.exit, close_and_exit, answer):
            if not os.fork():
                ending()
            os.wait()
            assert answer() == before
    """
    done = run_python(program, tiny, capture_output=True)
    assert done.returncode == 0 and "Worker crash" not in done.stderr, done.stderr
    assert done.stderr.count("cannot be used after a fork") == 1


def test_a_forked_child_does_not_keep_its_dead_parents_worker_alive(tiny):
    program = """
        import os, sys
        from stoker import LLM

        llm = LLM(sys.argv[1], max_model_len=64)
        if os.fork():
            print(flush=True)
        sys.stdin.read()
        os._exit(0)
    """
    command = [sys.executable, "-c", textwrap.dedent(program), tiny]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (worker,), started = worker_pids(parent.pid), children(parent.pid)
        parent.kill()
        wait_for(lambda: not is_running(worker))
        assert [is_running(pid) for pid in started if pid != worker] == [True]


@pytest.mark.parametrize("words", ["--version", "serve --help", "plan MODEL"])
def test_a_command_is_quiet_when_its_stdout_is_closed_or_its_reader_has_gone(tiny, words):
    command = [*STOKER, *(tiny if word == "MODEL" else word for word in words.split())]
    options = {"stderr": subprocess.PIPE, "timeout": 120}
    options["env"] = os.environ | {"PYTHONUNBUFFERED": ""}
    closed = subprocess.run(after_shell("exec >&-", command), **options)
    assert (closed.returncode, closed.stderr) == (0, b"")
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        broken = subprocess.run(command, stdout=pipe, **options)
    assert (broken.returncode, broken.stderr) == (128 + signal.SIGPIPE, b"")


def test_llm_works_with_all_three_streams_closed(tiny):
    program = """
        import sys
        from stoker import LLM, SamplingParams

        llm = LLM(sys.argv[1], max_model_len=64, enable_step_profile=True)
        (result,) = llm.generate("a", SamplingParams(max_tokens=7, ignore_eos=True))
        sys.exit(len(result.outputs[0].token_ids))
    """
    command = [sys.executable, "-c", textwrap.dedent(program), tiny]
    assert subprocess.run(after_shell("exec <&- >&- 2>&-", command), timeout=120).returncode == 7


@pytest.mark.parametrize("kind", ["pipe", full("socket")])
def test_a_server_goes_on_whatever_the_reader_of_its_stderr_does(tiny, tmp_path, kind):
    def read_to(pattern):
        lines = []
        for line in log:
            lines.append(line)
            if found := re.search(pattern, line):
                return found
        raise AssertionError("".join(lines))

    def answer():
        reply = http.post("/v1/completions", json={"prompt": "a", "seed": 1, "max_tokens": 2})
        return reply.json()["choices"]

    faults = Faults(tmp_path)
    ends = os.pipe() if kind == "pipe" else [each.detach() for each in socket.socketpair()]
    server = subprocess.Popen(
        after_shell("exec >&-", [*STOKER, "serve", tiny, "--port", "0"]),
        stderr=ends[1],
        env=os.environ | faults.environment,
    )
    os.close(ends[1])
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(server.wait)
        cleanup.callback(server.kill)
        log = cleanup.enter_context(os.fdopen(ends[0]))
        url = read_to(r"Ready in .* at (\S+)")[1]
        http = cleanup.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=60))
        usual = answer()

        # The worker fills the pipe and the backlog. The front then logs requests and a crash.
        chatter = partial(actions.flood_stderr, num_lines=BACKLOG_BYTES)
        faults.on_step(chatter)
        assert answer() == usual
        faults.on_step(actions.kill, once=True)
        assert answer() == usual

        assert int(read_to(r"(\d+) bytes of log were dropped")[1]) > BACKLOG_BYTES
        http.get("/version")
        read_to("GET /version")

        faults.on_step(chatter)
        assert answer() == usual
        if kind == "socket":
            log.close()
            assert answer() == usual
        server.terminate()
        assert server.wait(60) == 0


def test_run_batch_ends_though_its_stderr_is_a_full_pipe(tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps({"custom_id": "a", "url": "/v1/completions", "body": {}}))
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb"), os.fdopen(writer, "wb", buffering=0) as pipe:
        pipe.write(b"a" * fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ))
        with mock_server(lambda body: (200, {})) as server:
            command = [*STOKER, "run-batch", "-i", source, "-o", target, "--url", server.url]
            subprocess.run(command, stderr=pipe, timeout=60, check=True)
    assert json.loads(target.read_text())["response"]["status_code"] == 200
