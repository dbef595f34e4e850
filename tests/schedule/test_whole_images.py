"""No chunk ends inside an image whose tokens see one another, and no such image starves."""

from hypothesis import given
from hypothesis import strategies as st

from stoker.contract.messages import ImageTile, Request
from stoker.contract.params import SamplingParams
from stoker.contract.settings import PAGE_TOKENS, Settings
from stoker.schedule.cache.manager import CacheManager, CacheSizes
from stoker.schedule.cache.window_pages import assured_chunk, pages_for_one_sequence
from stoker.schedule.scheduler import Scheduler
from stoker.schedule.sequence import Sequence
from stoker.schedule.tiles import TileLimits

WINDOW = 20


def scheduler(budget, image_tokens, *, pages=2000, spare_window_pages=2000):
    settings = Settings(model="", max_num_batched_tokens=budget, max_num_seqs=64)
    fewest = pages_for_one_sequence(WINDOW, assured_chunk(budget, image_tokens), PAGE_TOKENS)
    sizes = CacheSizes(
        (pages, fewest + spare_window_pages), 64, windows=(WINDOW,), uncut_tokens=image_tokens
    )
    limits = TileLimits(held=100 * image_tokens, encoding=image_tokens)
    return Scheduler(settings, CacheManager(sizes, settings), limits)


def sequence(request_id, parts, *, max_tokens=3, token=None):
    """`parts` has the lengths of text and of images in turn. It begins and ends with text."""
    tiles = [
        ImageTile(sum(parts[:index]), parts[index], 1, 1, b"", b"%d" % parts[index])
        for index in range(1, len(parts), 2)
    ]
    tokens = [request_id if token is None else token] * sum(parts)
    params = SamplingParams(max_tokens=max_tokens)
    return Sequence(Request(request_id, tokens, len(tokens), params, 0, [], image_tiles=tiles))


def step(batch):
    """Runs a step, after any slices of the tower, and returns its chunks."""
    while (plan := batch.schedule()).tile_slice:
        batch.tiles.finish(plan.tile_slice.tile)
    assert plan.num_tokens <= batch.token_budget
    for each, start, end in plan.chunks:
        assert start < end
        assert not any(tile.start < end < tile.end for tile in each.request.image_tiles)
        if end == len(each.tokens):
            each.tokens.append(0)
            if each.finish_reason():
                batch.finish(each.id)
    return plan.chunks


def steps_until_finished(batch, wanted, most_steps, before_step=lambda number: None):
    for number in range(most_steps):
        before_step(number)
        step(batch)
        if all(each.is_finished for each in wanted):
            return number + 1
    raise AssertionError("a request starved")


prompts = st.lists(st.integers(1, 40), min_size=1, max_size=7).filter(lambda parts: len(parts) % 2)


@given(st.lists(prompts, min_size=1, max_size=6), st.integers(40, 90), st.integers(0, 12))
def test_every_request_finishes_with_its_images_whole(parts, budget, spare):
    batch = scheduler(budget, 40, pages=20 + spare, spare_window_pages=spare)
    sequences = [sequence(n, each, max_tokens=20, token=n % 2) for n, each in enumerate(parts)]
    for each in sequences:
        batch.add(each)
    steps_until_finished(batch, sequences, 1000)


def test_an_image_longer_than_the_usual_assured_chunk_runs_in_the_fewest_pages():
    batch = scheduler(2048, 1120, spare_window_pages=0)
    batch.add(wanted := sequence(0, [700, 1120, 1]))
    steps_until_finished(batch, [wanted], 10)


def test_neither_decodes_nor_short_prompts_starve_an_image():
    batch = scheduler(32, 30)
    for request_id in range(1, 9):
        batch.add(sequence(request_id, [1], max_tokens=500))
    step(batch)
    batch.add(wanted := sequence(0, [2, 30, 50], max_tokens=1))
    steps_until_finished(batch, [wanted], 12, lambda number: batch.add(sequence(100 + number, [9])))


def test_a_short_prompt_with_an_image_overtakes_a_long_prompt():
    batch = scheduler(512, 280)
    batch.add(sequence(0, [20_000]))
    step(batch)
    batch.add(wanted := sequence(1, [5, 280, 5], max_tokens=1))
    steps_until_finished(batch, [wanted], 6)


def test_equal_prompts_compute_an_image_once_although_it_waits_for_the_next_step():
    batch = scheduler(512, 280)
    for request_id in range(4):
        batch.add(sequence(request_id, [300, 280, 20], max_tokens=1, token=7))
    num_rows = 0
    while not batch.is_idle:
        num_rows += sum(end - start for _, start, end in step(batch))
    assert num_rows <= 600 + 3 * PAGE_TOKENS
