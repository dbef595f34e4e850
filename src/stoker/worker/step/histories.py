"""The token ids by which a model with an n-gram table looks up a step's rows."""

from collections.abc import Iterable, Mapping

from stoker.layers.embedding import NO_TOKEN
from stoker.manifest.records import NgramTableSpec
from stoker.schedule.plan import Chunk
from stoker.schedule.sequence import Sequence
from stoker.worker.model.rank_model import RankModel


class TokenHistories:
    """They follow from a sequence's tokens alone, so no state has to be cached or rolled back."""

    def __init__(self, model: RankModel) -> None:
        tables = model.manifest.everywhere(NgramTableSpec)
        self.reach = max((table.reach for table in tables), default=0)  # 0 if there is no table

    def of(self, chunks: Iterable[Chunk], drafts: Mapping[Sequence, list[int]]) -> list[list[int]]:
        """Returns `RunStep.histories`. A sequence's draft counts as if it followed its tokens."""
        if not self.reach:
            return []
        histories = []
        for sequence, start, end in chunks:
            num_known = len(sequence.tokens)
            first = max(0, start - self.reach)
            history = [NO_TOKEN] * (first + self.reach - start)
            history += sequence.tokens[first:end]
            guessed = drafts.get(sequence, [])
            history += guessed[max(0, first - num_known) : max(0, end - num_known)]
            assert len(history) == self.reach + end - start, "a token is not on the host yet"
            histories.append(history)
        return histories
