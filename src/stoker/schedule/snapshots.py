"""Where a hybrid model's recurrent state is saved, so that a later prompt can resume from there.

Cached pages are of no use to such a model without the state that follows them, and a state is as
large as thousands of tokens' pages. So states are saved only where a prompt is likely to resume.
"""

from stoker.schedule.pages import PagePool
from stoker.schedule.sequence import Sequence

WORTHWHILE = 48  # tokens; recomputing this many is cheaper than ending a chunk early to save them
MARGIN = 16  # a text's last tokens, which the next turn's template or tokeniser may change
STRIDE = 32  # between snapshots of a reply
PROMPT_STRIDE = 4096  # between those that let a long prefill go on after an abort or preemption


class Snapshots:
    def __init__(self, pool: PagePool, size: int) -> None:
        self._pool = pool
        self._size = size  # pages

    def latest(self, sequence: Sequence, pages: int, fewest: int = 0) -> int:
        """The most of its first `pages` pages that a snapshot follows, or 0 if under `fewest`."""
        counts = range(pages, max(0, fewest - 1), -1)
        return next((n for n in counts if self._pool.has_snapshot(sequence.key(n - 1))), 0)

    def resume(self, sequence: Sequence, pages: int) -> list[int]:
        """The pages of the snapshot that follows its first `pages`."""
        key = sequence.key(pages - 1)
        sequence.saved.append(key)
        if key not in sequence.rolling:
            sequence.anchor = key
        return self._pool.claim_snapshot(key, sequence.request.id)

    def aim(self, sequence: Sequence, matched: int) -> None:
        """Sets where chunks must end: where a prompt leaves the cached ones, and near its end."""
        last = sequence.saved_at = sequence.planned
        near_end = (len(sequence.tokens) - MARGIN) // sequence.page_tokens * sequence.page_tokens
        sequence.stops = []
        if (branch := min(matched, near_end)) - last > WORTHWHILE:
            sequence.stops.append(last := branch)
        if len(sequence.tokens) - last > WORTHWHILE and near_end > last:
            sequence.stops.append(near_end)

    def cut(self, sequence: Sequence, end: int) -> int:
        """Where a chunk that could reach `end` has to end."""
        if not sequence.stops or end >= sequence.stops[0]:
            return min([end, *sequence.stops[:1]])
        whole = end - end % sequence.page_tokens
        saving = whole > sequence.planned and whole - sequence.saved_at >= PROMPT_STRIDE
        return whole if saving else end

    def is_due(self, sequence: Sequence) -> bool:
        """Whether to save the state that follows the planned tokens."""
        end, unsaved = sequence.planned, sequence.planned - sequence.saved_at
        if end % sequence.page_tokens:
            return False
        if sequence.stops:
            return end == sequence.stops[0] or unsaved >= PROMPT_STRIDE
        return end >= sequence.request.prompt_length and unsaved >= STRIDE

    def next_in_reply(self, sequence: Sequence) -> int:
        """The first position that will be due, of those from the end of its tokens on."""
        earliest = max(len(sequence.tokens), sequence.saved_at + STRIDE)
        return -(-earliest // sequence.page_tokens) * sequence.page_tokens

    def take(self, sequence: Sequence) -> list[int] | None:
        """Pages to save a due state in, unless it is there already or there is no room."""
        key = sequence.key(sequence.planned // sequence.page_tokens - 1)
        rolling = not sequence.stops
        self._pool.disclaim_snapshot(sequence.interim, sequence.request.id)
        if rolling or sequence.planned == sequence.stops[0]:
            sequence.stops, sequence.interim = sequence.stops[1:], b""
        else:
            sequence.interim = key
        sequence.saved_at = sequence.planned
        # A reply keeps its last two, since a stop string may turn out to have ended it earlier.
        if rolling and len(sequence.rolling) == 2:
            self._pool.disclaim_snapshot(sequence.rolling.pop(0), sequence.request.id)
        if rolling:
            self._renew(sequence, sequence.anchor)
        pages = self._pool.add_snapshot(key, self._size)
        self._renew(sequence, key)
        if rolling:
            sequence.rolling.append(key)
        else:
            sequence.anchor = key
            sequence.saved += [key] * (pages is not None)
        return pages

    def finish(self, sequence: Sequence, *, failed: bool) -> None:
        if failed:
            for key in sequence.saved + sequence.rolling:
                self._pool.forget_snapshot(key)
            return
        if sequence.finish_reason() and len(sequence.tokens) - sequence.saved_at >= MARGIN:
            for key in sequence.rolling[:-1]:
                self._pool.disclaim_snapshot(key, sequence.request.id)
        self._renew(sequence, sequence.anchor)

    def _renew(self, sequence: Sequence, key: bytes) -> None:
        """Held pages do not age, and so neither may the snapshot that makes them worth keeping."""
        if self._pool.has_snapshot(key):
            self._pool.claim_snapshot(key, sequence.request.id)
