"""How large the KV cache and the context are made when no flag says."""

import pytest

from stoker.contract.errors import StartupError
from stoker.contract.settings import Settings
from stoker.worker.startup.declaration import declare
from stoker.worker.startup.sizing import FreeMemory, choose_sizes
from support.checkpoints.tiny import TINY_PAGE_BYTES
from support.http.server import serve
from support.worker.declaring import read_checkpoint


def test_with_no_length_given_one_that_fits_is_picked_and_said(tiny):
    with serve(tiny, "--kv-cache-memory-bytes", 10 * TINY_PAGE_BYTES) as server:
        assert "max_model_len is 160, the most that fits" in server.log
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 160
        reply = server.post("/v1/completions", prompt="a", max_tokens=999, ignore_eos=True, n=2)
        assert reply["usage"]["completion_tokens"] == 2 * 159


def test_the_default_cache_is_half_of_what_is_left(tiny):
    def sizes(free, **changes):
        settings = Settings(model="", dtype="bfloat16", **changes)
        declaration = declare(settings, read_checkpoint(tiny), rank=0)
        return choose_sizes(settings, declaration, FreeMemory(free))

    assert sizes(2**31).pages[0] - sizes(2**30).pages[0] == 2**29 // TINY_PAGE_BYTES
    tight = 2**30 - (2 * sizes(2**30).pages[0] - 100) * TINY_PAGE_BYTES  # leaves 100 or 101 pages
    assert sizes(tight) == ((50,), 800, 128)
    assert sizes(tight, max_model_len=1200) == ((75,), 1200, 128)
    with pytest.raises(StartupError, match=r"use --max-model-len 16(00|16)$"):
        sizes(tight, max_model_len=2000)
    with pytest.raises(StartupError, match=r"only 1\.0 KiB of memory is free"):
        sizes(1024)
