"""Turns logits into tokens and log-probabilities, within each request's constraints."""
