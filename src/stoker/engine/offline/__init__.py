"""The Python API, which vLLM calls offline inference: `LLM`, `AsyncLLM` and `LLMEngine`."""
