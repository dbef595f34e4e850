"""The scheduler and the page pool, driven with a pretend model whose cache can be checked."""

from unittest.mock import patch

import hypothesis.strategies as st
import pytest
from hypothesis import given, settings
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from stoker.contract.messages import Request
from stoker.contract.params import SamplingParams
from stoker.contract.settings import PAGE_TOKENS, Settings
from stoker.schedule.cache import snapshots
from stoker.schedule.cache.manager import CacheManager, CacheSizes
from stoker.schedule.cache.page_pool import PagePool
from stoker.schedule.cache.snapshots import StateSnapshots
from stoker.schedule.cache.window_pages import NO_PAGE, assured_chunk, pages_for_one_sequence
from stoker.schedule.fairness import MOST_OVERTAKERS
from stoker.schedule.scheduler import Scheduler
from stoker.schedule.sequence import Sequence

LONGEST = 14 * PAGE_TOKENS


def sequence(request_id, tokens, max_tokens=4, salt=b"", priority=0):
    params = SamplingParams(max_tokens=max_tokens)
    return Sequence(
        Request(request_id, tokens, len(tokens), params, 0, [], salt, priority=priority)
    )


def scheduler(pages, snapshot_pages=0, *, windows=None, **changes):
    """`windows` has the number of pages of each further cache group, by its window."""
    windows = windows or {}
    options = Settings(model="", **changes)
    sizes = CacheSizes(
        (pages, *windows.values()), options.max_num_seqs, snapshot_pages, tuple(windows)
    )
    return Scheduler(options, CacheManager(sizes, options))


def has_snapshot(batch, key):
    return batch.cache.policies[-1].has(key)


def shapes(plan):
    return [(each.request.id, start, end) for each, start, end in plan.chunks]


