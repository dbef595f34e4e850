"""A compact list of a request's logprobs."""

import marshal
from collections.abc import Iterable, Iterator, Sequence
from typing import overload

from msgspec.structs import astuple

from stoker.contract.messages import Score

# A token, or one of its top alternatives, takes about this much. As objects it takes over 100.
BYTES_PER_ENTRY = 20

_BLOCK_SCORES = 64  # the number of scores that are serialised together


class ScoreList(Sequence[Score]):
    """Stores scores in serialised blocks, apart from the last block, which is still growing.

    One thread may extend the list while others read the scores that it had before.
    """

    def __init__(self) -> None:
        self._blocks: list[bytes | list[Score]] = []
        self._length = 0

    def extend(self, scores: Iterable[Score]) -> None:
        for score in scores:
            last = self._blocks[-1] if self._blocks else None
            if isinstance(last, list) and len(last) < _BLOCK_SCORES:
                last.append(score)
            else:
                if isinstance(last, list):
                    self._blocks[-1] = marshal.dumps(list(map(astuple, last)))
                self._blocks.append([score])
            self._length += 1

    def clear(self) -> None:
        self._blocks = []
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Score]:
        for block_index in range(len(self._blocks)):
            yield from self._read_block(block_index)

    @overload
    def __getitem__(self, index: int) -> Score: ...

    @overload
    def __getitem__(self, index: slice) -> list[Score]: ...

    def __getitem__(self, index: int | slice) -> Score | list[Score]:
        # Indexing a range resolves negative indices and checks bounds, as a list would.
        if isinstance(index, int):
            block_index, offset = divmod(range(self._length)[index], _BLOCK_SCORES)
            return self._read_block(block_index)[offset]
        positions = range(self._length)[index]
        block_indices = {position // _BLOCK_SCORES for position in positions}
        blocks = {block_index: self._read_block(block_index) for block_index in block_indices}
        return [
            blocks[position // _BLOCK_SCORES][position % _BLOCK_SCORES] for position in positions
        ]

    def _read_block(self, block_index: int) -> list[Score]:
        block = self._blocks[block_index]
        if isinstance(block, list):
            return block
        return [Score(*fields) for fields in marshal.loads(block)]
