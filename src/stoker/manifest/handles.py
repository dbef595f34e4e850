"""A handle is what a layer keeps of a record. It is empty until the model is loaded."""

from typing import Any, Generic, TypeVar

from stoker.manifest.records import Record, ScratchSpec
from stoker.ops.interface import Array

R = TypeVar("R", bound=Record)


class Handle(Generic[R]):
    def __init__(self, spec: R) -> None:
        self.spec = spec
        self.value: Any = None  # an array, or a matrix or a cache in the backend's own layout


class Scratch(Handle[ScratchSpec]):
    def rows(self, count: int) -> Array:
        """Returns the buffer's first rows."""
        # A slice would come out shorter, and a GPU kernel would then write past its end.
        assert count <= len(self.value), "more rows than the buffer holds"
        return self.value[:count]


Handles = dict[Record, Handle[Any]]
