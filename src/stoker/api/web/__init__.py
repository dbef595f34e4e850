"""What every route is built from: bodies, replies, limits and the server's settings."""
