"""A tool that a request offers, and what its schema says about each argument."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from stoker.text.schemas import (
    Schema,
    as_list,
    branches,
    dereference,
    json_type_of,
    json_types_named,
    required_names,
)


class Tool(NamedTuple):
    """A function that the model may call. The name of one of its arguments is called a key."""

    name: str
    parameters: Schema
    # The arguments must match `parameters` exactly. If a grammar cannot ensure that, the request is
    # refused.
    strict: bool = False
    # `tool_choice` demands a call, whose arguments match as far as a grammar can ensure.
    forced: bool = False

    @property
    def enforced(self) -> bool:
        """Returns whether a grammar holds the arguments to `parameters`."""
        return self.strict or self.forced

    def declared_keys(self) -> set[str]:
        return {key for properties in self.property_maps() for key in properties}

    def required_keys(self) -> set[str]:
        schema = dereference(self.parameters, self.parameters)
        return set(required_names(schema)) if isinstance(schema, dict) else set()

    def declares(self, key: str) -> bool:
        """Returns whether the key is among the schema's `properties`."""
        return any(key in properties for properties in self.property_maps())

    def accepts(self, key: str) -> bool:
        """Returns whether the schema declares this key, declares none, or allows other keys."""
        declares_none = not any(self.property_maps())
        additional = self.parameters.get("additionalProperties", declares_none)
        return self.declares(key) or additional is not False

    def normalise_key(self, written: str) -> str:
        """Returns the key that the model meant, without padding or quotes around a declared key."""
        stripped = written.strip()
        for spelling in (written, stripped, stripped.strip("\"'")):
            if self.declares(spelling):
                return spelling
        return stripped

    def schema_of(self, key: str) -> Any:
        for properties in self.property_maps():
            if key in properties:
                return properties[key]
        return self.parameters.get("additionalProperties", True)

    def types_of(self, key: str) -> set[str]:
        """Returns the JSON types that an argument may have, or none if the schema does not say."""
        types: set[str] = set()
        for branch in branches(self.schema_of(key), self.parameters):
            if branch.get("type") is None:
                values = [branch["const"]] if "const" in branch else as_list(branch.get("enum"))
                types.update(map(json_type_of, values))
                continue
            for name in as_list(branch["type"]):
                types.update(json_types_named(name))
            if branch.get("nullable") is True:
                types.add("null")
        return types

    def property_maps(self) -> Iterator[Schema]:
        """Yields the `properties` of the parameters, and of each schema that they combine."""
        for branch in branches(self.parameters, self.parameters):
            if isinstance(properties := branch.get("properties"), dict):
                yield properties
