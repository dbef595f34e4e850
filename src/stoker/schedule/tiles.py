"""Decides which image tile the vision tower works on, and which encoded tiles are kept.

A sequence sits out of the steps until the tiles of its next chunk are encoded. Meanwhile slices of
the tower's work alternate with the other sequences' steps.
"""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

from stoker.contract.messages import ImageTile
from stoker.schedule.cache.manager import CacheManager
from stoker.schedule.plan import StepPlan, TileSlice
from stoker.schedule.sequence import Sequence

OVERTAKING_RATIO = 4  # A tile may be encoded beside one that is at least this many times as large.

Needs = dict[Sequence, list[ImageTile]]


class TileLimits(NamedTuple):
    """Both are in tokens. A single tile is encoded and held whatever its size."""

    held: int  # by the feature cache, including the tiles that are being encoded
    encoding: int  # at one time, which is what the tower's workspace has room for


NO_TOWER = TileLimits(held=0, encoding=0)


class TileQueue:
    """Tiles are known by their digests, so requests that show the same image share the work."""

    def __init__(self, cache: CacheManager, token_budget: int, limits: TileLimits) -> None:
        self._cache = cache
        self._token_budget = token_budget
        self._limits = limits
        # These map digests to numbers of tokens.
        self._encoded: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._begun: OrderedDict[bytes, int] = OrderedDict()  # in the order of their next slices
        # These are the tiles of each sequence's next chunk, as of its latest `is_ready`.
        self._needs: WeakKeyDictionary[Sequence, list[ImageTile]] = WeakKeyDictionary()
        self._had_last_turn = False

    def is_ready(self, sequence: Sequence) -> bool:
        """Returns whether the tiles of its next chunk are encoded, and otherwise asks for them."""
        if not sequence.request.image_tiles:
            return True
        start = sequence.num_computed_tokens
        if not sequence.page_tables:  # It is waiting, and needs no tile of its cached prefix.
            if self._missing(self._needs.get(sequence, [])) or self._follows_another(sequence):
                return False
            start = self._cache.find_hit(sequence).num_pages * sequence.page_tokens

        needs: list[ImageTile] = []
        num_tokens = 0
        for tile in tiles_between(sequence, start, start + self._token_budget):
            num_tokens += tile.tokens
            if needs and num_tokens > self._limits.held:
                break
            needs.append(tile)
        if needs:
            self._needs[sequence] = needs
        else:
            self._needs.pop(sequence, None)
        return not self._missing(needs)

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        """Returns where a ready sequence's chunk has to end, if it could reach `end`."""
        for tile in tiles_between(sequence, sequence.num_computed_tokens, end):
            if tile.digest not in self._encoded:
                return tile.start
            self._encoded.move_to_end(tile.digest)
        return end

    def plan_slice(self, plan: StepPlan, sequences: Iterable[Sequence]) -> None:
        """Gives the plan to the tower, if that has work and did not get the plan before.

        `sequences` are the running ones and then the first waiting ones, in order.
        """
        has_turn = not self._had_last_turn
        self._had_last_turn = False
        if not self._needs and not self._begun:
            return
        needs = {each: self._needs[each] for each in sequences if each in self._needs}
        wanted: dict[bytes, TileSlice] = {}
        for sequence, tiles in needs.items():
            for tile in self._missing(tiles):
                wanted.setdefault(tile.digest, TileSlice(tile, [])).sequences.append(sequence)
        for digest in self._begun.keys() - wanted.keys():  # Its requests have ended.
            del self._begun[digest]
            plan.dropped_tiles.append(digest)
        if not has_turn:
            return

        new = next((each for each in wanted.values() if self._may_begin(each.tile)), None)
        if new and self._make_room(new, needs, plan):
            self._begun[new.tile.digest] = new.tile.tokens
        if self._begun:
            digest = next(iter(self._begun))
            self._begun.move_to_end(digest)
            plan.tile_slice = wanted[digest]
            self._had_last_turn = True

    def finish(self, tile: ImageTile) -> None:
        """Learns that the latest slice was the tile's last."""
        self._encoded[tile.digest] = self._begun.pop(tile.digest)

    def forget(self) -> list[bytes]:
        """Forgets every tile, and returns the digests of those that were encoded or begun."""
        digests = [*self._encoded, *self._begun]
        self._encoded.clear()
        self._begun.clear()
        return digests

    def _missing(self, tiles: list[ImageTile]) -> list[ImageTile]:
        return [tile for tile in tiles if tile.digest not in self._encoded]

    def _follows_another(self, waiting: Sequence) -> bool:
        """Returns whether a running sequence awaits one of its tiles.

        The two probably have the same prompt, which only one of them should compute.
        """
        running = (tiles for sequence, tiles in self._needs.items() if sequence.page_tables)
        awaited = {tile.digest for tiles in running for tile in self._missing(tiles)}
        return any(tile.digest in awaited for tile in waiting.request.image_tiles)

    def _may_begin(self, tile: ImageTile) -> bool:
        """Tiles are encoded in order, but a small one need not wait until a large one is done."""
        if len(self._begun) != 1:
            return not self._begun
        (other_tokens,) = self._begun.values()
        is_small = OVERTAKING_RATIO * tile.tokens <= other_tokens
        return is_small and other_tokens + tile.tokens <= self._limits.encoding

    def _make_room(self, new: TileSlice, needs: Needs, plan: StepPlan) -> bool:
        """Evicts encoded tiles until the new one fits, or evicts none and returns false.

        It spares what this sequence and those ahead of it need, and what a running one is about to
        use. The first sequence in line can therefore always go on.
        """
        spared: set[bytes] = set()
        is_ahead = True
        for sequence, tiles in needs.items():
            if is_ahead or (sequence.page_tables and not self._missing(tiles)):
                spared.update(tile.digest for tile in tiles)
            is_ahead = is_ahead and sequence is not new.sequences[0]
        needed = {tile.digest for tiles in needs.values() for tile in tiles}

        num_held = sum(self._encoded.values()) + sum(self._begun.values())
        most_held = max(0, self._limits.held - new.tile.tokens)
        evicted = []
        for digest in sorted(self._encoded, key=lambda digest: digest in needed):
            if num_held > most_held and digest not in spared:
                num_held -= self._encoded[digest]
                evicted.append(digest)
        if num_held > most_held:
            return False
        for digest in evicted:
            del self._encoded[digest]
        plan.dropped_tiles += evicted
        return True


def tiles_between(sequence: Sequence, start: int, end: int) -> Iterator[ImageTile]:
    """Yields the tiles that reach into the positions from `start` up to `end`."""
    tiles = sequence.request.image_tiles
    for tile in islice(tiles, bisect_right(tiles, start, key=lambda tile: tile.end), None):
        if tile.start >= end:
            return
        yield tile
