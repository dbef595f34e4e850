"""A tensor source: a checkpoint's tensors by name, whatever format each weight is stored in."""

from collections.abc import Callable, Collection

import numpy as np
from numpy.typing import NDArray

from stoker.manifest.records import Piece
from stoker.weights.checkpoint import StoredTensor
from stoker.weights.detection import bias_size, find_weight, is_quantised
from stoker.weights.formats import Stored, StoredWeight
from stoker.weights.microscaled import is_microscaled_stack
from stoker.weights.schemes import Scheme

RowLookup = Callable[[NDArray[np.int64]], NDArray[np.float32]]  # from rows' numbers to their values

_SCRAMBLING_TENSORS = ("trellis", "g_idx", "weight_g_idx")  # these rotate or reorder a weight


class SelfDescribing(StoredTensor):
    """A quantised weight that is one tensor with its scales inside, as in a GGUF."""

    def weight(self, name: str, shape: tuple[int, ...]) -> StoredWeight:
        """Returns it as the weight of this name, of which the model expects this shape."""
        raise NotImplementedError

    def lookup(self) -> RowLookup:
        """Maps it as a table that stays in its file, and of which single rows are decoded."""
        raise NotImplementedError

    def at_random(self) -> StoredTensor:
        """Returns a tensor of the same type and shape that reads no file."""
        raise NotImplementedError


class TensorSource:
    """Its tensors may be those of safetensors files, random ones, or nothing but headers.

    It answers a constructor's questions as a `TensorIndex`, which that protocol documents.
    """

    def __init__(self, tensors: Stored, schemes: Collection[Scheme] = ()) -> None:
        self.tensors = tensors
        self.has_reordered_inputs = any(scheme.reordered for scheme in schemes)
        self.comparisons: dict[tuple[str, str], bool] = {}  # what `are_equal` has had to read
        self._schemes = schemes
        self._weights: dict[str, StoredWeight] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def shape(self, name: str) -> tuple[int, ...]:
        return self.tensors[name].shape if name in self.tensors else ()

    def holds(self, module: str) -> bool:
        return f"{module}.weight" in self.tensors or is_quantised(self.tensors, module)

    def is_microscaled_stack(self, name: str) -> bool:
        return is_microscaled_stack(self.tensors, name)

    def fp4_group(self, piece: Piece) -> int:
        layout = None if piece.transposed else self.weight(piece, piece.shape[-1]).layout
        return layout.group if layout and layout.kind == "fp4" else 0

    def has_plain_rows(self, module: str) -> bool:
        return not any(f"{module}.{suffix}" in self.tensors for suffix in _SCRAMBLING_TENSORS)

    def are_equal(self, module: str, other: str) -> bool:
        if is_quantised(self.tensors, module) or is_quantised(self.tensors, other):
            return False
        if (module, other) not in self.comparisons:
            first, second = self.tensors[f"{module}.weight"], self.tensors[f"{other}.weight"]
            self.comparisons[module, other] = first.equals(second)
        return self.comparisons[module, other]

    def bias_size(self, module: str, outputs: int) -> int:
        return bias_size(self.tensors, module, outputs)

    def weight(self, piece: Piece, inputs: int) -> StoredWeight:
        """Returns the stored weight that a piece is cut from. `inputs` is the width of its rows."""
        name = piece.name
        if name not in self._weights and isinstance(own := self.tensors.get(name), SelfDescribing):
            self._weights[name] = own.weight(name, piece.shape)
        if name not in self._weights:
            self._weights[name] = find_weight(
                self.tensors, self._schemes, name, piece.shape, inputs
            )
        return self._weights[name]
