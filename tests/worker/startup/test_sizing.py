"""How large the KV cache and the context are made when no flag says."""

import pytest

from stoker.contract.errors import StartupError
from stoker.contract.settings import Settings
from stoker.models.config import read_config
from stoker.models.decoder import Decoder
from stoker.weights.blueprint import Blueprint
from stoker.weights.checkpoint import read_headers
from stoker.worker.startup.sizing import choose_sizes
from support.checkpoints.tiny import TINY_PAGE_BYTES
from support.http.server import serve


def test_with_no_length_given_one_that_fits_is_picked_and_said(tiny):
    with serve(tiny, "--kv-cache-memory-bytes", 10 * TINY_PAGE_BYTES) as server:
        assert "max_model_len is 160, the most that fits" in server.log
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 160
        reply = server.post("/v1/completions", prompt="a", max_tokens=999, ignore_eos=True, n=2)
        assert reply["usage"]["completion_tokens"] == 2 * 159


def test_the_default_cache_is_half_of_what_is_left(tiny):
    config, plan = read_config(tiny), Blueprint(read_headers(tiny), "bfloat16")
    Decoder(plan, config)

    def sizes(free, **settings):
        return choose_sizes(Settings(model="", **settings), config, plan, free)

    assert sizes(2**31).pages - sizes(2**30).pages == 2**29 // TINY_PAGE_BYTES
    tight = 2**30 - (2 * sizes(2**30).pages - 100) * TINY_PAGE_BYTES  # leaves 100 or 101 pages
    assert sizes(tight) == (50, 800, 128)
    assert sizes(tight, max_model_len=1200) == (75, 1200, 128)
    with pytest.raises(StartupError, match=r"use --max-model-len 16(00|16)$"):
        sizes(tight, max_model_len=2000)
    with pytest.raises(StartupError, match=r"only 1\.0 KiB of memory is free"):
        sizes(1024)
