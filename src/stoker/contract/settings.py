"""The engine's settings, shared by `stoker serve` and `LLM`."""

from typing import Literal, get_args

import msgspec

from stoker.contract.errors import StartupError, brief

Dtype = Literal["bfloat16", "float16", "float32"]
DTYPE_BYTES: dict[Dtype, int] = {"bfloat16": 2, "float16": 2, "float32": 4}
DTYPE_ALIASES = {"half": "float16", "float": "float32"}
BACKENDS = ("native", "torch")

PAGE_TOKENS = 16


class Settings(msgspec.Struct, kw_only=True):
    model: str
    dtype: str = "auto"
    backend: str = "native"
    max_model_len: int | None = None  # None: the longest that the model and the cache allow
    max_num_seqs: int = 128
    max_num_batched_tokens: int = 512
    kv_cache_memory_bytes: int | None = None  # None: a share of the free memory
    enable_prefix_caching: bool = True
    generation_config: str = "auto"
    seed: int = 0
    language_model_only: bool = False

    def __post_init__(self) -> None:
        dtype = str(self.dtype).lower().removeprefix("torch.")
        self.dtype = DTYPE_ALIASES.get(dtype, dtype)
        self.backend = str(self.backend).lower()
        self.enable_prefix_caching = bool(self.enable_prefix_caching)
        self.model, self.generation_config = str(self.model), str(self.generation_config)
        if self.max_model_len == -1:  # vLLM's spelling of "auto"
            self.max_model_len = None
        for name, choices in (("dtype", ("auto", *get_args(Dtype))), ("backend", BACKENDS)):
            if getattr(self, name) not in choices:
                given = brief(getattr(self, name))
                raise StartupError(f"{flag(name)} must be one of {', '.join(choices)}, not {given}")
        self._check_integer("max_num_seqs", 1, 2**16)
        self._check_integer("max_num_batched_tokens", 1, 2**24)
        self._check_integer("seed", -(2**63), 2**63 - 1)
        if self.max_model_len is not None:
            self._check_integer("max_model_len", 1, 2**30)
        if self.kv_cache_memory_bytes is not None:
            self._check_integer("kv_cache_memory_bytes", 1, 2**60)

    def _check_integer(self, name: str, low: int, high: int) -> None:
        value = getattr(self, name)
        if type(value) is not int or not low <= value <= high:
            raise StartupError(
                f"{flag(name)} must be a whole number from {low} to {high}, not {brief(value)}"
            )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def version() -> str:
    from importlib import metadata  # too slow to import on every start

    return metadata.version("stoker")
