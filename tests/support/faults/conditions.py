"""When a fault strikes. Each condition takes the `Step` that is about to run."""

import itertools
from collections.abc import Callable, Iterator

from stoker.ops.interface import Array


class Step:
    """A view of a step's input buffers, which are read only if a condition asks."""

    def __init__(
        self, get_tokens: Callable[[], Array], positions: Array, query_starts: Array, num_rows: int
    ) -> None:
        self._get_tokens = get_tokens  # only a pipeline's first stage has tokens
        self._positions = positions
        self._query_starts = query_starts
        self._num_rows = num_rows

    @property
    def tokens(self) -> list[int]:
        return list(self._get_tokens()[: self._num_rows].tolist())

    @property
    def prefills(self) -> list[int]:
        """The position at which each chunk of several tokens begins."""
        return [position for position, length in self._chunks() if length > 1]

    @property
    def decodes(self) -> list[int]:
        """The position of each chunk of one token."""
        return [position for position, length in self._chunks() if length == 1]

    def _chunks(self) -> Iterator[tuple[int, int]]:
        # The entries after the step's last sequence are left over from earlier steps.
        starts = itertools.takewhile(lambda row: row < self._num_rows, self._query_starts.tolist())
        for start, end in itertools.pairwise([*starts, self._num_rows]):
            yield int(self._positions[start]), end - start


def has_token(step: Step, *, token: int) -> bool:
    return token in step.tokens


def decoding(step: Step, *, at_least: int = 1) -> bool:
    return len(step.decodes) >= at_least


def decoding_exactly(step: Step, *, num_sequences: int) -> bool:
    return len(step.decodes) == num_sequences


def decoding_at(step: Step, *, position: int) -> bool:
    return position in step.decodes


def decoding_beyond(step: Step, *, position: int) -> bool:
    return any(each > position for each in step.decodes)


def prefilling_beyond(step: Step, *, position: int) -> bool:
    return any(each > position for each in step.prefills)


def only_decoding(step: Step, *, at_least: int) -> bool:
    return not step.prefills and decoding(step, at_least=at_least)


def prefilling_beside_decodes(step: Step, *, at_least: int) -> bool:
    return bool(step.prefills) and decoding(step, at_least=at_least)


def prefilling_beside_a_decode_beyond(step: Step, *, position: int) -> bool:
    return bool(step.prefills) and decoding_beyond(step, position=position)
