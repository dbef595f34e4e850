"""A choice's log-probabilities, held compactly."""

import marshal
from collections.abc import Iterable, Iterator, Sequence
from typing import overload

from msgspec.structs import astuple

from stoker.contract.messages import Score

BYTES_PER_ENTRY = 20  # about, for each token and each of its alternatives; as objects, over 100

_BLOCK = 64  # scores that are packed together


class ScoreList(Sequence[Score]):
    """One thread may extend it while others read the scores that it had before."""

    def __init__(self) -> None:
        self._blocks: list[bytes | list[Score]] = []  # all but the last are packed
        self._length = 0

    def extend(self, scores: Iterable[Score]) -> None:
        for score in scores:
            last = self._blocks[-1] if self._blocks else None
            if isinstance(last, list) and len(last) < _BLOCK:
                last.append(score)
            else:
                if isinstance(last, list):
                    self._blocks[-1] = marshal.dumps(list(map(astuple, last)))
                self._blocks.append([score])
            self._length += 1

    def clear(self) -> None:
        self._blocks, self._length = [], 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Score]:
        for index in range(len(self._blocks)):
            yield from self._block(index)

    @overload
    def __getitem__(self, place: int) -> Score: ...

    @overload
    def __getitem__(self, place: slice) -> list[Score]: ...

    def __getitem__(self, place: int | slice) -> Score | list[Score]:
        if isinstance(place, int):
            block, offset = divmod(range(self._length)[place], _BLOCK)
            return self._block(block)[offset]
        places = range(self._length)[place]
        blocks = {block: self._block(block) for block in {each // _BLOCK for each in places}}
        return [blocks[each // _BLOCK][each % _BLOCK] for each in places]

    def _block(self, index: int) -> list[Score]:
        block = self._blocks[index]
        return block if isinstance(block, list) else [Score(*each) for each in marshal.loads(block)]
