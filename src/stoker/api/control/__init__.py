"""The control routes, which change what the server does for everybody. They are off by default."""
