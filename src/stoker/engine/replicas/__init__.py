"""Starts the workers, routes requests among them, and replaces those that fail."""
