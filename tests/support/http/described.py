"""Holds requests and replies to the server's own OpenAPI schema."""

import copy

import jsonschema
import pytest

from support.http.sdks import read_events


class Described:
    """A client that holds each request and reply to the server's own schema."""

    def __init__(self, server):
        self.server = server
        self.schema = server.http.get("/openapi.json").json()
        # A field that the schema does not name is a fault too.
        self._closed = copy.deepcopy(self.schema["components"])
        for each in self._closed["schemas"].values():
            each["additionalProperties"] = False

    def call(self, method, path, body=None, *, status=200, query=None, **in_path):
        """Returns the reply, or the list of a stream's events."""
        operation = self.schema["paths"][path][method.lower()]
        if body is not None and status == 200:
            wanted = operation["requestBody"]["content"]["application/json"]["schema"]
            stated = {name: value for name, value in body.items() if value is not None}
            self._check(stated, wanted, self.schema["components"])
        assert set(query or ()) <= {each["name"] for each in operation.get("parameters", ())}
        reply = self.server.http.request(method, path.format(**in_path), json=body, params=query)
        assert reply.status_code == status, reply.text
        content = operation["responses"]["200" if status == 200 else "default"]["content"]
        if not reply.content:
            assert not content
            return None
        media_type = reply.headers["content-type"].split(";")[0]
        wanted = content[media_type]["schema"]
        if media_type == "text/event-stream":
            value, wanted = read_events(reply.text), {"items": wanted, "minItems": 1}
        else:
            value = reply.json() if media_type == "application/json" else reply.text
        self._check(value, wanted, self._closed)
        return value

    def post(self, path, **body):
        return self.call("POST", path, body)

    def _check(self, value, wanted, components):
        validator = jsonschema.Draft202012Validator(wanted | {"components": components})
        if error := jsonschema.exceptions.best_match(validator.iter_errors(value)):
            causes = [each.message[-200:] for each in error.context]
            pytest.fail(f"{error.json_path}: {error.message} {causes}")
