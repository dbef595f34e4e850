"""Builds the OpenAPI schema from the route table and the types."""

import re
import tomllib
from collections.abc import Iterable, Iterator
from typing import Any, get_args, get_type_hints

import msgspec

from stoker.api.dialects.anthropic.request import MessagesRequest
from stoker.api.dialects.responses.request import ResponsesRequest
from stoker.api.generate.schema import SHARED_CHAT_FIELDS, ChatRequest, Conversation
from stoker.api.reference import inputs, pooling
from stoker.api.reference.inputs import MessageItem
from stoker.api.reference.operations import OPERATIONS, Operation
from stoker.api.routes import OPEN_PATHS, Route
from stoker.api.web.html_page import read_files
from stoker.api.web.http import Json
from stoker.api.web.options import ServerOptions
from stoker.contract.settings import version

_DESCRIPTIONS = tomllib.loads(read_files("reference/descriptions.toml"))
FIELD_TYPES = inputs.FIELD_TYPES | pooling.FIELD_TYPES


class _Schemas:
    """Holds the JSON Schema of each given type, and the components that those refer to."""

    def __init__(self, types: Iterable[object]) -> None:
        unique_types = list(dict.fromkeys([*types, *FIELD_TYPES.values()]))
        schemas, self.components = msgspec.json.schema_components(
            unique_types, ref_template="#/components/schemas/{name}"
        )
        self.by_type = dict(zip(unique_types, schemas, strict=True))
        for struct in _structs(unique_types):
            self._describe(struct)
        # An item without a type is a message, which a tagged struct cannot say.
        self.components[MessageItem.__name__]["required"].remove("type")
        # These dialects pass chat's own fields on without declaring them.
        chat = self.fields(ChatRequest) | self.fields(Conversation)
        for dialect in (ResponsesRequest, MessagesRequest):
            for name in SHARED_CHAT_FIELDS:
                self.fields(dialect).setdefault(name, chat[name])

    def fields(self, struct: type) -> Json:
        properties: Json = self.components[struct.__name__]["properties"]
        return properties

    def any_of(self, types: Iterable[object]) -> Json:
        options = [self.by_type[option] for option in types]
        return options[0] if len(options) == 1 else {"anyOf": options}

    def _describe(self, struct: type) -> None:
        """Gives each field the description and shown type of the nearest class that has them."""
        component = self.components[struct.__name__]
        fields = self.fields(struct)
        component["description"] = _DESCRIPTIONS["objects"].get(struct.__name__, "")
        class_names = [base.__name__ for base in struct.__mro__]
        for name, field in fields.items():
            shown_types = [
                FIELD_TYPES[class_name, name]
                for class_name in class_names
                if (class_name, name) in FIELD_TYPES
            ]
            if shown_types:
                default = {"default": field["default"]} if "default" in field else {}
                fields[name] = self.by_type[shown_types[0]] | default
            tables = [
                _DESCRIPTIONS["fields"].get(class_name, {}) for class_name in (*class_names, "any")
            ]
            if description := next((table[name] for table in tables if name in table), None):
                fields[name] = fields[name] | {"description": description}


def _structs(types: Iterable[Any]) -> set[type]:
    """Returns every struct that these types hold, at any depth."""
    found: set[type] = set()
    pending = list(types)
    while pending:
        candidate = pending.pop()
        pending += get_args(candidate)
        is_struct = isinstance(candidate, type) and issubclass(candidate, msgspec.Struct)
        if is_struct and candidate not in found:
            found.add(candidate)
            pending += get_type_hints(candidate).values()
    return found


def build_openapi(routes: list[Route], options: ServerOptions) -> Json:
    schemas = _Schemas(used for route in routes for used in _types_used(_operation_of(route)))
    paths: Json = {}
    for route in routes:
        described = _operation_object(route, schemas)
        if options.api_key and route.path not in OPEN_PATHS:
            described["security"] = [{"key": []}]
        paths.setdefault(route.path, {})[route.method.lower()] = described
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Stoker",
            "version": version(),
            "description": _DESCRIPTIONS["introduction"],
        },
        "servers": [{"url": options.root_path or "/"}],
        "paths": paths,
        "components": {
            "schemas": schemas.components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation_of(route: Route) -> Operation:
    return OPERATIONS[f"{route.method} {route.path}"]


def _types_used(operation: Operation) -> Iterator[object]:
    if operation.body:
        yield from operation.body.structs
    yield from operation.reply_types
    yield from operation.event_types
    yield operation.error_type
    if operation.query:
        yield operation.query


def _operation_object(route: Route, schemas: _Schemas) -> Json:
    """Returns OpenAPI's Operation Object for the route."""
    operation = _operation_of(route)
    content: Json = {}
    if operation.reply_types:
        content["application/json"] = {"schema": schemas.any_of(operation.reply_types)}
    if operation.event_types:
        content["text/event-stream"] = {"schema": schemas.any_of(operation.event_types)}
    if operation.media_type:
        content[operation.media_type] = {"schema": {"type": "string"}}
    error = {"application/json": {"schema": schemas.by_type[operation.error_type]}}
    described: Json = {
        "summary": operation.summary,
        "description": _DESCRIPTIONS["routes"].get(f"{route.method} {route.path}", ""),
        "responses": {
            "200": {"description": "The reply, or each event of a stream", "content": content},
            "default": {"description": "An error, in the dialect's own shape", "content": error},
        },
    }
    if parameters := list(_parameters(route, schemas)):
        described["parameters"] = parameters
    if operation.body:
        body = {"allOf": [schemas.by_type[struct] for struct in operation.body.structs]}
        media = {"application/json": {"schema": body, "example": operation.body.example}}
        described["requestBody"] = {"required": True, "content": media}
    return described


def _parameters(route: Route, schemas: _Schemas) -> Iterator[Json]:
    for name in re.findall(r"\{(\w+)\}", route.path):
        schema = {"type": "string", "description": _DESCRIPTIONS["fields"]["any"].get(name, "")}
        yield {"name": name, "in": "path", "required": True, "schema": schema}
    if query := _operation_of(route).query:
        for name, schema in schemas.fields(query).items():
            yield {"name": name, "in": "query", "required": False, "schema": schema}
