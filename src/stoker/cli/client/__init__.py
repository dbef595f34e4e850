"""Code shared by `chat`, `bench` and `run-batch`, the commands that are clients of a server."""