class SchedulerMachine(RuleBasedStateMachine):
    """A slot remembers the whole context that was computed into it, and every read checks it.

    So does a recurrent state, whose snapshots overwrite the pages that they are saved in.
    """

    @initialize(
        pages=st.integers(14, 40),
        windows=st.dictionaries(st.sampled_from([1, 16, 17, 50]), st.integers(0, 20), max_size=2),
        snapshot_pages=st.integers(0, 4),
        budget=st.integers(1, 70),
        seqs=st.integers(1, 6),
        caching=st.booleans(),
        policy=st.sampled_from(["fcfs", "priority"]),
        stride=st.sampled_from([20, 48, 4096]),
    )
    def start(self, pages, windows, snapshot_pages, budget, seqs, caching, policy, stride):
        self.budget, self.seqs, self.stride = budget, seqs, stride
        self.scheduler = scheduler(
            pages,
            snapshot_pages,
            windows={
                window: pages_for_one_sequence(window, budget, PAGE_TOKENS) + spare
                for window, spare in windows.items()
            },
            max_num_batched_tokens=budget,
            max_num_seqs=seqs,
            enable_prefix_caching=caching,
            scheduling_policy=policy,
        )
        self.windows = [LONGEST, *windows]
        self.states = {} if snapshot_pages else None
        self.slots, self.live, self.arrivals = {}, {}, 0

    @rule(
        shared=st.sampled_from([0, 5, 47, 50, 64, 70, 100, 120]),
        own=st.lists(st.integers(0, 1), min_size=1, max_size=10),
        max_tokens=st.integers(1, LONGEST - 130),
        salt=st.sampled_from([b"", b"other"]),
        priority=st.integers(-1, 1),
        lane=st.sampled_from([0, 0, 0, 1, 2]),
    )
    def arrive(self, shared, own, max_tokens, salt, priority, lane):
        self.arrivals += 1
        self.live[self.arrivals] = sequence(
            self.arrivals, [7] * shared + own, max_tokens, salt, priority
        )
        if lane:
            self.scheduler.lanes.by_request[self.arrivals] = lane
        self.scheduler.add(self.live[self.arrivals])

    @rule(back=st.integers(0, 6), failed=st.booleans())
    def abort(self, back, failed):
        self.live.pop(self.arrivals - back, None)
        self.scheduler.finish(self.arrivals - back, failed=failed)

    @rule(steps=st.integers(1, 20), gain=st.integers(1, 3))
    def run(self, steps, gain):
        for _ in range(steps):
            with patch.object(snapshots, "PROMPT_STRIDE", self.stride):
                plan = self.scheduler.schedule()
            assert bool(plan.chunks) == bool(self.live)
            assert (
                sum(end - start for _, start, end in plan.chunks) == plan.num_tokens <= self.budget
            )
            assert len({each for each, _, _ in plan.chunks}) == len(plan.chunks) <= self.seqs
            assert (
                len({self.scheduler.lanes.by_request.get(each) for each, _, _ in shapes(plan)}) <= 1
            )
            for slot, pages in plan.copies_in:
                (self.states[slot],) = {self.slots[place] for place in self.places(pages)}
            for each, start, end in plan.chunks if self.states is not None else ():
                assert start == 0 or self.states[each.state_slot] == self.state(each, start)
                self.states[each.state_slot] = self.state(each, end)
            for each, start, end in plan.chunks:
                self.slots |= dict(self.contents(each, start, end, is_read=False))
            for each, start, end in plan.chunks:
                read = self.contents(each, start, end, is_read=True)
                assert all(self.slots[slot] == want for slot, want in read)
            for slot, pages in plan.copies_out:
                self.slots |= dict.fromkeys(self.places(pages), self.states[slot])
            for each, _, end in plan.chunks:
                if end == len(each.tokens):
                    each.tokens.extend(
                        [7] * min(gain, each.request.params.max_tokens - each.num_output_tokens)
                    )
                if each.finish_reason():
                    self.scheduler.finish(self.live.pop(each.request.id).request.id)

    def places(self, pages):
        return [(0, page, place) for page in pages for place in range(PAGE_TOKENS)]

    def state(self, each, position):
        return each.request.cache_salt, each.tokens[:position].tobytes()

    def contents(self, each, start, end, *, is_read):
        """Yields the slots that a chunk writes, or else all that it reads."""
        for group, table in enumerate(each.page_tables):
            first = max(0, start - self.windows[group] + 1) if is_read else start
            for position in range(first, end):
                assert table[position // PAGE_TOKENS] != NO_PAGE
                slot = group, table[position // PAGE_TOKENS], position % PAGE_TOKENS
                yield slot, (each.request.cache_salt, each.tokens[: position + 1])

    @invariant()
    def exactly_the_running_sequences_hold_pages(self):
        running, cache = self.scheduler.running.values(), self.scheduler.cache
        for group, pool in enumerate(cache.pools):
            held = {page for each in running for page in each.page_tables[group]} - {NO_PAGE}
            assert held <= set(range(pool.size))
            assert pool.num_free == pool.size - len(held)
        slots = [each.state_slot for each in running] + cache.free_slots
        assert sorted(slots) == list(range(self.seqs))
        assert not any(each.page_tables for each in self.scheduler.waiting)
        assert {*running, *self.scheduler.waiting} == {*self.live.values()}

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        for _ in range(LONGEST * len(self.live) ** 2):
            if self.live:
                self.run(1, 1)
        assert self.scheduler.is_idle
        for pool in self.scheduler.cache.pools:
            assert sorted(pool.acquire([], pool.size)) == list(range(pool.size))


TestTraffic = SchedulerMachine.TestCase
TestTraffic.settings = settings(max_examples=150, stateful_step_count=30)


def test_decodes_share_a_step_with_chunks_of_a_prompt():
    batch, short = scheduler(20, max_num_batched_tokens=40), sequence(0, [1] * 5)
    batch.add(short)
    batch.schedule()
    batch.add(sequence(1, [2] * 100))
    short.tokens.append(3)
    assert shapes(batch.schedule()) == [(0, 5, 6), (1, 0, 39)]


def test_a_step_can_be_planned_before_the_last_ones_tokens_are_known():
    batch = scheduler(20, max_num_batched_tokens=40)
    batch.add(sequence(0, [1] * 5))
    batch.add(sequence(1, [2] * 50))
    assert shapes(batch.schedule()) == [(0, 0, 5), (1, 0, 35)]
    assert shapes(batch.schedule()) == [(1, 35, 50)]
    assert shapes(batch.schedule()) == []


def step(batch):
    """Plans a step and pretends to run it."""
    plan = batch.schedule()
    for each, _, end in plan.chunks:
        if end == len(each.tokens):
            each.tokens.append(9)
        if each.finish_reason():
            batch.finish(each.request.id)
    return shapes(plan)


@pytest.mark.parametrize("snapshot_pages", [0, 3])
def test_short_and_cached_prompts_overtake_a_long_prefill(snapshot_pages):
    batch = scheduler(50_000, snapshot_pages, max_num_batched_tokens=512)
    run_alone(batch, sequence(0, [5] * 90_000, 1))
    batch.add(sequence(1, [1] * 100_000))
    batch.add(sequence(2, [2] * 100_000))
    assert step(batch) == [(1, 0, 512)]
    batch.add(sequence(3, [5] * 90_000 + [6] * 10))
    batch.add(sequence(4, [4] * 30))
    cached, short, long = step(batch)
    assert short == (4, 0, 30) and cached[0] == 3 and cached[1] > 89_900 and long[:2] == (1, 512)
    assert (4, 30, 31) in step(batch)


def test_a_flood_of_short_prompts_leaves_a_long_one_half_of_each_step():
    batch = scheduler(1000, max_num_batched_tokens=100)
    batch.add(sequence(0, [0] * 2000))
    step(batch)
    for number in range(1, 500):
        batch.add(sequence(number, [number] * 30, 1))
    for _ in range(10):
        *short, (long, start, end) = step(batch)
        assert short and (long, end - start) == (0, 50)


def test_a_prompt_that_waits_for_pages_is_overtaken_but_not_for_ever():
    batch = scheduler(20)
    batch.add(sequence(0, [0] * 100, 60))
    batch.add(sequence(1, [1] * 300))
    served = []
    for number in range(2, 100):
        batch.add(sequence(number, [number] * 20, 1))
        served += [each for each, start, _ in step(batch) if start == 0]
    assert served[: served.index(1)] == [0, *range(2, 2 + MOST_OVERTAKERS)]


@pytest.mark.parametrize("policy, order", [("fcfs", [0, 1, 2, 3]), ("priority", [2, 1, 3, 0])])
def test_priority_orders_the_queue_only_under_its_policy(policy, order):
    batch = scheduler(20, max_num_seqs=1, scheduling_policy=policy)
    for number, priority in enumerate([5, 0, -3, 0]):
        batch.add(sequence(number, [number], 1, priority=priority))
    assert [step(batch)[0][0] for _ in order] == order


def test_an_urgent_prompt_takes_the_budget_and_is_preempted_last():
    batch = scheduler(12, max_num_batched_tokens=48, scheduling_policy="priority")
    batch.add(sequence(0, [0] * 90, 50, priority=1))
    step(batch)
    batch.add(sequence(1, [1] * 96, 50))
    assert [step(batch), step(batch)] == [[(1, 0, 48)], [(1, 48, 96)]]
    assert step(batch) == [(1, 96, 97)] and [each.id for each in batch.waiting] == [0]


def cached_tokens(batch, tokens, *, failed=False):
    batch.add(sequence(0, tokens))
    ((_, cached),) = batch.schedule().admitted
    batch.finish(0, failed=failed)
    return cached


def test_eviction_takes_the_oldest_prompt_and_its_tail_first():
    batch = scheduler(7)
    old, new = [1] * 49, [2] * 33
    for tokens in (old, new, [3] * 40):
        assert cached_tokens(batch, tokens) == 0
    assert cached_tokens(batch, new) == 32
    assert cached_tokens(batch, old) == 32


def test_a_failed_request_leaves_nothing_cached():
    batch = scheduler(7)
    cached_tokens(batch, [1] * 40, failed=True)
    assert cached_tokens(batch, [1] * 40) == 0


def test_used_pages_are_reused_before_new_memory_is_touched():
    batch = scheduler(10**9, enable_prefix_caching=False)
    for request_id in range(5):
        batch.add(each := sequence(request_id, [request_id] * 40))
        batch.schedule()
        assert sorted(each.page_tables[0]) == [0, 1, 2]
        batch.finish(request_id)


def run_alone(batch, each):
    """Runs it alone, and returns how many of its tokens were cached."""
    batch.add(each)
    admitted = []
    while not each.finish_reason():
        admitted += batch.schedule().admitted
        if each.num_computed_tokens == len(each.tokens):
            each.tokens.append(9)
    batch.finish(each.request.id)
    return admitted[0][1]


@given(turns=st.lists(st.tuples(st.integers(1, 150), st.integers(1, 150)), max_size=6))
def test_a_hybrid_resumes_within_64_tokens_of_any_earlier_prompt_or_reply(turns):
    batch, history = scheduler(2000, snapshot_pages=3), []
    for turn, (said, replied) in enumerate(turns):
        prompt = history + [10 + turn] * said
        each = sequence(0, prompt, replied)
        assert run_alone(batch, each) >= len(history) - 64
        history = list(each.tokens)
        # A template may drop the reply, and with it the tokens that opened the reply.
        edited = prompt[:-8] + [100 + turn] * 40
        assert run_alone(batch, sequence(0, edited, 1)) >= len(prompt) - 64


def test_a_reply_that_a_stop_string_ended_earlier_is_still_resumed():
    batch, first = scheduler(100, snapshot_pages=3), sequence(0, [1] * 100, 500)
    batch.add(first)
    while len(first.tokens) < 340:
        batch.schedule()
        if first.num_computed_tokens == len(first.tokens):
            first.tokens.append(9)
    batch.finish(0)
    assert run_alone(batch, sequence(1, [*first.tokens[:330], 5, 5])) >= 330 - 64


def test_a_long_reply_keeps_only_its_latest_snapshots():
    batch = scheduler(10**6, snapshot_pages=50)
    run_alone(batch, sequence(0, [1] * 100, 2000))
    assert batch.cache.pools[0].num_touched <= 2100 // PAGE_TOKENS + 1 + 3 * 50


@pytest.mark.parametrize("budget", [7, 511, 2047])
@pytest.mark.parametrize("failed", [False, True])
def test_a_long_prefill_that_is_aborted_goes_on_from_near_where_it_was(budget, failed):
    batch = scheduler(10**6, snapshot_pages=500, max_num_batched_tokens=budget)
    batch.add(long := sequence(0, [1] * 30_000))
    steps = 0
    while long.num_computed_tokens < 25_000:
        steps += len(step(batch))
    reached = long.num_computed_tokens
    batch.finish(0, failed=failed)
    assert steps <= 1.01 * reached / budget + 1
    assert batch.cache.pools[0].num_touched <= 30_000 // PAGE_TOKENS + 500  # one snapshot at a time
    cached = run_alone(batch, sequence(1, [1] * 30_000))
    assert cached == 0 if failed else reached - 4096 - budget < cached <= reached


@pytest.mark.parametrize("snapshot_pages", [0, 3])
def test_prompts_that_cannot_overtake_cost_a_lookup_each(snapshot_pages):
    batch = scheduler(50_000, snapshot_pages)
    for number in range(65):
        batch.add(sequence(number, [1] * 8000 + [number]))
    for _ in range(6):
        step(batch)
    with (
        patch.object(PagePool, "has", autospec=True, side_effect=PagePool.has) as pages,
        patch.object(
            StateSnapshots, "has", autospec=True, side_effect=StateSnapshots.has
        ) as states,
    ):
        assert step(batch) == [(0, 3072, 3584)]
    assert pages.call_count + states.call_count <= 64


def test_a_failed_hybrid_request_leaves_no_snapshot():
    batch, failed = scheduler(100, snapshot_pages=3), sequence(0, [1] * 100)
    batch.add(failed)
    assert batch.schedule().copies_out
    batch.finish(0, failed=True)
    assert not any(has_snapshot(batch, failed.page_key(page)) for page in range(6))


def test_a_failed_request_takes_with_it_the_snapshot_that_it_resumed():
    batch, first = scheduler(100, snapshot_pages=3), sequence(0, [1] * 100, 1)
    run_alone(batch, first)
    batch.add(sequence(1, [1] * 100 + [2] * 100))
    assert batch.schedule().copies_in and has_snapshot(batch, first.page_key(4))
    batch.finish(1, failed=True)
    assert not has_snapshot(batch, first.page_key(4))


def test_identical_replies_do_not_keep_each_others_snapshots():
    batch = scheduler(10**6, snapshot_pages=50)
    pair = [sequence(n, [1] * 100, 2000) for n in range(2)]
    for each in pair:
        batch.add(each)
    while not all(each.finish_reason() for each in pair):
        batch.schedule()
        for each in pair:
            if each.num_computed_tokens == len(each.tokens):
                each.tokens.append(9)
    assert batch.cache.pools[0].num_touched <= 2 * (2100 // PAGE_TOKENS + 1) + 4 * 50


def test_a_prompts_snapshot_lasts_as_long_as_its_pages():
    """Others' traffic turns the pool over several times while the reply is made."""
    batch, long = scheduler(150, snapshot_pages=5), sequence(0, [1] * 400, 600)
    batch.add(long)
    for other in range(1, 31):
        batch.add(sequence(other, [other + 10] * 200))
        for _ in range(20):
            batch.schedule()
            if long.num_computed_tokens == len(long.tokens):
                long.tokens.append(9)
        batch.finish(other)
    batch.finish(0)
    assert run_alone(batch, sequence(99, [1] * 400 + [2] * 30, 1)) >= 400 - 64


@given(length=st.integers(1, 400), sharers=st.integers(1, 8))
def test_no_chunk_is_empty_whatever_the_size_of_a_page(length, sharers):
    batch = scheduler(100, snapshot_pages=1)
    batch.add(each := Sequence(sequence(0, [1] * length).request, sharers * PAGE_TOKENS))
    while each.num_computed_tokens < length:
        assert batch.schedule().num_tokens


def test_a_pipeline_fills_again_once_the_suspects_have_ended():
    batch = scheduler(100, pipeline_parallel_size=2)
    batch.lanes.by_request = {0: 1, 7: 2}
    batch.add(sequence(0, [1]))
    assert batch.max_steps_in_flight == 1
    batch.finish(0)
    assert batch.max_steps_in_flight == 2


def test_a_prompt_waits_until_every_cache_group_has_room_for_it():
    batch = scheduler(100, windows={64: 6})
    batch.add(sequence(0, [1] * 60, 1))
    batch.add(sequence(1, [2] * 60, 1))
    assert [step(batch), step(batch)] == [[(0, 0, 60)], [(1, 0, 60)]]


@pytest.mark.parametrize("caching", [False, True])
def test_a_long_request_touches_little_more_than_its_window(caching):
    batch = scheduler(10**6, windows={1024: 10**6}, enable_prefix_caching=caching)
    run_alone(batch, sequence(0, [1] * 128_000, 100))
    assert batch.cache.pools[1].num_touched <= pages_for_one_sequence(1024, 512, PAGE_TOKENS)


def test_a_chunk_shrinks_to_what_a_small_window_pool_holds():
    pages = pages_for_one_sequence(100, assured_chunk(2048), PAGE_TOKENS)
    batch = scheduler(1000, windows={100: pages}, max_num_batched_tokens=2048)
    batch.add(sequence(0, [1] * 3000, 1))
    lengths = [end - start for _ in range(4) for _, start, end in step(batch)]
    assert len(lengths) == 4 and all(512 <= length <= pages * PAGE_TOKENS for length in lengths)


@pytest.mark.parametrize("snapshot_pages", [0, 3])
@given(
    turns=st.lists(st.tuples(st.integers(1, 3000), st.integers(1, 300)), max_size=4),
    window=st.sampled_from([7, 128, 500]),
    first=st.sampled_from([0, 9000]),
)
@settings(max_examples=20)
def test_a_windowed_model_resumes_within_64_tokens_of_an_earlier_prompt_or_reply(
    snapshot_pages, turns, window, first
):
    """The window's pool is far smaller than the conversation."""
    pages = 4 * pages_for_one_sequence(window, 512, PAGE_TOKENS)
    batch, history = scheduler(5000, snapshot_pages, windows={window: pages}), [3] * first
    for turn, (said, replied) in enumerate(turns):
        prompt = history + [10 + turn] * said
        each = sequence(0, prompt, replied)
        assert run_alone(batch, each) >= (len(history) - 64 if turn else 0)
        history = list(each.tokens)
        edited = prompt[:-8] + [100 + turn] * 40
        assert run_alone(batch, sequence(0, edited, 1)) >= len(prompt) - 64


@pytest.mark.parametrize("length, num_misses", [(3000, 1), (20_000, 2)])
def test_prompts_that_share_a_preamble_resume_after_it_despite_a_window(length, num_misses):
    batch = scheduler(10**5, windows={64: 1000})
    cached = [run_alone(batch, sequence(0, [1] * length + [2 + n] * 500, 1)) for n in range(4)]
    assert cached == [0] * num_misses + [length - length % 16] * (4 - num_misses)


def test_a_failed_request_leaves_no_window_cached():
    batch, failed = (
        scheduler(100, windows={32: 100}, max_num_batched_tokens=50),
        sequence(0, [1] * 300),
    )
    batch.add(failed)
    for _ in range(5):
        batch.schedule()
    batch.finish(0, failed=True)
    assert not any(map(batch.cache.pools[1].has, failed.page_keys(15)))
