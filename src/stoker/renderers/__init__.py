"""A part of vLLM's import paths."""
