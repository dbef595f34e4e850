"""vLLM's import path for choosing a chat template, which lm-eval uses."""

from typing import Any

from stoker.engine.offline.tokenizer import TokenizerLike

__all__ = ["resolve_chat_template"]


def resolve_chat_template(
    tokenizer: TokenizerLike,
    chat_template: str | None,
    tools: list[dict[str, Any]] | None,
    *,
    model_config: object = None,
) -> str | None:
    """Returns the template that is given or named, or else the tokenizer's own, if it has one."""
    if chat_template is None and not tokenizer.chat_template:
        return None
    return str(tokenizer.get_chat_template(chat_template, tools=tools))
