"""Compares a backend's ops with their torch references, and fakes a GPU."""
