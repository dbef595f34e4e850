"""The API's reference: the OpenAPI schema, and the pages at /docs and /redoc that show it.

Routes come from the route table, and request fields from the types that the routes check. The rest
is stated here: `inputs.py` has the objects that those types leave as plain JSON, `replies.py` what
comes back, `operations.py` each route's body and replies, and `descriptions.toml` the prose.
`tests/api/reference/` checks all of it against real requests and replies.
"""
