"""Makes small GGUF files, and compares them with their safetensors twins."""
