"""Metrics, the periodic log lines, and the routes that orchestrators and routers call."""
