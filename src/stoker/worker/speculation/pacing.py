"""Decides how long a draft is worth making, from how often drafts were right and what rows cost."""

from typing import NamedTuple

DECAY = 0.97  # the weight that evidence keeps from one step to the next
ASSUMED_CHANCE_WEIGHT = 2  # An assumed chance counts as this many guesses.
ASSUMED_DOUBLING_ROWS = 10  # This many rows are assumed to double a step's time, until measured.
ASSUMED_PRICE_WEIGHT = 0.5  # That counts as this many comparisons of steps that differ by a row.


class Draft(NamedTuple):
    # Guesses at the same level are taken to be equally likely. This is the first token's, and each
    # later one is a level higher. An n-gram's level is the length of its match.
    level: int
    tokens: list[int]


class AcceptanceRate:
    """It counts, for one request and each level, how often a guess that was reached was right."""

    def __init__(self, assumed_chances: list[float]) -> None:
        self._assumed_chances = assumed_chances
        self._num_right = [0.0] * len(assumed_chances)
        self._num_made = [0.0] * len(assumed_chances)

    def chances(self, first_level: int, count: int) -> list[float]:
        """Returns the chance that the first guess is right, that the first two are, and so on."""
        chances = [1.0]
        for level in self._levels(first_level, count):
            right = self._num_right[level] + ASSUMED_CHANCE_WEIGHT * self._assumed_chances[level]
            chances.append(chances[-1] * right / (self._num_made[level] + ASSUMED_CHANCE_WEIGHT))
        return chances[1:]

    def learn(self, draft: Draft, sampled: list[int]) -> None:
        """The counts fade even if nothing was guessed, so that guessing is tried again."""
        for counts in (self._num_right, self._num_made):
            counts[:] = [count * DECAY for count in counts]
        levels = self._levels(draft.level, len(sampled))
        for level, guess, token in zip(levels, draft.tokens, sampled, strict=False):
            self._num_made[level] += 1
            if guess != token:
                break
            self._num_right[level] += 1

    def _levels(self, first: int, count: int) -> list[int]:
        return [min(first + depth, len(self._assumed_chances) - 1) for depth in range(count)]


class _DecodeStep(NamedTuple):
    num_requests: int
    num_drafted: int
    seconds: float


class StepCosts:
    """The costs are measured on the steps themselves, so they suit any model, machine and load.

    Only neighbouring steps with the same number of requests are compared, which takes out the
    drift of a growing context or a busy machine.
    """

    def __init__(self) -> None:
        self._latest = _DecodeStep(0, 0, 0.0)
        # Their ratio is a least-squares slope, in seconds for each drafted row.
        self._weighted_slopes = 0.0
        self._weight = 0.0
        self._seconds_per_guess = 0.0  # of a draft network

    def record_step(self, num_requests: int, num_drafted: int, seconds: float) -> None:
        """Records a step that held no prefill."""
        before = self._latest
        self._latest = _DecodeStep(num_requests, num_drafted, seconds)
        extra_rows = num_drafted - before.num_drafted if num_requests == before.num_requests else 0
        if extra_rows or not num_drafted:  # A price that stops all drafts must fade, or it stays.
            self._weighted_slopes *= DECAY
            self._weight *= DECAY
        if not num_drafted:
            self._seconds_per_guess *= DECAY
        if extra_rows:
            steepest = min(seconds, before.seconds) / num_requests  # A steeper one is only a pause.
            slope = max(-steepest, min(steepest, (seconds - before.seconds) / extra_rows))
            self._weighted_slopes += extra_rows**2 * slope
            self._weight += extra_rows**2

    def record_guessing(self, depth: int, seconds: float) -> None:
        """Records that a draft network guessed this many tokens deep."""
        self._seconds_per_guess += (seconds / depth - self._seconds_per_guess) / 4

    def price_of_a_token(self, num_requests: int) -> float:
        """Returns the time of one more token in every draft, as a share of a plain step."""
        assumed = num_requests / (num_requests + ASSUMED_DOUBLING_ROWS)
        _, num_drafted, seconds = self._latest
        if not seconds:
            return assumed
        row_seconds = max(0.0, self._weighted_slopes / self._weight) if self._weight else 0.0
        plain_seconds = max(seconds - row_seconds * num_drafted, seconds / (1 + num_drafted))
        measured = row_seconds * num_requests / plain_seconds
        weighted = self._weight * measured + ASSUMED_PRICE_WEIGHT * assumed
        verifying = weighted / (self._weight + ASSUMED_PRICE_WEIGHT)
        return verifying + self._seconds_per_guess / plain_seconds


def best_length(chances: list[float], price: float) -> int:
    """Returns the length of draft that gives the most tokens for the time."""
    expected_tokens = 1.0
    time = 1.0
    for length, chance in enumerate(chances):
        if chance * time <= price * expected_tokens:
            return length
        expected_tokens += chance
        time += price
    return len(chances)
