"""Metrics, and the routes that orchestrators and routers call."""
