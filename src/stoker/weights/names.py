"""Other names under which checkpoints store a tensor, and the one name that the models ask for."""

from collections.abc import Mapping
from typing import TypeVar

from stoker.contract.errors import StartupError

T = TypeVar("T")

# torch.compile wraps a model, or each of its layers, in a module of this name.
COMPILED_MODULES = {"_orig_mod.": ""}
ROOT = "model."  # begins the names of a decoder's tensors, apart from those of its head


def with_root(
    tensors: dict[str, T], renames: Mapping[str, str], outside: tuple[str, ...] = ()
) -> dict[str, T]:
    """Names a decoder that was saved without a head as one that has a head.

    Such a checkpoint has `layers.0` for `model.layers.0`. `renames` are the family's own, and
    `outside` has the prefixes of any further tensors that are no part of the decoder.
    """
    if any(name.startswith(ROOT) for name in renamed(tensors, renames)):
        return tensors
    heads = ("lm_head.", "score.", *outside)
    return {name if name.startswith(heads) else ROOT + name: each for name, each in tensors.items()}


def renamed(tensors: dict[str, T], renames: Mapping[str, str]) -> dict[str, T]:
    """Each key of `renames` is a part of a stored name, and its value replaces that part."""
    every_name = "\n".join(tensors)  # One search of this is far quicker than one of each name.
    if not any(old in every_name for old in renames):
        return tensors
    result: dict[str, T] = {}
    for stored_name, tensor in tensors.items():
        name = stored_name
        for old, new in renames.items():
            name = name.replace(old, new)
        if name in result:
            raise StartupError(f"{name} is stored under two names, one of which is {stored_name}")
        result[name] = tensor
    return result
