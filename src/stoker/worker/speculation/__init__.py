"""Speculative decoding. It joins a step as a `StepHook`, and by commands of its own."""
