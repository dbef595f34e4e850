"""A running server, its clients, a browser, and mocks of other servers."""
