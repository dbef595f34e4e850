"""Runs one step: rank 0 drives it, and every rank's model runner replays its part of the model."""
