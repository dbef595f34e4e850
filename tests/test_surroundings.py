"""Stoker beside a broken temporary folder, forked children, and pipes that nobody reads."""

import os
import shutil
import signal

import pytest

from support import full, serve, workers


@pytest.mark.parametrize("layout", ["", "-tp 2", full("-pp 2")])
def test_a_start_and_a_restart_need_no_temporary_folder(tiny, tmp_path, layout):
    scratch = tmp_path / ("longer than a Unix socket's path may be " * 3)
    scratch.mkdir()
    body = {"prompt": "a", "max_tokens": 8, "seed": 1}
    with serve(tiny, *layout.split(), env=os.environ | {"TMPDIR": str(scratch)}) as server:
        before = server.post("/v1/completions", **body)["choices"]
        shutil.rmtree(scratch)
        os.kill(workers(server.process.pid)[-1], signal.SIGKILL)
        assert server.post("/v1/completions", **body)["choices"] == before
        assert server.log.count("Worker crash") == 1
