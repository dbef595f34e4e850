"""The path that all dialects share: from a request's fields to a prompt, and back as updates."""
