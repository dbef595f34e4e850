"""How a call from Python names a LoRA adapter."""

import os
from numbers import Integral

import msgspec

from stoker.contract.errors import ArgumentError, RequestError, short_repr

__all__ = ["LoRARequest"]


class LoRARequest(msgspec.Struct, eq=False):
    """An adapter that PEFT saved, in the folder or the Hub repository `lora_path`.

    Its files are read at the first request with this `lora_int_id` and path, and later requests
    use that copy. With `load_inplace`, each call reads the files again.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    base_model_name: str | None = None  # changes nothing
    load_inplace: bool = False
    is_3d_lora_weight: bool = False  # changes nothing, since the tensors show the experts' layout

    def __post_init__(self) -> None:
        if not isinstance(self.lora_int_id, Integral) or self.lora_int_id < 1:
            raise RequestError(
                f"lora_int_id must be a whole number > 0, not {short_repr(self.lora_int_id)}.",
                "lora_int_id",
            )
        if not isinstance(self.lora_path, str | os.PathLike):
            raise ArgumentError(
                f"lora_path must be a folder or a Hub id, not {short_repr(self.lora_path)}.",
                "lora_path",
            )
        self.lora_path = os.fspath(self.lora_path)
        if not self.lora_path:
            raise RequestError("lora_path cannot be empty.", "lora_path")

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return self.lora_path

    def __eq__(self, other: object) -> bool:
        """As in vLLM, the name and the id decide."""
        if not isinstance(other, LoRARequest):
            return NotImplemented
        return (self.lora_name, self.lora_int_id) == (other.lora_name, other.lora_int_id)

    def __hash__(self) -> int:
        return hash((self.lora_name, self.lora_int_id))
