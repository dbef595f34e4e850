"""Checks a request's JSON schema, and brings it to the form that the grammar writers expect."""

from typing import Any

from stoker.contract.errors import short_repr
from stoker.text.schemas import (
    ANNOTATIONS,
    COMBINATORS,
    SCHEMA_MAP_KEYWORDS,
    Schema,
    as_list,
    is_local_reference,
    json_types_named,
    map_subschemas,
    nested_schemas,
    reference_path,
)

# The time that llguidance takes over one token grows with the square of this.
MAX_OPTIONAL_PROPERTIES = 2000

_OBJECT_KEYWORDS = {"properties", "required"}
# llguidance enforces these values of `format`. It refuses all others, though they only annotate.
_ENFORCED_FORMATS = (
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
)


def normalise_schema(schema: Any, path: str, *, root: str = "#", type_aliases: bool = False) -> Any:
    """Returns a copy without what llguidance would needlessly refuse, or raises `ValueError`.

    `path` names the schema in errors. Local references are moved to begin at `root`, for a schema
    that will be embedded in another. With `type_aliases`, a `type` may have its name from another
    language, as it often does in a tool's parameters.
    """
    if isinstance(schema, bool):
        return schema
    if not isinstance(schema, dict):
        raise ValueError(f"{short_repr(path, 200)} must be a schema, not {short_repr(schema)}")
    negated = schema.get("not")
    if negated is True or (isinstance(negated, dict) and negated.keys() <= ANNOTATIONS):
        return False  # this is Zod's way to say that no value matches

    def normalise_subschema(subschema: Any, its_path: str) -> Any:
        return normalise_schema(subschema, its_path, root=root, type_aliases=type_aliases)

    kept = {keyword: value for keyword, value in schema.items() if not _is_inert(keyword, value)}
    copy = map_subschemas(kept, normalise_subschema, path)
    if root != "#":
        copy.pop("$id", None)
        if is_local_reference(copy.get("$ref")):
            copy["$ref"] = root + copy["$ref"].removeprefix("#")
    if type_aliases and "type" in copy:
        _translate_type(copy)
    if "discriminator" in schema:
        # A discriminator says that the branches exclude one another, which llguidance can't prove.
        copy = {"anyOf" if key == "oneOf" else key: value for key, value in copy.items()}
    num_optional = len(copy.get("properties", ())) - len(as_list(copy.get("required")))
    if num_optional > MAX_OPTIONAL_PROPERTIES:
        raise ValueError(
            f"{short_repr(path, 150)} has over {MAX_OPTIONAL_PROPERTIES} optional properties"
        )
    return copy


def forbid_undeclared_properties(schema: Schema) -> None:
    """Makes `additionalProperties` default to false throughout a normalised schema, in place.

    Models otherwise invent properties without end, and vLLM's default backend forbids them too.
    """
    schemas = nested_schemas(schema)
    if any(map(_merges_schemas, schemas)):
        return  # one part of a merge would forbid the properties of another
    for subschema in schemas:
        properties = subschema.get("properties")
        if not properties or subschema.keys() & {"patternProperties", "minProperties"}:
            continue
        required = as_list(subschema.get("required"))
        if all(isinstance(name, str) and name in properties for name in required):
            subschema.setdefault("additionalProperties", False)


def referenced_parts(schema: Any, root: Schema) -> Schema:
    """Returns a copy of `root` with only the named subschemas that `schema` refers to.

    Returns all of `root` if a reference points anywhere else.
    """
    needed: Schema = {}
    pending = [schema]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            pending += value.values()
            match reference_path(value):
                case None:
                    pass
                case [keyword, name, *_] if keyword in SCHEMA_MAP_KEYWORDS:
                    if name not in root.get(keyword, ()):
                        return root
                    if name not in needed.setdefault(keyword, {}):
                        needed[keyword][name] = root[keyword][name]
                        pending.append(root[keyword][name])
                case _:
                    return root
    return needed


def _is_inert(keyword: str, value: Any) -> bool:
    """Returns whether a keyword restricts no value, though llguidance might refuse it."""
    if keyword in _OBJECT_KEYWORDS:
        return value is None  # Go writes an empty map or list as null
    if keyword == "format":
        return value not in _ENFORCED_FORMATS
    return keyword in ("$schema", "discriminator") or (keyword, value) == ("uniqueItems", False)


def _translate_type(schema: Schema) -> None:
    """Replaces the aliases in `type` by JSON's names. llguidance will refuse an unknown name."""
    aliases = as_list(schema["type"])
    if any(str(alias).lower() == "any" for alias in aliases):
        del schema["type"]
        return
    names = []
    for alias in aliases:
        names += json_types_named(alias) or [alias]
    schema["type"] = names[0] if len(names) == 1 else names


def _merges_schemas(schema: Schema) -> bool:
    """Returns whether more than one schema may contribute properties to the same object."""
    sources = schema.keys() & {"$ref", *_OBJECT_KEYWORDS, *COMBINATORS}
    return len(schema.get("allOf", ())) > 1 or (len(sources) > 1 and sources != _OBJECT_KEYWORDS)
