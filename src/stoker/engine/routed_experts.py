"""The experts that a request's tokens were routed to, as the front holds and returns them."""

import importlib
import io
from typing import Any

from stoker.contract.messages import RoutingLayout

_NPY_MAGIC = b"\x93NUMPY\x01\x00"  # version 1.0 of the format
_NPY_ALIGNMENT = 64  # bytes, of the data after the header


class RoutedExpertList:
    """Has a row of [layers, top_k] for each token that has been through the model."""

    def __init__(self, layout: RoutingLayout) -> None:
        self._layout = layout
        self._data = bytearray()

    def extend(self, data: bytes) -> None:
        self._data += data

    def drop_last(self, num_rows: int) -> None:
        del self._data[max(0, len(self._data) - num_rows * self._layout.row_bytes) :]

    def to_npy(self) -> bytes:
        """Returns the contents of a .npy file. The front writes it by hand, as it has no NumPy."""
        layout = self._layout
        shape = len(self._data) // layout.row_bytes, layout.num_layers, layout.top_k
        header = repr({"descr": layout.dtype, "fortran_order": False, "shape": shape})
        num_fixed = len(_NPY_MAGIC) + 2 + 1  # with the header's length, and its closing newline
        header += " " * (-(num_fixed + len(header)) % _NPY_ALIGNMENT) + "\n"
        return _NPY_MAGIC + len(header).to_bytes(2, "little") + header.encode() + self._data

    def to_array(self) -> Any:
        """Returns a NumPy array. Only Python's outputs call this, so a server never imports it."""
        return importlib.import_module("numpy").load(io.BytesIO(self.to_npy()))
