"""Compiles chat templates in a sandbox that has the helpers which transformers gives them."""

import json
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from stoker.text.chat.efforts import EffortLevels
from stoker.text.chat.probes import TemplateProbes, needs_variables


class CompiledTemplate:
    """One Jinja template, with the probes of what it supports.

    `variables` are those that every request gets, such as `bos_token`.
    """

    def __init__(
        self, environment: jinja2.Environment, source: str, variables: dict[str, Any]
    ) -> None:
        template = environment.from_string(source)
        self.template = template
        # Most templates drop a role that they do not know, or print a name that the model lacks.
        self.knows_developer_role = bool(re.search("[\"']developer[\"']", source))
        self.needs_function_variables = "datetime" in source and needs_variables(
            template, variables, extra=function_variables(None)
        )
        if self.needs_function_variables:
            variables = function_variables(None) | variables
        self.probes_with_tools = TemplateProbes(template, variables, with_tools=True)
        self.probes_without_tools = TemplateProbes(template, variables, with_tools=False)
        self.effort_levels = EffortLevels(source, self.probes_without_tools)


def make_environment() -> jinja2.Environment:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[jinja2.ext.loopcontrols, _GenerationTag],
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = _strftime_now
    return environment


def cut_at_end_mark(text: str, end_mark: str) -> str:
    """Cuts off what a template put after a turn, to which the mark and a space had been added.

    The space shows whether the template trims the turn's own spaces.
    """
    before, _, after = text.rpartition(end_mark)
    return before if after.startswith(" ") else before.rstrip()


def function_variables(tools: list[dict[str, Any]] | None) -> dict[str, str]:
    """Returns what templates such as FireFunction's read in place of `tools` and `strftime_now`."""
    functions = _to_json(tools or [], indent=2, default=str)
    return {"functions": functions, "datetime": _strftime_now("%b %d %Y")}


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(layout: str) -> str:
    return datetime.now().strftime(layout)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson`, which escapes HTML and sorts keys, unlike the training data."""
    # Jinja's `map` returns an iterator, and templates written for llama.cpp count on a list.
    if isinstance(value, Iterator):
        value = list(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
