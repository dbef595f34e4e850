"""Picks the replica for a prompt, by the replicas' load and by where its prefix was sent before."""

from collections import OrderedDict, defaultdict

from stoker.contract.messages import Request
from stoker.engine.replicas.replica import Replica

BLOCK_TOKENS = 64  # prefixes are remembered in blocks of this many tokens
LOAD_TOKENS = 256  # a live request costs as much as this many uncached tokens of a new prompt


class Router:
    """Estimates each replica's prefix cache from the prompts that it has been sent."""

    def __init__(self) -> None:
        self.cache_tokens = 0  # the size of one replica's prefix cache; 0 remembers nothing
        # Each replica has an ordered set of block hashes, the least recently used first.
        self._sent_blocks: defaultdict[Replica, OrderedDict[int, None]] = defaultdict(OrderedDict)

    def route(self, request: Request, replicas: list[Replica]) -> Replica:
        """Returns the cheapest replica, and remembers that the prompt went there."""
        blocks = _block_hashes(request)
        chosen = min(replicas, key=lambda replica: self._cost(replica, blocks))
        sent = self._sent_blocks[chosen]
        for block in reversed(blocks):  # as in the cache, a prompt's end is evicted first
            sent[block] = None
            sent.move_to_end(block)
        while len(sent) * BLOCK_TOKENS > self.cache_tokens:
            sent.popitem(last=False)
        return chosen

    def forget(self, replica: Replica) -> None:
        self._sent_blocks.pop(replica, None)

    def _cost(self, replica: Replica, blocks: list[int]) -> tuple[bool, int, int]:
        """Prefers a replica that is not restarting, then less work, and then an emptier cache."""
        sent = self._sent_blocks[replica]
        num_cached_blocks = sum(block in sent for block in blocks)
        work_tokens = LOAD_TOKENS * len(replica.live) - BLOCK_TOKENS * num_cached_blocks
        return replica.status != "serving", work_tokens, len(sent)


def _block_hashes(request: Request) -> list[int]:
    """Returns a hash for each full block of the prompt, which covers all the tokens before it."""
    hashes = []
    prefix_hash = hash(request.cache_salt)
    for end in range(BLOCK_TOKENS, len(request.tokens) + 1, BLOCK_TOKENS):
        prefix_hash = hash((prefix_hash, *request.tokens[end - BLOCK_TOKENS : end]))
        hashes.append(prefix_hash)
    return hashes
