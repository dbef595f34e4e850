"""Writes a caller's torch or NumPy tensors to files. It imports neither library."""

import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from stoker.contract.errors import ArgumentError, EngineError, RequestError, explained, short_repr
from stoker.contract.model_files import TensorPlace
from stoker.contract.weight_updates import TENSOR_TYPES, TensorHeader

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]


def tensor_header(name: str, dtype_name: str, shape: Iterable[int]) -> TensorHeader:
    """`dtype_name` is torch's or NumPy's."""
    known = TENSOR_TYPES.get(dtype_name.removeprefix("torch."))
    if known is None:
        raise RequestError(
            f"{short_repr(name, 200)} has the type {short_repr(dtype_name)}, which is not one of "
            f"{', '.join(TENSOR_TYPES)}."
        )
    if not name.isprintable():
        raise RequestError(f"{short_repr(name, 200)} is not the name of a tensor.")
    return TensorHeader(name, known[0], tuple(map(int, shape)))


def write_tensors(tensors: NamedTensors, folder: Path) -> list[tuple[str, TensorPlace]]:
    """Each tensor is written before the next is asked for, so an iterator may reuse its memory."""
    pairs = tensors.items() if isinstance(tensors, Mapping) else tensors
    if not isinstance(pairs, Iterable):
        raise ArgumentError(f"The weights must be names and tensors, not {short_repr(tensors)}.")
    places = []
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise ArgumentError(f"Each weight must be a name and a tensor, not {short_repr(pair)}.")
        name, tensor = pair
        path = folder / f"given-{os.urandom(8).hex()}"
        try:
            with path.open("wb") as file:
                places.append((name, _write(name, tensor, file).alone_in(str(path))))
        except OSError as error:
            raise EngineError(f"The weights could not be staged: {explained(error)}.") from None
    return places


def _write(name: str, tensor: Any, file: BinaryIO) -> TensorHeader:
    # A caller that has such a tensor has imported its library.
    torch = sys.modules.get("torch")
    numpy = sys.modules.get("numpy")
    if torch and isinstance(tensor, torch.Tensor):
        header = tensor_header(name, str(tensor.dtype), tensor.shape)
        if tensor.is_meta or tensor.layout != torch.strided or hasattr(tensor, "full_tensor"):
            raise ArgumentError(
                f"{short_repr(name, 200)} is sharded, sparse or without data. Pass a whole tensor."
            )
        # Even a CPU's tensor is copied, since `numpy()` would forbid FSDP to free its storage.
        copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        file.write(copy.view(-1).view(torch.uint8).numpy())
    elif numpy and isinstance(tensor, numpy.ndarray | numpy.generic):
        header = tensor_header(name, tensor.dtype.name, tensor.shape)
        ordered = numpy.ascontiguousarray(tensor, tensor.dtype.newbyteorder("="))
        file.write(ordered.reshape(-1).view(numpy.uint8))
    else:
        raise ArgumentError(
            f"{short_repr(name, 200)} must be a torch tensor or a NumPy array, "
            f"not a {type(tensor).__name__}."
        )
    return header
