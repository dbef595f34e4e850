"""Builds a tokenizer, with its chat templates and end tokens, from a GGUF file's metadata."""
