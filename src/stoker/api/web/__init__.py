"""The parts that all routes use: request bodies, replies, errors, limits and settings."""
