"""Drives a worker inside the test's own process."""
