"""Parses command lines and `--config` files."""
