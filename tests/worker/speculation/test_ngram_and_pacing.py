"""Speculation's parts that need no model: the n-gram lookup, and the length of drafts."""

import random
from array import array

from hypothesis import given
from hypothesis import strategies as st

from stoker import SamplingParams
from stoker.contract.messages import Request
from stoker.contract.settings import Settings
from stoker.schedule.sequence import Sequence
from stoker.worker.speculation.ngram import NgramDrafter
from stoker.worker.speculation.pacing import AcceptanceRate, Draft, StepCosts, best_length


@given(st.lists(st.sampled_from([0, 1, 256, 65536]), min_size=1, max_size=40), st.integers(1, 3))
def test_a_lookup_copies_from_a_longest_match(tokens, shortest):
    """These tokens' bytes also match where they are not aligned."""
    config = {"method": "ngram", "prompt_lookup_min": shortest, "prompt_lookup_max": 4}
    lookup = NgramDrafter(Settings(model="", speculative_config=config).speculation)
    sequence = Sequence(Request(0, [], 0, SamplingParams(), 0, []))
    for end in range(1, len(tokens) + 1):
        sequence.tokens = array("i", known := tokens[:end])
        followers = {
            n: {known[at] for at in range(n, end) if known[at - n : at] == known[-n:]}
            for n in range(shortest, 5)
        }
        best, draft = max((n for n in followers if followers[n]), default=0), lookup.guess(sequence)
        assert (
            min(draft.level, 4) == best and draft.tokens[0] in followers[best]
            if best
            else not draft
        )


def paced(right, row_seconds, requests=1):
    """The mean draft length on a machine whose steps take 1 s and so much for each row."""
    chance, costs, rate, lengths = random.Random(0), StepCosts(), AcceptanceRate([0.7] * 4), []
    for _ in range(400):
        length = best_length(rate.chances(0, 8), costs.price_of_a_token(requests))
        seconds = 1 + row_seconds * requests * (1 + length)
        costs.record_step(requests, requests * length, seconds * chance.uniform(0.95, 1.05))
        rate.learn(Draft(0, [1] * length), [int(chance.random() < right) for _ in range(length)])
        lengths.append(length)
    return sum(lengths[100:]) / 300


def test_the_length_follows_acceptance_cost_and_load():
    assert paced(0.98, 0.03) > 7
    assert 2 < paced(0.7, 0.05) < 7
    assert 0 < paced(0.0, 0.2) < 0.25  # it keeps trying, seldom
    assert paced(0.5, 2.0) < 0.5
    assert paced(0.7, 0.05, requests=64) < 0.5


def test_one_slow_pass_does_not_stop_drafts_for_ever():
    costs = StepCosts()
    costs.record_step(1, 0, 1.0)
    costs.record_guessing(1, 100.0)
    assert not best_length([0.9], costs.price_of_a_token(1))
    for _ in range(200):
        costs.record_step(1, 0, 1.0)
    assert best_length([0.9], costs.price_of_a_token(1))
