"""The import path that older versions of vLLM had for the forms of a prompt."""

from stoker.engine.offline.inputs import PromptType, TextPrompt, TokensPrompt

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]
