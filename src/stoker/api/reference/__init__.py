"""The API's reference: the OpenAPI schema, and the pages at /docs and /redoc that show it.

Routes come from the route table, and request fields from the types that the routes check. The rest
is stated here: `inputs.py` has the objects that those types leave as plain JSON, `replies.py` what
comes back, `operations.py` which reply belongs to which route, and `descriptions.toml` the words.
`tests/test_reference.py` holds all of it to real requests and replies.
"""
