"""The policy that saves recurrent states, so that a later prompt can resume from one.

Cached pages are of no use to a hybrid model without the state that follows them, and a state is as
large as the pages of thousands of tokens. So a snapshot is taken only where a prompt is likely to
resume: where it leaves the cached prompts, near its end, and near the end of its reply.
"""

from dataclasses import dataclass, field
from functools import partial

from stoker.schedule.cache.page_pool import PagePool
from stoker.schedule.cache.policy import CacheCopy, CachePolicy, Hit
from stoker.schedule.sequence import Sequence

# These are all in tokens.
WORTHWHILE = 48  # Computing this many again is cheaper than ending a chunk early to save them.
END_MARGIN = 16  # The next turn's template or tokenizer may change this many at a text's end.
REPLY_STRIDE = 32  # between the snapshots of a reply
PROMPT_STRIDE = 4096  # between those that let a long prefill go on after an abort or a preemption


@dataclass
class _Snapshot:
    pages: list[int]
    claims: set[int] = field(default_factory=set)  # the ids of the requests that want it kept


@dataclass
class _Progress:
    """One sequence's snapshots. Each has the key of the page that it follows."""

    saved_at: int = 0  # the position of the latest one
    stops: list[int] = field(default_factory=list)  # positions ahead in the prompt that get one
    prompt_keys: list[bytes] = field(default_factory=list)  # resumed, or taken in the prompt
    last_prompt_key: bytes = b""  # of the last one within the prompt, whoever took it
    interim_key: bytes = b""  # of one that serves only until the prefill gets further
    reply_keys: list[bytes] = field(default_factory=list)  # of the last two in the reply


