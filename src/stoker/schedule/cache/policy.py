"""The interface behind which each kind of cache keeps its own books."""

from typing import NamedTuple

from stoker.schedule.sequence import Sequence


class CacheCopy(NamedTuple):
    """Asks every rank for a copy between a state slot and pages of the first cache group."""

    state_slot: int
    pages: list[int]


class Hit(NamedTuple):
    """The prefix of a waiting sequence that need not be computed."""

    num_pages: int  # every policy can resume after this many
    num_matched_pages: int  # the first policy has this many, which may be more


class CachePolicy:
    """One kind of cache. Each method's default is that of a policy which has no say in the matter.

    A method that asks a question changes nothing, and its answer holds until the next change.
    """

    def longest_hit(self, sequence: Sequence, most_pages: int) -> int:
        """Returns the most pages, up to `most_pages`, after which the sequence can resume."""
        return most_pages

    def estimate_hit(self, sequence: Sequence, fewest_pages: int, most_pages: int) -> int:
        """Is like `longest_hit`, but cheap, and may return 0 for a hit below `fewest_pages`."""
        return self.longest_hit(sequence, most_pages)

    def can_admit(self, sequence: Sequence, hit: Hit) -> bool:
        return True

    def keep_for(self, sequence: Sequence, hit: Hit) -> None:
        """Learns that a sequence with this hit has to wait, so that the hit does not age."""

    def admit(self, sequence: Sequence, hit: Hit) -> list[CacheCopy]:
        """Takes what the whole prompt needs. Returns the copies to make before its first step."""
        return []

    def release_passed(self, sequences: list[Sequence]) -> None:
        """Takes back the pages that these sequences' next chunks will not read.

        It is called only as a step is scheduled. A draft gets its pages before that, while a draft
        network has yet to read the last chunk.
        """

    def can_grow(self, sequence: Sequence, end: int, spare_pages: int) -> bool:
        """Returns whether positions up to `end` fit. Any new page must leave `spare_pages` free."""
        return True

    def grow(self, sequence: Sequence, end: int) -> None:
        """Takes what the positions up to `end` need."""

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        """Returns where the next chunk has to end, if it could reach `end`."""
        return end

    def draft_end(self, sequence: Sequence, end: int) -> int:
        """Returns where a draft after the sequence's tokens has to end, if it could reach `end`."""
        return end

    def computed(self, sequence: Sequence, start: int) -> None:
        """Caches the positions from `start` that a scheduled step computes from known tokens."""

    def take_copies_out(self) -> list[CacheCopy]:
        """Returns the copies that `computed` has made due, to be made after the latest step."""
        return []

    def release(self, sequence: Sequence, *, failed: bool) -> None:
        """Takes back what a running sequence holds. What a failed one computed is not kept."""

    def finish(self, sequence: Sequence, *, failed: bool) -> None:
        """Learns that a request has ended. If it is running, `release` follows."""

    def reset(self) -> None:
        """Forgets all that is cached. No sequence is running."""

    def check_idle(self) -> None:
        """Raises if something is still held, although no sequence is running."""
