"""Divides the cache's memory among its groups. The division is fixed while the worker runs."""

import bisect
from collections.abc import Callable

from stoker.contract.settings import PAGE_TOKENS, Settings
from stoker.manifest.manifest import Manifest
from stoker.schedule.cache.window_pages import MARGIN, assured_chunk, pages_for_one_sequence

MAX_PAGES = 2**31 // PAGE_TOKENS  # A slot mapping is int32.
# A window group is sized for requests of this many tokens, or of this many windows if that is more.
USUAL_REQUEST_TOKENS = 4096
USUAL_REQUEST_WINDOWS = 4

PagesPerGroup = tuple[int, ...]  # in the order of the manifest's cache groups


class CacheLayout:
    """The first group keeps every token, so its pages say how many tokens the cache holds."""

    def __init__(self, settings: Settings, manifest: Manifest) -> None:
        self._settings = settings
        self._page_bytes = [manifest.page_bytes_of(group) for group in manifest.cache_groups]
        self._windows = manifest.cache_windows
        self._assured_chunk = assured_chunk(settings.token_budget, manifest.uncut_tokens)

    def nbytes(self, pages: PagesPerGroup) -> int:
        return sum(count * size for count, size in zip(pages, self._page_bytes, strict=True))

    def for_one_request(self, num_tokens: int) -> PagesPerGroup:
        """Returns the fewest pages with which a request of this length can run."""
        page_tokens = self._settings.page_tokens
        num_pages = -(-num_tokens // page_tokens)
        return tuple(
            min(num_pages, pages_for_one_sequence(window, self._assured_chunk, page_tokens))
            if window
            else num_pages
            for window in self._windows
        )

    def divide(self, nbytes: int, context: int | None) -> PagesPerGroup:
        """Returns the most pages that fit. A stated `context` comes before running many requests.

        If that context does not fit, the result is for the longest one that does.
        """
        page_tokens = self._settings.page_tokens
        balanced = self._largest(self._balanced, nbytes)
        if context is None or balanced[0] * page_tokens >= context:
            return balanced
        least = self.for_one_request(context)
        if self.nbytes(least) > nbytes:
            return self._largest(lambda count: self.for_one_request(count * page_tokens), nbytes)
        return self._largest(lambda count: tuple(map(max, least, self._balanced(count))), nbytes)

    def capped(self, pages: PagesPerGroup, most_pages: int) -> PagesPerGroup:
        """Returns no more than a division with `most_pages` in its first group would have."""
        return tuple(map(min, pages, self._balanced(most_pages)))

    def _balanced(self, num_pages: int) -> PagesPerGroup:
        """Returns pages for one request of `num_pages`, or else for many of the usual length."""
        least = self.for_one_request(num_pages * self._settings.page_tokens)
        counts = []
        for window, fewest in zip(self._windows, least, strict=True):
            usual_tokens = max(USUAL_REQUEST_TOKENS, USUAL_REQUEST_WINDOWS * window)
            held_tokens = MARGIN + window + self._settings.page_tokens  # by a decoding request
            counts.append(min(num_pages, fewest + num_pages * held_tokens // usual_tokens))
        return tuple(counts)

    def _largest(self, layout: Callable[[int], PagesPerGroup], nbytes: int) -> PagesPerGroup:
        """Returns the largest layout that fits. `layout` must grow with its argument."""
        counts = range(1, MAX_PAGES + 1)
        return layout(bisect.bisect(counts, nbytes, key=lambda count: self.nbytes(layout(count))))