class StateSnapshots(CachePolicy):
    """Snapshots are parked in a page pool, so they compete with cached pages by age."""

    def __init__(self, pool: PagePool, pages_per_snapshot: int) -> None:
        self._pool = pool
        self._pages_per_snapshot = pages_per_snapshot
        self._snapshots: dict[bytes, _Snapshot] = {}
        self._progress: dict[Sequence, _Progress] = {}
        self._due: dict[Sequence, bytes] = {}  # those whose latest chunk ends at a snapshot's key

    def has(self, key: bytes) -> bool:
        return key in self._snapshots

    def longest_hit(self, sequence: Sequence, most_pages: int) -> int:
        return self.estimate_hit(sequence, 0, most_pages)

    def estimate_hit(self, sequence: Sequence, fewest_pages: int, most_pages: int) -> int:
        for num_pages in range(most_pages, max(0, fewest_pages - 1), -1):
            if self.has(sequence.page_key(num_pages - 1)):
                return num_pages
        return 0

    def can_admit(self, sequence: Sequence, hit: Hit) -> bool:
        """A prompt waits for one step if this very step saves a later state for it to resume."""
        later_keys = sequence.page_keys(hit.num_matched_pages)[hit.num_pages :]
        return set(self._due.values()).isdisjoint(later_keys)

    def keep_for(self, sequence: Sequence, hit: Hit) -> None:
        if hit.num_pages:
            self._claim(sequence.page_key(hit.num_pages - 1), sequence)

    def admit(self, sequence: Sequence, hit: Hit) -> list[CacheCopy]:
        progress = self._progress.setdefault(sequence, _Progress())
        progress.saved_at = hit.num_pages * sequence.page_tokens
        progress.stops = _stops_in_prompt(sequence, hit)
        if not hit.num_pages:
            return []
        key = sequence.page_key(hit.num_pages - 1)
        progress.prompt_keys.append(key)
        if key not in progress.reply_keys:
            progress.last_prompt_key = key
        self._claim(key, sequence)
        # Even if these pages are evicted now, they keep their contents until the step runs.
        return [CacheCopy(sequence.state_slot, self._snapshots[key].pages)]

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        progress = self._progress[sequence]
        if not progress.stops:
            return end
        if end >= progress.stops[0]:
            return progress.stops[0]
        page_end = end - end % sequence.page_tokens
        is_far = page_end - progress.saved_at >= PROMPT_STRIDE
        return page_end if is_far and page_end > sequence.num_computed_tokens else end

    def draft_end(self, sequence: Sequence, end: int) -> int:
        earliest = max(len(sequence.tokens), self._progress[sequence].saved_at + REPLY_STRIDE)
        return min(end, -(-earliest // sequence.page_tokens) * sequence.page_tokens)

    def computed(self, sequence: Sequence, start: int) -> None:
        end = sequence.num_computed_tokens
        if end % sequence.page_tokens:
            return
        progress = self._progress[sequence]
        num_unsaved = end - progress.saved_at
        if progress.stops:
            is_due = end == progress.stops[0] or num_unsaved >= PROMPT_STRIDE
        else:
            is_due = end >= sequence.request.prompt_length and num_unsaved >= REPLY_STRIDE
        if is_due:
            self._due[sequence] = sequence.page_key(end // sequence.page_tokens - 1)

    def take_copies_out(self) -> list[CacheCopy]:
        copies = []
        for sequence, key in self._due.items():
            if pages := self._take_snapshot(sequence, key):
                copies.append(CacheCopy(sequence.state_slot, pages))
        self._due.clear()
        return copies

    def finish(self, sequence: Sequence, *, failed: bool) -> None:
        progress = self._progress.pop(sequence, None)
        if progress is None:
            return
        if failed:
            for key in progress.prompt_keys + progress.reply_keys:
                self._forget(key)
            return
        if sequence.finish_reason() and len(sequence.tokens) - progress.saved_at >= END_MARGIN:
            for key in progress.reply_keys[:-1]:
                self._disclaim(key, sequence)
        self._claim(progress.last_prompt_key, sequence)

    def _take_snapshot(self, sequence: Sequence, key: bytes) -> list[int] | None:
        """Returns the pages to save the state in, unless it is cached already or has no room."""
        progress = self._progress[sequence]
        progress.saved_at = sequence.num_computed_tokens
        self._disclaim(progress.interim_key, sequence)
        progress.interim_key = b""

        if not progress.stops:
            # A reply keeps its last two, since a stop string may turn out to have ended it earlier.
            if len(progress.reply_keys) == 2:
                self._disclaim(progress.reply_keys.pop(0), sequence)
            progress.reply_keys.append(key)
            # Held pages do not age, so neither may the snapshot that makes them worth keeping.
            self._claim(progress.last_prompt_key, sequence)
            return self._add(key, sequence)

        if progress.saved_at == progress.stops[0]:
            del progress.stops[0]
        else:
            progress.interim_key = key
        progress.last_prompt_key = key
        pages = self._add(key, sequence)
        if pages:
            progress.prompt_keys.append(key)
        return pages

    def _add(self, key: bytes, sequence: Sequence) -> list[int] | None:
        pages = None
        if not self.has(key) and self._pages_per_snapshot <= self._pool.num_free:
            pages = self._pool.park(self._pages_per_snapshot, partial(self._forget, key))
            self._snapshots[key] = _Snapshot(pages)
        self._claim(key, sequence)
        return pages

    def _claim(self, key: bytes, sequence: Sequence) -> None:
        """Makes the snapshot, if there is one, the most recently used."""
        if snapshot := self._snapshots.get(key):
            snapshot.claims.add(sequence.id)
            self._pool.touch(snapshot.pages)

    def _disclaim(self, key: bytes, sequence: Sequence) -> None:
        """Frees the snapshot at once, unless another request has claimed it."""
        if snapshot := self._snapshots.get(key):
            snapshot.claims.discard(sequence.id)
            if not snapshot.claims:
                self._forget(key)

    def _forget(self, key: bytes) -> None:
        if snapshot := self._snapshots.pop(key, None):
            self._pool.unpark(snapshot.pages)


def _stops_in_prompt(sequence: Sequence, hit: Hit) -> list[int]:
    """Returns where chunks must end: where the prompt leaves the cached ones, and near its end."""
    page_tokens = sequence.page_tokens
    near_end = (len(sequence.tokens) - END_MARGIN) // page_tokens * page_tokens
    branch = min(hit.num_matched_pages * page_tokens, near_end)
    last = hit.num_pages * page_tokens
    stops = []
    if branch - last > WORTHWHILE:
        stops.append(branch)
        last = branch
    if len(sequence.tokens) - last > WORTHWHILE and near_end > last:
        stops.append(near_end)
    return stops
