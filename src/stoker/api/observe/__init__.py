"""The routes that orchestrators, routers and Prometheus call."""
