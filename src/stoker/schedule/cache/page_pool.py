"""The page pool, which is also the prefix cache: a cached page is a free page with a key."""

from collections import OrderedDict
from collections.abc import Callable, Iterable


class PagePool:
    """A page is held by sequences, or cached with no holder, or empty.

    Empty pages that were used before are handed out ahead of those never touched, so memory is
    committed only as the cache really grows. Cached pages go last, the least recently used first.

    A policy may also park data of its own in a set of pages that nobody holds. They age as cached
    pages do, and are evicted together.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.num_touched = 0  # The pages from this one on have never been handed out.
        self._empty: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached or parked, oldest first
        self._num_holders: dict[int, int] = {}
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._evict_parked: dict[int, Callable[[], None]] = {}  # by page

    @property
    def num_free(self) -> int:
        return self.size - len(self._num_holders)

    def has(self, key: bytes) -> bool:
        return key in self._page_of

    def pages_of(self, keys: Iterable[bytes]) -> list[int]:
        """Returns the pages that are cached under these keys, all of which must be there."""
        return list(map(self._page_of.__getitem__, keys))

    def can_acquire(self, cached: list[int], num_new: int) -> bool:
        num_unheld = sum(map(self._evictable.__contains__, cached))
        return num_unheld + num_new <= self.num_free

    def acquire(self, cached: list[int], num_new: int) -> list[int]:
        """Holds the `cached` pages and `num_new` more, and returns them all."""
        for page in cached:
            self._evictable.pop(page, None)
        pages = cached + [self._take() for _ in range(num_new)]
        for page in pages:
            self._num_holders[page] = self._num_holders.get(page, 0) + 1
        return pages

    def has_one_holder(self, page: int) -> bool:
        return self._num_holders[page] == 1

    def release(self, pages: Iterable[int], *, evict_first: bool = False) -> None:
        """Pages are evicted in the order of their release, unless they are to go before all."""
        for page in pages:
            self._num_holders[page] -= 1
            if self._num_holders[page] == 0:
                del self._num_holders[page]
                if page in self._key_of:
                    self._evictable[page] = None
                    if evict_first:
                        self._evictable.move_to_end(page, last=False)
                else:
                    self._empty.append(page)

    def publish(self, page: int, key: bytes) -> None:
        """Caches a held, full page under this key, unless another held page has the key.

        An unheld one makes way, or it would be evicted from under the pages that follow it.
        """
        if (older := self._page_of.get(key, -1)) in self._evictable:
            self._evict(older)
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def unpublish(self, page: int) -> None:
        """Takes a page's key away, so that nobody else finds it."""
        if page in self._key_of:
            del self._page_of[self._key_of.pop(page)]

    def forget(self, key: bytes) -> None:
        """Removes the key from the cache, whether or not its page is held."""
        page = self._page_of.get(key, -1)
        if page in self._evictable:
            self._evict(page)
        else:
            self.unpublish(page)

    def park(self, num_pages: int, evict: Callable[[], None]) -> list[int]:
        """Returns pages for the caller's data. The pool calls `evict`, which must `unpark` them."""
        pages = [self._take() for _ in range(num_pages)]
        self._evict_parked.update(dict.fromkeys(pages, evict))
        self._evictable.update(dict.fromkeys(pages))
        return pages

    def touch(self, parked: list[int]) -> None:
        """Makes these pages the most recently used."""
        for page in parked:
            self._evictable.move_to_end(page)

    def unpark(self, parked: list[int]) -> None:
        for page in parked:
            del self._evictable[page], self._evict_parked[page]
            self._empty.append(page)

    def evict_all(self) -> None:
        while self._evictable:
            self._evict(next(iter(self._evictable)))

    def check_idle(self) -> None:
        """With no sequence running, every page that was ever used must be empty or evictable."""
        if self._num_holders or len(self._empty) + len(self._evictable) != self.num_touched:
            raise AssertionError(f"pages leaked: {len(self._num_holders)} are held by nobody")

    def _take(self) -> int:
        if not self._empty:
            if self.num_touched < self.size:
                self.num_touched += 1
                return self.num_touched - 1
            self._evict(next(iter(self._evictable)))
        return self._empty.pop()

    def _evict(self, page: int) -> None:
        if evict := self._evict_parked.get(page):
            evict()
            return
        del self._evictable[page]
        self.unpublish(page)
        self._empty.append(page)
