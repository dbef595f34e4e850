"""Compares a backend's ops with their torch twins, and fakes a GPU."""
