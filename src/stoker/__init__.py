"""Stoker, an LLM inference server. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stoker.contract.params import SamplingParams
    from stoker.engine.offline.llm import LLM

__all__ = ["LLM", "SamplingParams"]

# These are imported on first use. A worker process also imports this package, and it has no need
# of the tokenizer and the engine that `LLM` brings in.
_MODULE_OF = {"LLM": "stoker.engine.offline.llm", "SamplingParams": "stoker.contract.params"}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'stoker' has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)
