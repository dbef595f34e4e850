"""Stoker, an LLM inference server. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stoker.contract.params import SamplingParams
    from stoker.engine.llm import LLM

__all__ = ["LLM", "SamplingParams"]

# Imported on first use, since the worker process has no need of the tokenizer behind `LLM`.
_HOMES = {"LLM": "stoker.engine.llm", "SamplingParams": "stoker.contract.params"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stoker' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
