"""Finds the request that keeps crashing the worker, by keeping suspects in separate steps.

Requests are divided into numbered lanes, and the scheduler never mixes lanes in one step. Every
request begins in lane 0. One crash proves nothing about the requests in its step, but those that
are in a second crash are split among new lanes, and again at each further crash. That either leaves
one request crashing alone, which is the culprit, or ends the crashes.
"""

import itertools
from dataclasses import dataclass, field

from stoker.contract.channel import StepShape
from stoker.contract.messages import Request
from stoker.contract.params import SamplingParams

# More lanes would find a culprit in fewer restarts, but leave smaller batches if there is none.
LANES_PER_SPLIT = 4
# A request that crashes alone is the culprit after this many crashes in a row at one position,
MAX_CRASHES_AT_ONE_POSITION = 3
# or after this many at any positions, if it never gets further.
MAX_CRASHES_WITHOUT_PROGRESS = 8

PROBE_ID = -1
PROBE_PROMPT_TOKENS = 8
PROBE_OUTPUT_TOKENS = 2


@dataclass
class _Suspect:
    """A request that has been in a step that crashed."""

    crash_ids: set[int] = field(default_factory=set)  # its crashes that no culprit explains
    lane: int = 0
    start: int = 0  # the range of positions that it was computing in its latest crash
    end: int = 0
    furthest_end: int = 0
    num_crashes_at_position: int = 0
    num_crashes_without_progress: int = 0

    def add_crash(self, crash_id: int, start: int, end: int) -> None:
        # Ranges that only touch count as one position. A resumed request makes its next token by
        # prefill, so a fault in decoding moves on by one token with each crash.
        is_same_position = start <= self.end and self.start <= end
        if not is_same_position:
            self.num_crashes_at_position = 0
        if end > self.furthest_end:
            self.num_crashes_without_progress = 0
            self.furthest_end = end
        self.num_crashes_at_position += 1
        self.num_crashes_without_progress += 1
        self.start = start
        self.end = end
        self.crash_ids.add(crash_id)

    @property
    def keeps_crashing(self) -> bool:
        return (
            self.num_crashes_at_position >= MAX_CRASHES_AT_ONE_POSITION
            or self.num_crashes_without_progress >= MAX_CRASHES_WITHOUT_PROGRESS
        )


class Isolation:
    def __init__(self) -> None:
        self._suspects: dict[int, _Suspect] = {}  # by request id
        self._ids = itertools.count(1)  # numbers both crashes and lanes

    @property
    def lanes(self) -> dict[int, int]:
        """The lane of each request that is outside lane 0, by request id."""
        return {
            request_id: suspect.lane
            for request_id, suspect in self._suspects.items()
            if suspect.lane
        }

    def record_crash(self, step: StepShape, live_ids: set[int]) -> int | None:
        """Returns the id of the culprit if that is now clear, and otherwise splits the suspects."""
        for request_id in self._suspects.keys() - live_ids:
            del self._suspects[request_id]
        crash_id = next(self._ids)
        ranges = _position_ranges(step)
        repeated_ids = []  # the requests that were in this crash and in an earlier one
        for request_id in sorted(ranges.keys() & live_ids):
            suspect = self._suspects.setdefault(request_id, _Suspect())
            suspect.add_crash(crash_id, *ranges[request_id])
            if len(suspect.crash_ids) > 1:
                repeated_ids.append(request_id)

        ran_alone = len(ranges) == 1
        if ran_alone and repeated_ids and self._suspects[repeated_ids[0]].keeps_crashing:
            culprit = repeated_ids[0]
            self._forget_crashes(self._suspects.pop(culprit).crash_ids)
            return culprit
        new_lanes = [next(self._ids) for _ in range(LANES_PER_SPLIT)]
        for index, request_id in enumerate(repeated_ids):
            part = index * LANES_PER_SPLIT // len(repeated_ids)
            self._suspects[request_id].lane = new_lanes[part]
        return None

    def _forget_crashes(self, crash_ids: set[int]) -> None:
        """Clears the other requests of the crashes that a culprit explains."""
        for request_id, suspect in list(self._suspects.items()):
            suspect.crash_ids -= crash_ids
            if not suspect.crash_ids:
                del self._suspects[request_id]
            elif len(suspect.crash_ids) == 1:
                suspect.lane = 0


def probe_request(max_model_len: int) -> Request:
    """Returns a harmless prefill and decode. If they crash too, no request was ever to blame."""
    prompt_length = max(1, min(PROBE_PROMPT_TOKENS, max_model_len - PROBE_OUTPUT_TOKENS))
    max_tokens = min(PROBE_OUTPUT_TOKENS, max_model_len - prompt_length)
    return Request(
        id=PROBE_ID,
        tokens=[0] * prompt_length,
        prompt_length=prompt_length,
        params=SamplingParams(max_tokens=max_tokens, allowed_token_ids=[0]),
        seed=0,
        stop_tokens=[],
    )


def _position_ranges(step: StepShape) -> dict[int, tuple[int, int]]:
    """Returns each request's start and end position, over all its chunks that were in flight."""
    ranges: dict[int, tuple[int, int]] = {}
    for request_id, position, num_tokens in step:
        start, end = ranges.get(request_id, (position, position))
        ranges[request_id] = (min(start, position), max(end, position + num_tokens))
    return ranges
