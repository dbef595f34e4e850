"""Fetches a request's images, and turns them into inputs of the vision tower."""
