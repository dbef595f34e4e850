"""The front process's view of generation: the worker, live requests and the `LLM` class."""
