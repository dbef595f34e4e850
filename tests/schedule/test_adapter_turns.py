"""The scheduler with more LoRA adapters than slots, driven with a pretend model."""

import random

import pytest

from stoker.contract.messages import Request
from stoker.contract.params import SamplingParams
from stoker.contract.settings import Settings
from stoker.schedule.adapters import TURN_STEPS
from stoker.schedule.cache.manager import CacheManager, CacheSizes
from stoker.schedule.scheduler import Scheduler
from stoker.schedule.sequence import Sequence


class Simulation:
    def __init__(self, pages=1000, **changes):
        self.settings = settings = Settings(model="", enable_prefix_caching=False, **changes)
        cache = CacheManager(CacheSizes((pages,), settings.max_num_seqs), settings)
        self.scheduler = Scheduler(settings, cache)
        self.num_added = 0

    def add(self, adapter, max_tokens, prompt_length=3, priority=0):
        self.num_added += 1
        params = SamplingParams(max_tokens=max_tokens)
        request = Request(self.num_added, [1] * prompt_length, prompt_length, params, 0, [])
        request.adapter, request.priority = adapter, priority
        self.scheduler.add(sequence := Sequence(request))
        return sequence

    def step(self):
        """Returns the step's adapters."""
        chunks = self.scheduler.schedule().chunks
        for sequence, _, end in chunks:
            if end == len(sequence.tokens):
                sequence.tokens.append(2)
                if sequence.finish_reason():
                    self.scheduler.finish(sequence.id)
        adapters = {chunk.sequence.request.adapter for chunk in chunks}
        assert len(adapters - {b""}) <= self.settings.max_loras
        return adapters

    def steps_until(self, condition, most):
        for count in range(most + 1):
            if condition():
                return count
            self.step()
        raise AssertionError(f"it took more than {most} steps")


def test_a_long_reply_delays_another_adapter_by_one_turn_and_the_base_by_nothing():
    run = Simulation()
    long = run.add(b"a", 5000)
    run.step()
    other, base = run.add(b"b", 2), run.add(b"", 2)
    assert [run.step(), run.step()] == [{b"a", b""}] * 2 and base.is_finished
    run.steps_until(lambda: other.is_finished, TURN_STEPS)
    assert run.step() == {b"a"} and long.num_output_tokens == TURN_STEPS + 1


def test_adapters_that_fit_never_take_turns():
    run = Simulation(max_loras=3)
    for adapter in (b"a", b"b", b"c"):
        run.add(adapter, 3 * TURN_STEPS)
    assert all(len(run.step()) == 3 for _ in range(3 * TURN_STEPS))


def test_a_long_queue_is_batched_by_adapter():
    run = Simulation()
    for index in range(800):
        run.add(bytes([1 + index % 8]), 10)
    run.steps_until(lambda: run.scheduler.is_idle, 8 * 12)


@pytest.mark.parametrize("limit", [{"max_num_seqs": 4}, {"pages": 4, "max_num_seqs": 16}])
def test_an_endless_stream_that_keeps_the_cache_full_starves_nobody(limit):
    run = Simulation(**limit)
    for length in range(5, 9):
        run.add(b"a", length)
    run.step()
    late = run.add(b"b", 2, prompt_length=40)
    for _ in range(4 * TURN_STEPS):
        run.add(b"a", 7)
        run.step()
    assert late.is_finished


def test_a_more_urgent_adapter_keeps_its_turn():
    run = Simulation(scheduling_policy="priority")
    run.add(b"a", 5000, priority=1)
    run.step()
    urgent = run.add(b"b", 3 * TURN_STEPS)
    run.steps_until(lambda: urgent.is_finished, 4 * TURN_STEPS)


def test_a_slot_stays_with_an_adapter_until_its_steps_have_finished():
    run = Simulation()
    run.add(b"a", 1)
    run.add(b"b", 1)
    assert run.step() == {b"a"}
    run.scheduler.adapters.steps_in_flight[b"a"] = 1
    assert run.step() == set()
    run.scheduler.adapters.steps_in_flight.clear()
    assert run.step() == {b"b"}


@pytest.mark.parametrize("seed", range(40))
def test_any_mixture_finishes(seed):
    draw = random.Random(seed)
    run = Simulation(
        pages=draw.randint(10, 40),
        max_loras=draw.randint(1, 3),
        max_num_seqs=draw.randint(1, 8),
        max_num_batched_tokens=draw.randint(8, 64),
        scheduling_policy=draw.choice(["fcfs", "priority"]),
    )
    work = 0
    for _ in range(25):
        adapter = draw.choice([b"", b"a", b"b", b"c", b"d", b"e"])
        work += (length := draw.randint(1, 90)) + 30
        added = run.add(adapter, length, draw.randint(1, 60), priority=draw.randint(0, 2))
        for _ in range(draw.randint(0, 5)):
            run.step()
        if draw.random() < 0.1:
            run.scheduler.finish(added.id)
    run.steps_until(lambda: run.scheduler.is_idle, work)
