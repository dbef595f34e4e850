"""How the cache's memory is divided between the layers that keep every token and the windows."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.contract.settings import PAGE_TOKENS, Settings
from stoker.manifest.manifest import Manifest
from stoker.manifest.records import CacheSpec
from stoker.schedule.cache.window_pages import MARGIN
from stoker.worker.startup.cache_layout import USUAL_REQUEST_TOKENS, CacheLayout
from support.commands import plan_facts
from support.files import outside_file


def layout_of(bytes_by_window):
    caches = [
        CacheSpec(name=str(window), kind="kv", bytes_per_token=size, window=window)
        for window, size in bytes_by_window.items()
    ]
    return CacheLayout(Settings(model=""), Manifest(tuple(caches)))


def test_without_windows_all_memory_is_pages_of_one_size():
    assert layout_of({0: 100}).divide(1_000_000, context=None) == (625,)


@given(
    nbytes=st.integers(0, 10**10),
    context=st.none() | st.integers(1, 200_000),
    window=st.sampled_from([1, 128, 1024, 4096]),
)
def test_a_division_fits_wastes_little_and_can_run_its_longest_request(nbytes, context, window):
    layout = layout_of({0: 2000, window: 10_000})
    pages = layout.divide(nbytes, context)
    assert 0 <= nbytes - layout.nbytes(pages) < 2 * PAGE_TOKENS * 12_000
    needed = layout.for_one_request(pages[0] * PAGE_TOKENS)
    assert all(have >= need for have, need in zip(pages, needed, strict=True))
    if context and layout.nbytes(layout.for_one_request(context)) <= nbytes:
        assert pages[0] * PAGE_TOKENS >= context
    assert layout.capped(pages, pages[0]) == pages


@pytest.mark.parametrize("window", [16, 128, 1024])
def test_the_windows_hold_as_many_requests_of_the_usual_length_as_the_full_layers(window):
    full_pages, window_pages = layout_of({0: 100, window: 100}).divide(10**9, context=None)
    num_requests = full_pages * PAGE_TOKENS // USUAL_REQUEST_TOKENS
    assert window_pages >= num_requests * ((window + MARGIN) // PAGE_TOKENS + 1)


@pytest.mark.parametrize("device", ["", "--device-memory 96GiB"])
def test_a_long_request_to_gemma_4_takes_little_more_than_its_windows_imply(device):
    """It has 5 full layers of 2 heads of 512, and 25 windows of 1,024 with 8 heads of 256."""
    implied = 2 * 2 * (5 * 2 * 512 * 128_000 + 25 * 8 * 256 * 1024)  # keys and values in bf16
    config = outside_file("reference/configs/families/gemma-4-26B-A4B.json")
    flags = f"--max-model-len 128000 --kv-cache-memory-bytes {int(1.1 * implied)} {device}"
    facts = plan_facts(config, flags)
    print(facts["ranks"][0]["cache_per_request"] / implied)
    assert implied < facts["ranks"][0]["cache_per_request"] < 1.1 * implied
    assert not device or facts["full_length_requests"] == 1
