"""What scripts read of vLLM's `ModelConfig` and `ModelRegistry`."""

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NoReturn, Self

from stoker.engine.engine import Engine
from stoker.models.registry import architectures


@dataclass(frozen=True)
class ModelConfig:
    """A description of the model that an engine has loaded."""

    model: str
    tokenizer: str
    served_model_name: str
    max_model_len: int
    max_logprobs: int
    runner_type: str  # "generate" or "pooling"
    vocab_size: int
    hf_config: SimpleNamespace = field(repr=False)  # has an attribute for each key of config.json

    @classmethod
    def of(cls, engine: Engine, served_model_name: str) -> Self:
        settings = engine.settings
        return cls(
            model=settings.model,
            tokenizer=settings.tokenizer or settings.model,
            served_model_name=served_model_name,
            max_model_len=engine.capacity.max_model_len,
            max_logprobs=settings.max_logprobs,
            runner_type="pooling" if engine.pooling else "generate",
            vocab_size=engine.capacity.vocab_size,
            hf_config=_as_attributes(engine.files.config),
        )

    def get_vocab_size(self) -> int:
        return self.vocab_size


class ModelRegistry:
    """Lists Stoker's architectures. vLLM's models are torch modules, which it cannot take."""

    @staticmethod
    def get_supported_archs() -> set[str]:
        return {architecture.name for architecture in architectures()}

    @staticmethod
    def register_model(model_arch: str, model_cls: object) -> NoReturn:
        raise NotImplementedError(
            "ModelRegistry.register_model is not supported, since Stoker cannot run a model that "
            'was written for vLLM. Add a family to Stoker, or use model_impl="transformers".'
        )


def _as_attributes(config: dict[str, Any]) -> SimpleNamespace:
    """As in transformers, the configs of a model's parts are objects too."""
    parts = {
        name: _as_attributes(value)
        for name, value in config.items()
        if name in ("text_config", "vision_config") and isinstance(value, dict)
    }
    return SimpleNamespace(**config | parts)
