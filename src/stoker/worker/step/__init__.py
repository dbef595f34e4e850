"""Runs a scheduled step on every rank, and collects what it gives each request."""
