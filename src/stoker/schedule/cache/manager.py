"""The scheduler's one view of the cache: the state slots, and all of a model's policies."""

from array import array
from typing import NamedTuple

from stoker.contract.settings import Settings
from stoker.schedule.cache.full_pages import FullPages
from stoker.schedule.cache.page_pool import PagePool
from stoker.schedule.cache.policy import CacheCopy, CachePolicy, Hit
from stoker.schedule.cache.snapshots import StateSnapshots
from stoker.schedule.cache.window_pages import WindowPages, assured_chunk
from stoker.schedule.sequence import Sequence


class CacheSizes(NamedTuple):
    pages_per_group: tuple[int, ...]  # in the order of the manifest's cache groups
    num_slots: int  # a running sequence holds one, even if the model has no state
    pages_per_snapshot: int = 0  # 0 if the model has no recurrent state
    windows: tuple[int, ...] = ()  # in tokens, of each group after the first
    uncut_tokens: int = 0  # the most tokens that have to share a step


class CacheManager:
    """`CachePolicy` documents the methods that are passed on to each policy."""

    def __init__(self, sizes: CacheSizes, settings: Settings) -> None:
        prefix_caching = settings.enable_prefix_caching
        self.uncut_tokens = sizes.uncut_tokens
        self.pools = [PagePool(size) for size in sizes.pages_per_group]
        # A hit is looked for in this order. Whatever takes or frees pages goes in reverse order, so
        # that a policy can mark what it parked in a pool as used before that pool evicts anything.
        self.policies: list[CachePolicy] = [
            FullPages(self.pools[0], group=0, prefix_caching=prefix_caching)
        ]
        for group, window in enumerate(sizes.windows, start=1):
            policy = WindowPages(
                self.pools[group],
                group,
                window=window,
                assured_chunk=assured_chunk(settings.token_budget, sizes.uncut_tokens),
                prefix_caching=prefix_caching,
            )
            self.policies.append(policy)
        if prefix_caching and sizes.pages_per_snapshot:
            self.policies.append(StateSnapshots(self.pools[0], sizes.pages_per_snapshot))
        self.free_slots = list(reversed(range(sizes.num_slots)))
        self._num_slots = sizes.num_slots

    @property
    def has_free_slot(self) -> bool:
        return bool(self.free_slots)

    @property
    def usage(self) -> float:
        """The share of pages that sequences hold in the fullest group, from 0 to 1."""
        return max(1 - pool.num_free / pool.size for pool in self.pools)

    def find_hit(self, sequence: Sequence) -> Hit:
        """Asks the policies in turn, until none of them shortens the hit any further."""
        policies = self.policies
        num_pages = num_matched = policies[0].longest_hit(sequence, sequence.num_reusable_pages)
        num_agreeing = 1
        turn = 0
        while num_agreeing < len(policies):
            turn = (turn + 1) % len(policies)
            longest = policies[turn].longest_hit(sequence, num_pages)
            num_agreeing = num_agreeing + 1 if longest == num_pages else 1
            num_pages = longest
        return Hit(num_pages, num_matched)

    def estimate_uncached_tokens(self, sequence: Sequence, most: int | None = None) -> int:
        """Returns about how many of its tokens remain to be computed.

        One lookup can show that there are more than `most`. The count may then be too high.
        """
        length = len(sequence.tokens)
        if sequence.page_tables:
            return length - sequence.num_computed_tokens
        fewest_pages = 0 if most is None else max(0, -(-(length - most) // sequence.page_tokens))
        num_pages = sequence.num_reusable_pages
        for policy in self.policies:
            num_pages = policy.estimate_hit(sequence, fewest_pages, num_pages)
        return length - num_pages * sequence.page_tokens

    def can_admit(self, sequence: Sequence, hit: Hit) -> bool:
        return all(policy.can_admit(sequence, hit) for policy in self.policies)

    def keep_for(self, sequence: Sequence, hit: Hit) -> None:
        for policy in self.policies:
            policy.keep_for(sequence, hit)

    def admit(self, sequence: Sequence, hit: Hit) -> list[CacheCopy]:
        sequence.state_slot = self.free_slots.pop()
        sequence.page_tables = [array("i") for _ in self.pools]
        return [copy for policy in reversed(self.policies) for copy in policy.admit(sequence, hit)]

    def release_passed(self, sequences: list[Sequence]) -> None:
        for policy in reversed(self.policies):
            policy.release_passed(sequences)

    def grow(self, sequence: Sequence, end: int, spare_pages: int = 0) -> bool:
        """Makes room for the positions up to `end`, or changes nothing and returns false."""
        for policy in self.policies:
            if not policy.can_grow(sequence, end, spare_pages):
                return False
        for policy in reversed(self.policies):
            policy.grow(sequence, end)
        return True

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        for policy in self.policies:
            end = policy.chunk_end(sequence, end)
        return end

    def draft_end(self, sequence: Sequence, end: int) -> int:
        for policy in self.policies:
            end = policy.draft_end(sequence, end)
        return end

    def computed(self, sequence: Sequence, start: int) -> None:
        for policy in self.policies:
            policy.computed(sequence, start)

    def take_copies_out(self) -> list[CacheCopy]:
        return [copy for policy in self.policies for copy in policy.take_copies_out()]

    def release(self, sequence: Sequence, *, failed: bool) -> None:
        for policy in reversed(self.policies):
            policy.release(sequence, failed=failed)
        self.free_slots.append(sequence.state_slot)
        sequence.page_tables = []

    def finish(self, sequence: Sequence, *, failed: bool) -> None:
        """Ends a running or waiting sequence, and releases whatever it holds."""
        for policy in self.policies:
            policy.finish(sequence, failed=failed)
        if sequence.page_tables:
            self.release(sequence, failed=failed)

    def reset(self) -> bool:
        """Empties the prefix cache. Returns false instead if some sequence is running."""
        if len(self.free_slots) != self._num_slots:
            return False
        for policy in self.policies:
            policy.reset()
        return True

    def check_idle(self) -> None:
        for policy in self.policies:
            policy.check_idle()
        if len(self.free_slots) != self._num_slots:
            raise AssertionError("state slots leaked")
