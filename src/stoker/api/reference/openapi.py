"""Builds the OpenAPI schema from the route table and the types."""

import re
import tomllib
from collections.abc import Iterable, Iterator
from typing import Any, get_args, get_type_hints

import msgspec

from stoker.api.dialects.anthropic.request import MessagesRequest
from stoker.api.dialects.responses.request import ResponsesRequest
from stoker.api.generate.schema import EXTENSIONS, ChatRequest, Conversation
from stoker.api.reference.inputs import FIELD_TYPES, MessageItem
from stoker.api.reference.operations import OPERATIONS, Operation
from stoker.api.routes import OPEN_PATHS, Route
from stoker.api.web.document import read_files
from stoker.api.web.http import Json
from stoker.api.web.options import ServerOptions
from stoker.contract.settings import version

_WORDS = tomllib.loads(read_files("reference/descriptions.toml"))


class _Schemas:
    """The JSON Schemas of some types, and the described components that they refer to."""

    def __init__(self, types: Iterable[object]) -> None:
        listed = list(dict.fromkeys([*types, *FIELD_TYPES.values()]))
        schemas, self.components = msgspec.json.schema_components(
            listed, ref_template="#/components/schemas/{name}"
        )
        self.of = dict(zip(listed, schemas, strict=True))
        for struct in _structs(listed):
            self._describe(struct)
        # An item without a type is a message, which a tagged struct cannot say.
        self.components[MessageItem.__name__]["required"].remove("type")
        # These dialects pass chat's own fields on without declaring them.
        chat = self.fields(ChatRequest) | self.fields(Conversation)
        for dialect in (ResponsesRequest, MessagesRequest):
            for name in EXTENSIONS:
                self.fields(dialect).setdefault(name, chat[name])

    def fields(self, struct: type) -> Json:
        properties: Json = self.components[struct.__name__]["properties"]
        return properties

    def any_of(self, types: Iterable[object]) -> Json:
        options = [self.of[each] for each in types]
        return options[0] if len(options) == 1 else {"anyOf": options}

    def _describe(self, struct: type) -> None:
        """A field takes its words and its shown type from the nearest class that states them."""
        component, fields = self.components[struct.__name__], self.fields(struct)
        component["description"] = _WORDS["objects"].get(struct.__name__, "")
        owners = [base.__name__ for base in struct.__mro__]
        for name, field in fields.items():
            shown = [FIELD_TYPES[owner, name] for owner in owners if (owner, name) in FIELD_TYPES]
            if shown:
                default = {"default": field["default"]} if "default" in field else {}
                fields[name] = self.of[shown[0]] | default
            tables = [_WORDS["fields"].get(owner, {}) for owner in (*owners, "any")]
            if words := next((table[name] for table in tables if name in table), None):
                fields[name] = fields[name] | {"description": words}


def _structs(types: Iterable[Any]) -> set[type]:
    """Returns every struct that these types hold, at any depth."""
    found: set[type] = set()
    pending = list(types)
    while pending:
        each = pending.pop()
        pending += get_args(each)
        if isinstance(each, type) and issubclass(each, msgspec.Struct) and each not in found:
            found.add(each)
            pending += get_type_hints(each).values()
    return found


def openapi(routes: list[Route], options: ServerOptions) -> Json:
    schemas = _Schemas(each for route in routes for each in _types(route))
    paths: Json = {}
    for route in routes:
        described = _operation(route, schemas)
        if options.api_key and route.path not in OPEN_PATHS:
            described["security"] = [{"key": []}]
        paths.setdefault(route.path, {})[route.method.lower()] = described
    return {
        "openapi": "3.1.0",
        "info": {"title": "Stoker", "version": version(), "description": _WORDS["introduction"]},
        "servers": [{"url": options.root_path or "/"}],
        "paths": paths,
        "components": {
            "schemas": schemas.components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _stated(route: Route) -> Operation:
    return OPERATIONS.get(f"{route.method} {route.path}", Operation())


def _types(route: Route) -> Iterator[object]:
    stated = _stated(route)
    yield from (*route.body.schemas, *stated.whole, *stated.events, stated.error)
    if stated.query:
        yield stated.query


def _operation(route: Route, schemas: _Schemas) -> Json:
    stated = _stated(route)
    content: Json = {}
    if stated.whole:
        content["application/json"] = {"schema": schemas.any_of(stated.whole)}
    if stated.events:
        content["text/event-stream"] = {"schema": schemas.any_of(stated.events)}
    if stated.media_type:
        content[stated.media_type] = {"schema": {"type": "string"}}
    error = {"application/json": {"schema": schemas.of[stated.error]}}
    operation: Json = {
        "summary": route.summary,
        "description": _WORDS["routes"].get(f"{route.method} {route.path}", ""),
        "responses": {
            "200": {"description": "The reply, or each event of a stream", "content": content},
            "default": {"description": "An error, in the dialect's own shape", "content": error},
        },
    }
    if parameters := list(_parameters(route, schemas)):
        operation["parameters"] = parameters
    if route.body.schemas:
        body = {"allOf": [schemas.of[each] for each in route.body.schemas]}
        media = {"application/json": {"schema": body, "example": route.body.example}}
        operation["requestBody"] = {"required": True, "content": media}
    return operation


def _parameters(route: Route, schemas: _Schemas) -> Iterator[Json]:
    for name in re.findall(r"\{(\w+)\}", route.path):
        schema = {"type": "string", "description": _WORDS["fields"]["any"].get(name, "")}
        yield {"name": name, "in": "path", "required": True, "schema": schema}
    if query := _stated(route).query:
        for name, schema in schemas.fields(query).items():
            yield {"name": name, "in": "query", "required": False, "schema": schema}
