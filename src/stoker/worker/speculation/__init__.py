"""Speculative decoding: guess a few tokens cheaply, and verify them all in one step."""
