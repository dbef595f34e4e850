"""Makes the arrays that Python callers get as results. A server never calls this.

The libraries are imported by name, on the first call, so that importing this module loads neither.
"""

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any


def float_tensor(data: bytes, shape: tuple[int, ...]) -> Any:
    """Returns a copy of fp32 values, as a torch tensor if torch is installed, or else NumPy's."""
    array = import_module("numpy").frombuffer(bytearray(data), "float32").reshape(shape)
    torch = _installed("torch")
    return torch.from_numpy(array) if torch else array


@cache
def _installed(name: str) -> ModuleType | None:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:  # It is installed, but broken.
            raise
        return None
