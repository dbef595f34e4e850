"""vLLM's import path for the forms of a prompt."""

from stoker.engine.offline.inputs import PromptType, TextPrompt, TokensPrompt

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]
