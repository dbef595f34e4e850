"""Frees the memory behind torch tensors, and leaves the tensors and all their views in place."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from stoker.ops.backend import Restore


def free_storages(values: list[Any], *, keep_contents: bool) -> Restore:
    """Frees the tensors among `values`, at any depth of tuples and lists.

    The memory comes back at other addresses. Contents that are kept wait in the host's memory. If
    either direction runs out of memory, no contents are lost, and it can be tried again.
    """
    tensors = {each.untyped_storage().data_ptr(): each for each in _tensors(values) if each.numel()}
    # The references are weak, because an update may replace the weights while they are away.
    saved = [
        (weakref.ref(tensor), _bytes_of(tensor).to("cpu", copy=True) if keep_contents else None)
        for tensor in tensors.values()
    ]
    sizes = [tensor.untyped_storage().nbytes() for tensor in tensors.values()]
    for tensor in tensors.values():
        tensor.untyped_storage().resize_(0)

    def restore() -> None:
        for (reference, contents), size in zip(saved, sizes, strict=True):
            tensor = reference()
            if tensor is not None and tensor.untyped_storage().nbytes() == 0:
                tensor.untyped_storage().resize_(size)
                if contents is not None:
                    _bytes_of(tensor).copy_(contents)

    return restore


def _bytes_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors(item)
