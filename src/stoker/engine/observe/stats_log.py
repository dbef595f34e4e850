"""The periodic log line about throughput and load, in vLLM's wording."""

import time
from collections import deque

from stoker.engine.engine import Engine
from stoker.engine.observe import load

HIT_RATE_REQUESTS = 1000  # The prefix cache's hit rate covers this many recent requests.


class StatsLog:
    """Sums up one period at a time. `Metrics` adds to its counts."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._recent_lookups: deque[tuple[int, int]] = deque(maxlen=HIT_RATE_REQUESTS)
        self._was_busy = False
        self._start_period()

    def add_cache_lookup(self, *, num_hits: int, num_queried: int) -> None:
        self._recent_lookups.append((num_hits, num_queried))

    def take_line(self) -> str | None:
        """Ends the period and returns its line, or None if it and the one before were idle."""
        line = self._format_line()
        is_busy = bool(self.num_prefilled_tokens or self.num_generated_tokens or self._engine.live)
        should_log = is_busy or self._was_busy
        self._was_busy = is_busy
        self._start_period()
        return line if should_log else None

    def _format_line(self) -> str:
        seconds = time.monotonic() - self._period_start
        num_hits = sum(hits for hits, _ in self._recent_lookups)
        num_queried = sum(queried for _, queried in self._recent_lookups)
        parts = [
            f"Avg prompt throughput: {self.num_prefilled_tokens / seconds:.1f} tokens/s",
            f"Avg generation throughput: {self.num_generated_tokens / seconds:.1f} tokens/s",
            f"Running: {load.num_running(self._engine)} reqs",
            f"Waiting: {load.num_waiting(self._engine)} reqs",
        ]
        if self.num_preemptions:
            parts.append(f"Preemptions: {self.num_preemptions}")
        parts.append(f"GPU KV cache usage: {100 * load.kv_cache_usage(self._engine):.1f}%")
        parts.append(f"Prefix cache hit rate: {100 * num_hits / max(1, num_queried):.1f}%")
        return "Engine 000: " + ", ".join(parts)

    def _start_period(self) -> None:
        self._period_start = time.monotonic()
        self.num_prefilled_tokens = 0
        self.num_generated_tokens = 0
        self.num_preemptions = 0
