"""LoRA in a worker: the adapters that it holds, how they fit its model, and their slots."""
