"""Turns what a caller sent into a request that the worker can trust."""
