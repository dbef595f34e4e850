"""Mixers are the sublayers in which a token sees earlier ones: attention and recurrences."""
