"""One step of attention for sequences whose page tables begin with the same pages."""

from typing import NamedTuple

import numpy as np

from stoker.contract.settings import PAGE_TOKENS
from stoker.ops.interface import CAUSAL, Batch, kv_bytes_per_token
from support.kernels.comparison import Guarded, normal, put

HEADS, KV_HEADS, HEAD_DIM = 6, 2, 24


class Member(NamedTuple):
    length: int  # in tokens
    rows: int = 1  # its last tokens, which are in the step
    source: int = 0  # an earlier member
    shared: int = 0  # the leading pages that are the source's


FAMILIES = {
    "samples": [Member(530), Member(531, shared=33), Member(529, shared=33)],
    # Two branches share 3 segments, and 6 or 7 within each. A stranger sits among them.
    "branches": [
        Member(1900),
        Member(1700, 4, shared=50),
        Member(300),
        Member(1795, 3, shared=112),
        Member(2400, 2, source=1, shared=100),
        Member(800, 40, shared=47),
        Member(256, shared=15),
    ],
    "more than a block": [Member(520), *(Member(513 + at, shared=32) for at in range(40))],
    # The last member's rows are in pages that the others see whole.
    "a short member": [Member(800), Member(800, shared=49), Member(514, 4, shared=33)],
}


def attend_to_family(ops, members, options=CAUSAL, *, may_round=False, alone=False):
    """Returns the rows' outputs and log-sums. With `alone`, each member has a step of its own."""
    width = -(-max(member.length for member in members) // PAGE_TOKENS)
    table = np.random.default_rng(0).permutation(len(members) * width).reshape(-1, width)
    for own, member in zip(table, members, strict=True):
        own[: member.shared] = table[member.source, : member.shared]
    pages = np.unique(table)
    slots = (pages[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)).ravel()
    page_bytes = PAGE_TOKENS * kv_bytes_per_token(KV_HEADS, HEAD_DIM, ops.dtype)
    memory = put(ops, np.full((table.size, page_bytes), 0xFF), "uint8")
    cache = ops.kv_cache(memory, KV_HEADS, HEAD_DIM, may_round=may_round)
    keys, values = (put(ops, normal(len(slots), KV_HEADS * HEAD_DIM, seed=seed)) for seed in (1, 2))
    ops.write_cache(cache, keys, values, put(ops, slots, "int32"))

    def step(indices):
        spans = [range(members[at].length)[-members[at].rows :] for at in indices]
        positions = np.concatenate(spans)
        starts = np.cumsum([0, *map(len, spans)])
        arrays = positions, np.full_like(positions, -1), starts, table[indices], indices
        batch = Batch(*(put(ops, array, "int32") for array in arrays))
        columns = HEADS * HEAD_DIM
        queries = np.vstack([normal(members[at].rows, columns, seed=at) for at in indices])
        out = Guarded(ops, np.zeros((len(positions), columns + HEADS)))
        outputs, log_sums = out.out[:, :columns], out.out[:, columns:]
        ops.attention(outputs, put(ops, queries), cache, batch, 0.2, log_sums, options)
        return out.result()

    everyone = list(range(len(members)))
    return np.vstack([step([at]) for at in everyone]) if alone else step(everyone)
