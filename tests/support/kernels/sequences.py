"""Lays sequences out in pages and state slots, and feeds them to an op in steps."""

import numpy as np

from stoker.contract.settings import PAGE_TOKENS
from stoker.ops.interface import Batch
from support.kernels.comparison import Guarded, normal, put


class PagedSequences:
    """Sequences of these lengths, in shuffled pages and state slots."""

    def __init__(self, lengths):
        self.lengths = lengths
        width = -(-max(lengths) // PAGE_TOKENS)
        self.table = np.random.default_rng(0).permutation(len(lengths) * width).reshape(-1, width)

    def inputs(self, width, seed=0):
        return normal(len(self.lengths), max(self.lengths), width, seed=seed)

    def pages(self, ops, page_bytes):
        return put(ops, np.full((self.table.size, page_bytes), 0xFF), "uint8")  # NaN in any dtype

    def states(self, ops, floats):
        return put(ops, np.zeros((len(self.lengths), floats)))

    def steps(self, ops, chunk):
        """Feeds `chunk` tokens of each at a time. Yields a batch, and its index into `inputs`."""
        for start in range(0, max(self.lengths), chunk):
            ends = {s: min(n, start + chunk) for s, n in enumerate(self.lengths) if n > start}
            rows = [(s, position) for s, end in ends.items() for position in range(start, end)]
            owners, positions = np.array(rows).T
            pages = self.table[owners, positions // PAGE_TOKENS]
            arrays = (
                positions,
                pages * PAGE_TOKENS + positions % PAGE_TOKENS,
                np.cumsum([0, *(end - start for end in ends.values())]),
                self.table[[*ends]],
                [len(self.lengths) - 1 - s for s in ends],
            )
            yield Batch(*(put(ops, array, "int32") for array in arrays)), (owners, positions)

    def run(self, ops, chunk, width, step):
        """Collects step(out, batch, index) as [sequence, position, width]."""
        results = np.zeros((len(self.lengths), max(self.lengths), width), np.float32)
        for batch, index in self.steps(ops, chunk):
            out = Guarded(ops, np.zeros((len(index[0]), width)))
            step(out.out, batch, index)
            results[index] = out.result()
        return results
