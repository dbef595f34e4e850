"""The listening socket, its connections, and the middleware round the routes."""
