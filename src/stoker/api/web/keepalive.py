"""Wakes the streams that have been silent for a while, so that they can send a keep-alive."""

import asyncio
import time

from stoker.api.web.http import KEEP_ALIVE_SECONDS


class Silences:
    """One timer serves them all. With one each, a token would cost more the more streams wait."""

    def __init__(self) -> None:
        self._since: dict[asyncio.Event, float] = {}
        self._timer: asyncio.TimerHandle | None = None

    def begin(self, wake: asyncio.Event) -> None:
        """Counts from now. Once the silence is long, `wake` is set again and again."""
        self._since[wake] = time.monotonic()
        if self._timer is None:
            self._check()

    def forget(self, wake: asyncio.Event) -> None:
        self._since.pop(wake, None)

    def _check(self) -> None:
        long_ago = time.monotonic() - KEEP_ALIVE_SECONDS
        for wake, since in self._since.items():
            if since <= long_ago:
                wake.set()
        later = asyncio.get_running_loop().call_later
        self._timer = later(KEEP_ALIVE_SECONDS / 3, self._check) if self._since else None
