"""Other names under which checkpoints store a tensor, and the one name that the models ask for."""

from collections.abc import Mapping
from typing import TypeVar

from stoker.contract.errors import StartupError

T = TypeVar("T")

# torch.compile wraps a model, or each of its layers, in a module of this name.
COMPILED_MODULES = {"_orig_mod.": ""}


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
