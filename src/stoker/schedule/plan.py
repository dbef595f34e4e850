"""What the scheduler decides for one step, or for one slice of the vision tower between steps."""

from typing import NamedTuple

from stoker.contract.messages import ImageTile
from stoker.schedule.cache.policy import CacheCopy
from stoker.schedule.sequence import Sequence


class Chunk(NamedTuple):
    """A sequence's positions from `start` up to `end`. A decode is a chunk of one token."""

    sequence: Sequence
    start: int
    end: int


class TileSlice(NamedTuple):
    """The tile that the vision tower works on for one slice."""

    tile: ImageTile
    sequences: list[Sequence]  # those that wait for it; `tile` has its place in the first


class StepPlan:
    def __init__(self) -> None:
        self.chunks: list[Chunk] = []
        self.num_tokens = 0
        self.num_preemptions = 0
        # An image did not fit whole. That ends admissions, as a spent token budget would.
        self.has_deferred_image = False
        # The id of each request that runs for the first time, with its number of cached tokens.
        self.admitted: list[tuple[int, int]] = []
        self.copies_in: list[CacheCopy] = []  # from the cache, before the step
        self.copies_out: list[CacheCopy] = []  # to the cache, after the step
        self.ahead_of_sampling: list[Sequence] = []  # their chunk's token has not been read yet
        self.drafts: dict[Sequence, list[int]] = {}  # the tokens that end these sequences' chunks
        self.tile_slice: TileSlice | None = None  # A plan that has one has no chunks.
        self.dropped_tiles: list[bytes] = []  # the digests of tiles whose memory is to be freed

    def add(self, chunk: Chunk) -> None:
        self.chunks.append(chunk)
        self.num_tokens += chunk.end - chunk.start
