"""Stoker, an LLM inference server. docs/python.md lists the public names and import paths."""

from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from stoker.engine.arg_utils import AsyncEngineArgs, EngineArgs
    from stoker.engine.async_llm_engine import AsyncLLMEngine
    from stoker.engine.llm_engine import LLMEngine
    from stoker.engine.offline.model_config import ModelRegistry
    from stoker.entrypoints.llm import LLM
    from stoker.inputs import PromptType, TextPrompt, TokensPrompt
    from stoker.outputs import (
        ClassificationOutput,
        ClassificationRequestOutput,
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        PoolingOutput,
        PoolingRequestOutput,
        RequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from stoker.pooling_params import PoolingParams
    from stoker.sampling_params import SamplingParams
    from stoker.v1.engine.async_llm import AsyncLLM
    from stoker.version import __version__, __version_tuple__

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "LLMEngine",
    "ModelRegistry",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptType",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
    "__version_tuple__",
    "initialize_ray_cluster",
]

# These are imported on first use. A worker process also imports this package, and it has no need
# of the tokenizer and the engine that `LLM` brings in.
_NAMES_IN = {
    "engine.arg_utils": ["AsyncEngineArgs", "EngineArgs"],
    "engine.async_llm_engine": ["AsyncLLMEngine"],
    "engine.llm_engine": ["LLMEngine"],
    "engine.offline.model_config": ["ModelRegistry"],
    "entrypoints.llm": ["LLM"],
    "inputs": ["PromptType", "TextPrompt", "TokensPrompt"],
    "outputs": [name for name in __all__ if name.endswith("Output")],
    "pooling_params": ["PoolingParams"],
    "sampling_params": ["SamplingParams"],
    "v1.engine.async_llm": ["AsyncLLM"],
    "version": ["__version__", "__version_tuple__"],
}
# After `import vllm`, scripts reach these modules without importing them, as in `vllm.inputs.X`.
_MODULES = ("config", "inputs", "logprobs", "outputs", "pooling_params", "sampling_params")


def initialize_ray_cluster(*arguments: Any, **keywords: Any) -> NoReturn:
    """Raises, since vLLM's function sets up vLLM's own workers."""
    raise NotImplementedError(
        "initialize_ray_cluster is not supported. Stoker connects to Ray by itself if it is given "
        'distributed_executor_backend="ray".'
    )


if not TYPE_CHECKING:  # A type checker would otherwise let any misspelt name pass.

    def __getattr__(name):
        if name in _MODULES:
            return import_module(f"stoker.{name}")
        for module, names in _NAMES_IN.items():
            if name in names:
                return getattr(import_module(f"stoker.{module}"), name)
        raise AttributeError(f"module 'stoker' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
