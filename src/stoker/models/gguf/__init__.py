"""Makes a GGUF look like a transformers checkpoint, with a config.json and the usual tensors."""
