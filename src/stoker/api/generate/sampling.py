"""Builds `SamplingParams` from a request's fields and the model's defaults."""

from typing import Any

from stoker.api.generate.schema import GenerationRequest, SamplingFields
from stoker.api.web.http import Json, without_nulls
from stoker.contract.errors import RequestError
from stoker.contract.params import MAX_LISTED_IDS, SamplingParams
from stoker.engine.engine import Engine


def build_sampling_params(
    engine: Engine, body: GenerationRequest, *, default_max_tokens: int | None, **overrides: Any
) -> tuple[SamplingParams, str]:
    """Returns the parameters, and the name of the field in which the client gave any grammar.

    A value comes from `overrides`, or else from the body, or else from the model's defaults.
    """
    from_body = {name: getattr(body, name) for name in SamplingFields.__struct_fields__}
    requested = without_nulls(from_body) | without_nulls(overrides)
    for name, value in requested.items():  # `SamplingParams` would copy a list to check it.
        if isinstance(value, list | dict) and len(value) > MAX_LISTED_IDS:
            raise RequestError(f"{name} has over {MAX_LISTED_IDS} entries.", name)
    if default_max_tokens:
        default_max_tokens = max(default_max_tokens, requested.get("min_tokens", 0))
    values: Json = engine.sampling_defaults | {"max_tokens": default_max_tokens} | requested
    params = SamplingParams(**values)

    grammar_field = "structured_outputs"
    for name, constraint in _structured_output_aliases(body).items():
        if params.structured_outputs is not None:
            raise RequestError(f"{name} cannot be combined with {grammar_field}.", name)
        whitespace = {"whitespace_pattern": body.guided_whitespace_pattern}
        values["structured_outputs"] = constraint | whitespace
        params = SamplingParams(**values)
        grammar_field = name
    return params, grammar_field


def _structured_output_aliases(body: GenerationRequest) -> dict[str, Json]:
    """Returns each `guided_*` field and `response_format` as a value for `structured_outputs`."""
    aliases: dict[str, Json] = {}
    for kind in ("json", "regex", "choice", "grammar"):
        value = getattr(body, f"guided_{kind}")
        if value is not None:
            aliases[f"guided_{kind}"] = {kind: value}
    match body.response_format:
        case None | {"type": "text"}:
            pass
        case {"type": "json_schema", "json_schema": {"schema": dict() | bool() as schema}}:
            aliases["response_format"] = {"json": schema}
        case {"type": "json_object"}:
            aliases["response_format"] = {"json_object": True}
        case {"type": "structural_tag"}:
            aliases["response_format"] = {"structural_tag": body.response_format}
        case _:
            raise RequestError(
                "response_format must be of type text, json_object, structural_tag, or json_schema "
                "with a json_schema.schema.",
                "response_format",
            )
    return aliases
