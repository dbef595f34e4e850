"""The page pool, which is also the prefix cache: a cached page is a free page with a name."""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """A page is held by sequences, cached under a key with no holder, or empty.

    Empty pages that were used before are handed out ahead of those never touched, so memory is
    committed only as the cache really grows. Cached pages go last, least recently used first.

    A snapshot of a recurrent state is a set of cached pages that nobody ever holds. It is copied in
    before a step and out after one, and it goes as a whole when any of its pages is needed.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._untouched = 0  # the first page that has never been handed out
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unheld, oldest first
        self._holders: dict[int, int] = {}
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._snapshots: dict[bytes, list[int]] = {}
        self._snapshot_in: dict[int, bytes] = {}
        self._claims: dict[bytes, set[int]] = {}  # the requests that want each snapshot kept

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached run of these keys. Changes nothing."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def acquire(self, shared: list[int], fresh: int) -> list[int] | None:
        """Holds the `shared` pages and `fresh` more, or changes nothing if they do not fit."""
        if fresh + sum(page in self._idle for page in shared) > self.available:
            return None
        for page in shared:
            self._idle.pop(page, None)
        pages = shared + [self._take() for _ in range(fresh)]
        for page in pages:
            self._holders[page] = self._holders.get(page, 0) + 1
        return pages

    def release(self, pages: Iterable[int]) -> None:
        """Pages released first are evicted first."""
        for page in pages:
            self._holders[page] -= 1
            if self._holders[page] == 0:
                del self._holders[page]
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._empty.append(page)

    def publish(self, page: int, key: bytes) -> None:
        """Names a held, full page. If the key has a held page already, that one stays.

        An idle one makes way, or it would be evicted from under the pages that follow it.
        """
        if (older := self._page_of.get(key, -1)) in self._idle:
            del self._idle[older]
            self.retract(older)
            self._empty.append(older)
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def retract(self, page: int) -> None:
        """Takes a held page's name away, so that nobody else finds it."""
        if page in self._key_of:
            del self._page_of[self._key_of.pop(page)]

    def has_snapshot(self, key: bytes) -> bool:
        return key in self._snapshots

    def claim_snapshot(self, key: bytes, request_id: int) -> list[int]:
        """Its pages, which keep their contents until the next step runs. They become the newest."""
        self._claims[key].add(request_id)
        for page in self._snapshots[key]:
            self._idle.move_to_end(page)
        return self._snapshots[key]

    def add_snapshot(self, key: bytes, size: int) -> list[int] | None:
        """Pages for a new snapshot, or None if there is one already or it does not fit."""
        if key in self._snapshots or size > self.available:
            return None
        pages = self._snapshots[key] = [self._take() for _ in range(size)]
        self._claims[key] = set()
        self._snapshot_in |= dict.fromkeys(pages, key)
        self._idle.update(dict.fromkeys(pages))
        return pages

    def disclaim_snapshot(self, key: bytes, request_id: int) -> None:
        """It goes at once if nobody else has claimed it."""
        self._claims.get(key, set()).discard(request_id)
        if not self._claims.get(key):
            self.forget_snapshot(key)

    def forget_snapshot(self, key: bytes) -> None:
        self._claims.pop(key, None)
        for page in self._snapshots.pop(key, ()):
            del self._idle[page], self._snapshot_in[page]
            self._empty.append(page)

    def reset_prefix_cache(self) -> bool:
        """Forgets every cached page and snapshot. Returns false instead if a page is held."""
        if self._holders:
            return False
        for key in list(self._snapshots):
            self.forget_snapshot(key)
        for page in self._idle:
            self.retract(page)
            self._empty.append(page)
        self._idle.clear()
        return True

    def check_idle(self) -> None:
        """With no sequence running, every page that was ever used is empty or cached."""
        if self._holders or len(self._empty) + len(self._idle) != self._untouched:
            raise AssertionError(f"pages leaked: {len(self._holders)} are held by nobody")

    def _take(self) -> int:
        if self._empty:
            return self._empty.pop()
        if self._untouched < self.size:
            self._untouched += 1
            return self._untouched - 1
        page = next(iter(self._idle))
        if page in self._snapshot_in:
            self.forget_snapshot(self._snapshot_in[page])
            return self._empty.pop()
        del self._idle[page]
        self.retract(page)
        return page
