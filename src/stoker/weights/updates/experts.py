"""Rearranges an update's experts into the layout that the model was started with.

transformers holds a layer's experts as two stacks, but saves most models with a module for each
expert, and a few with transposed stacks. `layers/expert_storage.py` describes these layouts. Every
one is made of the same projections: an expert's gate, up or down weight, as [outputs, inputs].
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.contract.errors import RequestError
from stoker.contract.model_files import TensorPlace
from stoker.contract.weight_updates import Catalog
from stoker.weights.checkpoint import FLOAT_TYPES, ITEM_BYTES

# The projections of one expert that a tensor holds, by the last part of its name.
_MODULES = {
    "gate_proj": "gate",
    "up_proj": "up",
    "down_proj": "down",
    "w1": "gate",
    "w3": "up",
    "w2": "down",
}
_STACKS = {
    "experts.gate_up_proj": ("gate", "up"),
    "experts.up_proj": ("up",),
    "experts.down_proj": ("down",),
    "input_linear.weight": ("gate", "up"),
    "output_linear.weight": ("down",),
}
_NAME = re.compile(
    rf"(?P<layer>.+)\.(experts\.(?P<expert>\d{{1,6}})\.(?P<module>{'|'.join(_MODULES)})\.weight"
    rf"|(?P<stack>{'|'.join(map(re.escape, _STACKS))}))"
)

Shape = tuple[int, ...]


class _Contents(NamedTuple):
    """What a tensor holds, going by its name."""

    layer: str
    roles: tuple[str, ...]  # In a stack, each expert's rows are those of these, in this order.
    expert: int | None  # None for a stack


class _Projection(NamedTuple):
    """Some rows of one expert's entry in an update's tensor."""

    place: TensorPlace  # of the entry, which has two dimensions
    rows: slice
    is_transposed: bool  # whether the rows are the entry's columns

    def read(self) -> NDArray[Any]:
        """Returns the bits of the values, as [outputs, inputs]."""
        place = self.place
        count = place.size // ITEM_BYTES[place.dtype]
        bits = np.fromfile(place.file, f"<u{ITEM_BYTES[place.dtype]}", count, offset=place.offset)
        entry = bits.reshape(place.shape)
        return (entry.T if self.is_transposed else entry)[self.rows]


@dataclass
class _Layer:
    """One layer's experts, as the model stores them."""

    tensors: dict[str, _Contents] = field(default_factory=dict)
    num_experts: int = 0
    hidden_size: int = 0
    intermediate_size: int = 0
    is_transposed: bool = False

    def shape(self, contents: _Contents) -> Shape:
        """Returns the shape that a tensor with these contents has if it is not transposed."""
        shape: Shape = len(contents.roles) * self.intermediate_size, self.hidden_size
        if contents.roles == ("down",):
            shape = shape[::-1]
        return (self.num_experts, *shape) if contents.expert is None else shape

    def keys(self, contents: _Contents) -> list[tuple[int, str]]:
        """Returns the expert and the role of each of a tensor's projections, in order."""
        experts = range(self.num_experts) if contents.expert is None else [contents.expert]
        return [(expert, role) for expert in experts for role in contents.roles]


class Experts:
    def __init__(self, catalog: Catalog) -> None:
        self._layers: dict[str, _Layer] = {}
        self._quantised_layers: set[str] = set()
        if catalog.has_interleaved_experts:  # They have that layout in memory too.
            return
        for name, dtypes in catalog.used.items():
            contents = _contents(name)
            if contents and contents.expert is None and len(catalog.stored[name].shape) != 3:
                continue  # Granite's shared MLP is named as a stack is.
            if contents and set(dtypes) == FLOAT_TYPES.keys():
                self._layers.setdefault(contents.layer, _Layer()).tensors[name] = contents
            elif contents:
                self._quantised_layers.add(contents.layer)
            elif ".experts." in name and not name.endswith("bias"):
                self._quantised_layers.add(name.partition(".experts.")[0])
        for name in self._quantised_layers:
            self._layers.pop(name, None)
        for layer in self._layers.values():
            _measure(layer, catalog.stored)

    @property
    def layer_names(self) -> set[str]:
        return {*self._layers, *self._quantised_layers}

    def split(self, name: str) -> tuple[str, str]:
        """Returns the layer's name and the rest, which is empty unless the tensor holds experts."""
        contents = _contents(name)
        return (contents.layer, name.removeprefix(contents.layer)) if contents else (name, "")

    def is_quantised(self, name: str) -> bool:
        contents = _contents(name)
        return contents is not None and contents.layer in self._quantised_layers

    def can_rearrange(self, name: str) -> bool:
        contents = _contents(name)
        if contents is None or (layer := self._layers.get(contents.layer)) is None:
            return False
        is_gated = any("gate" in each.roles for each in layer.tensors.values())
        has_roles = is_gated or "gate" not in contents.roles
        return has_roles and (contents.expert or 0) < layer.num_experts

    def allowed_shapes(self, name: str) -> list[Shape]:
        contents = _contents(name)
        assert contents
        shape = self._layers[contents.layer].shape(contents)
        return [shape, _transposed(shape)] if contents.expert is None else [shape]

    def rearrange(
        self, tensors: dict[str, TensorPlace], new_file: Callable[[], Path]
    ) -> Iterator[tuple[str, TensorPlace]]:
        """Takes tensors for which `can_rearrange` holds, and yields those of the model's layout."""
        by_layer: dict[str, dict[str, TensorPlace]] = {}
        for name, place in tensors.items():
            by_layer.setdefault(self.split(name)[0], {})[name] = place
        for layer_name, given in by_layer.items():
            layer = self._layers[layer_name]
            is_transposed = _are_stacks_transposed(layer, given)
            if given.keys() <= layer.tensors.keys() and is_transposed == layer.is_transposed:
                yield from given.items()
                continue
            projections = dict(_projections(layer, given, is_transposed=is_transposed))
            for name, contents in layer.tensors.items():
                parts = [projections.get(key) for key in layer.keys(contents)]
                if any(parts):
                    yield name, _assemble(layer, name, parts, new_file)


