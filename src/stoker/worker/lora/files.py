"""The adapters that a rank holds, each as a safetensors file that has no name."""

import mmap
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.lora import ADAPTER_WEIGHTS_FILE, AdapterConfig
from stoker.ops.rows import as_floats
from stoker.weights.checkpoint import FLOAT_TYPES, StoredTensor, read_headers


class AdapterFile:
    """The kernel may page it out, so an adapter that has no slot need take no memory."""

    def __init__(self, file: IO[bytes], config: AdapterConfig) -> None:
        self.config = config
        self._file = file

    def close(self) -> None:
        self._file.close()

    def read_header(self) -> dict[str, StoredTensor]:
        """Returns the tensors by name, or raises `StartupError`."""
        path = Path("/proc/self/fd", str(self._file.fileno()))
        try:
            tensors = read_headers(path.parent, [path.name])
        except StartupError as error:
            raise StartupError(str(error).replace(str(path), ADAPTER_WEIGHTS_FILE)) from None
        for name, tensor in tensors.items():
            if tensor.dtype not in FLOAT_TYPES or min(tensor.shape, default=0) < 1:
                raise StartupError(
                    f"{short_repr(name, 200)} must hold floats of 16 or 32 bits, but it is "
                    f"{short_repr(tensor.dtype)} of the shape {short_repr(list(tensor.shape))}"
                )
        return tensors

    def reader(self) -> "TensorReader":
        return TensorReader(mmap.mmap(self._file.fileno(), 0, prot=mmap.PROT_READ))


class TensorReader:
    """Reads many tensors through one mapping, which lasts as long as any array that it gave."""

    def __init__(self, mapping: mmap.mmap) -> None:
        self._bytes = np.frombuffer(mapping, np.uint8)

    def __call__(self, tensor: StoredTensor) -> NDArray[np.float32]:
        data = self._bytes[tensor.offset : tensor.offset + tensor.size]
        return as_floats(data, FLOAT_TYPES[tensor.dtype]).reshape(tensor.shape)
