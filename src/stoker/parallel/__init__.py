"""Ranks: who holds which part of a model, and how they pass data."""