def _contents(name: str) -> _Contents | None:
    match = _NAME.fullmatch(name)
    if match is None:
        return None
    if match["stack"]:
        return _Contents(match["layer"], _STACKS[match["stack"]], None)
    return _Contents(match["layer"], (_MODULES[match["module"]],), int(match["expert"]))


def _transposed(shape: Shape) -> Shape:
    return shape[0], shape[2], shape[1]


def _measure(layer: _Layer, stored: dict[str, TensorPlace]) -> None:
    """Sets the layer's sizes from its tensors' shapes."""
    shapes = {contents.roles: stored[name].shape for name, contents in layer.tensors.items()}
    down = shapes["down",]
    first = shapes.get(("gate", "up"))
    layer.is_transposed = first is not None and first[1:] == (down[2], 2 * down[1])
    layer.hidden_size, layer.intermediate_size = down[:0:-1] if layer.is_transposed else down[-2:]
    last_expert = max(contents.expert or 0 for contents in layer.tensors.values())
    layer.num_experts = down[0] if len(down) == 3 else last_expert + 1


def _are_stacks_transposed(layer: _Layer, given: dict[str, TensorPlace]) -> bool:
    """A square stack does not show which way round it is, but the layer's other stack does."""
    stacks = {
        name: layer.shape(contents)
        for name in given
        if (contents := _contents(name)) and contents.expert is None
    }
    signs = {given[name].shape != shape for name, shape in stacks.items() if shape[1] != shape[2]}
    if len(signs) > 1:
        raise RequestError(f"only one of {' and '.join(stacks)} is transposed")
    if stacks and not signs and layer.is_transposed:
        raise RequestError(
            f"{next(iter(stacks))} is square, so send the layer's other stack of experts with it, "
            "to show whether it is transposed"
        )
    return any(signs)


def _projections(
    layer: _Layer, given: dict[str, TensorPlace], *, is_transposed: bool
) -> Iterator[tuple[tuple[int, str], _Projection]]:
    for name, place in given.items():
        contents = _contents(name)
        assert contents
        is_stack = contents.expert is None
        size = place.size // layer.num_experts if is_stack else place.size
        num_rows = layer.shape(contents)[-2] // len(contents.roles)
        for expert, role in layer.keys(contents):
            offset = place.offset + (expert * size if is_stack else 0)
            entry = TensorPlace(place.file, offset, size, place.dtype, place.shape[-2:])
            first_row = contents.roles.index(role) * num_rows
            rows = slice(first_row, first_row + num_rows)
            yield (expert, role), _Projection(entry, rows, is_stack and is_transposed)


def _assemble(
    layer: _Layer, name: str, wanted: list[_Projection | None], new_file: Callable[[], Path]
) -> TensorPlace:
    """Returns the model's tensor `name`, which is made of these projections."""
    contents = layer.tensors[name]
    parts = [part for part in wanted if part]
    if len(parts) < len(wanted):
        expert, role = layer.keys(contents)[wanted.index(None)]
        raise RequestError(
            f"{name} holds all of its layer's experts, and the {role} projection of expert "
            f"{expert} is missing"
        )
    dtype, *other_dtypes = {part.place.dtype for part in parts}
    if other_dtypes:
        raise RequestError(f"{name} holds all of its layer's experts, so they must have one type")
    shape = layer.shape(contents)
    row_bytes = shape[-1] * ITEM_BYTES[dtype]
    if contents.expert is not None and not parts[0].is_transposed:  # Its rows need no copy.
        place, rows, _ = parts[0]
        offset = place.offset + rows.start * row_bytes
        return TensorPlace(place.file, offset, shape[0] * row_bytes, dtype, shape)
    path = new_file()
    per_expert = len(contents.roles)
    with path.open("wb") as file:
        for first in range(0, len(parts), per_expert):
            entry = np.concatenate([part.read() for part in parts[first : first + per_expert]])
            file.write((entry.T if layer.is_transposed else entry).tobytes())
        size = file.tell()
    shape = _transposed(shape) if layer.is_transposed else shape
    return TensorPlace(str(path), 0, size, dtype, shape)
