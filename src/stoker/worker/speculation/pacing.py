"""How long a draft is worth making, from how often drafts were right and what their rows cost."""

from typing import NamedTuple

MEMORY = 0.97  # the weight that evidence keeps from one step to the next
PRIOR_WEIGHT = 2  # of an assumed chance, counted in guesses
USUAL_ROWS = 10  # that are assumed to double the time of a step, until it is measured
USUAL_WEIGHT = 0.5  # of that assumption, counted in comparisons of steps that differ by a row


class Draft(NamedTuple):
    """What a drafter knows before it does any costly work."""

    level: int  # of the first guess in `AcceptanceRate`; each later one is a level higher
    tokens: list[int]


class AcceptanceRate:
    """One request's record: for each level, how often a guess was right if those before it were."""

    def __init__(self, assumed: list[float]) -> None:
        self._assumed = assumed
        self._right, self._made = [0.0] * len(assumed), [0.0] * len(assumed)

    def chances(self, level: int, count: int) -> list[float]:
        """That the first guess is right, that the first two are, and so on."""
        chances = [1.0]
        for at in self._levels(level, count):
            right = self._right[at] + PRIOR_WEIGHT * self._assumed[at]
            chances.append(chances[-1] * right / (self._made[at] + PRIOR_WEIGHT))
        return chances[1:]

    def learn(self, lead: Draft, gained: list[int]) -> None:
        """The record fades also when nothing was guessed, so that guessing is tried again."""
        for counts in (self._right, self._made):
            counts[:] = [count * MEMORY for count in counts]
        levels = self._levels(lead.level, len(gained))
        for at, guess, token in zip(levels, lead.tokens, gained, strict=False):
            self._made[at] += 1
            if guess != token:
                break
            self._right[at] += 1

    def _levels(self, first: int, count: int) -> list[int]:
        return [min(first + n, len(self._assumed) - 1) for n in range(count)]


class Costs:
    """Measured on the steps themselves, and so right for any model, machine and load.

    Only neighbouring steps with the same number of requests are compared, which takes out the
    drift of a growing context or a busy machine.
    """

    def __init__(self) -> None:
        self._latest = (0, 0, 0.0)  # requests, drafted rows and seconds of a step that only decoded
        self._moment = self._weight = 0.0  # sums of a least-squares slope, in seconds per row
        self._pass_seconds = 0.0

    def stepped(self, requests: int, drafted: int, seconds: float) -> None:
        before, self._latest = self._latest, (requests, drafted, seconds)
        rows = drafted - before[1] if requests == before[0] else 0
        if rows or not drafted:  # a price that stops all drafts has to fade, or it would stay
            self._moment *= MEMORY
            self._weight *= MEMORY
            self._pass_seconds *= 1 if drafted else MEMORY
        if rows:
            most = min(seconds, before[2]) / requests  # a steeper slope is only a pause
            self._moment += rows**2 * max(-most, min(most, (seconds - before[2]) / rows))
            self._weight += rows**2

    def guessed(self, passes: int, seconds: float) -> None:
        """A draft network guessed this many tokens deep."""
        self._pass_seconds += (seconds / passes - self._pass_seconds) / 4

    def price(self, requests: int) -> float:
        """Of one more token in every request's draft, as a share of a step with no drafts."""
        usual = requests / (requests + USUAL_ROWS)
        _, drafted, seconds = self._latest
        if not seconds:
            return usual
        row = max(0.0, self._moment / self._weight) if self._weight else 0.0
        plain = max(seconds - row * drafted, seconds / (1 + drafted))
        weighed = self._weight * row * requests / plain + USUAL_WEIGHT * usual
        return weighed / (self._weight + USUAL_WEIGHT) + self._pass_seconds / plain


def worthwhile(chances: list[float], price: float) -> int:
    """The length that gives the most tokens for the time."""
    tokens = time = 1.0
    for length, chance in enumerate(chances):
        if chance * time <= price * tokens:
            return length
        tokens, time = tokens + chance, time + price
    return len(chances)
