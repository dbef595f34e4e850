"""Puts pictures' embeddings in place of their placeholder tokens, and keeps recent ones."""

from collections import OrderedDict

from stoker.contract.messages import Picture
from stoker.models.base import Model
from stoker.models.vision import Tower
from stoker.ops.interface import Array, Ops
from stoker.schedule.scheduler import Chunk

CACHE_BYTES = 256 << 20  # the newest picture is kept whatever its size, for the next chunk


class Pictures:
    def __init__(self, ops: Ops, tower: Tower, model: Model) -> None:
        self._ops, self._tower, self._model = ops, tower, model
        self._cached: OrderedDict[bytes, Array] = OrderedDict()  # least recently used first

    def place(self, chunk: Chunk, first_row: int) -> None:
        """A picture that lies wholly in a cached prefix is never encoded."""
        sequence, start, end = chunk
        for picture in sequence.request.pictures:
            low, high = max(start, picture.start), min(end, picture.start + picture.tokens)
            if low < high:
                features = self._features(picture)[low - picture.start : high - picture.start]
                self._model.replace_embeddings(first_row + low - start, features)

    def _features(self, picture: Picture) -> Array:
        cached = self._cached
        if picture.digest not in cached:
            room = CACHE_BYTES // (4 * self._model.config.hidden_size) - picture.tokens
            while cached and sum(map(len, cached.values())) > room:
                cached.popitem(last=False)
            cached[picture.digest] = self._tower.encode(self._ops, picture)
        cached.move_to_end(picture.digest)
        return cached[picture.digest]
