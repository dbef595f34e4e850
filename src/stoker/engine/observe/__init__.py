"""Metrics under vLLM's names, and the periodic log lines."""
