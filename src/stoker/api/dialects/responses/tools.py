"""Translates each kind of tool of the Responses dialect to a function that any model can call."""

from typing import Any, NamedTuple

from stoker.api.web.http import Json
from stoker.contract.errors import RequestError, short_repr
from stoker.text.chat.tool_lists import free_text_parameters


def _object_schema(required: Json, **optional: Json) -> Json:
    return {"type": "object", "properties": required | optional, "required": [*required]}


_STRING: Json = {"type": "string"}
_STRINGS: Json = {"type": "array", "items": _STRING}
_TIMEOUT: Json = {"type": "integer"}


class BuiltInTool(NamedTuple):
    """A tool that OpenAI defines and the client runs. Its call is an item of type `NAME_call`."""

    description: str
    parameters: Json
    arguments_field: str  # the field of that item which holds the arguments
    defaults: Json  # the arguments that the dialect requires, for when the model omits them


BUILT_IN_TOOLS = {
    "local_shell": BuiltInTool(
        description="Runs a program, given as a list of its name and arguments.",
        parameters=_object_schema(
            {"command": _STRINGS}, working_directory=_STRING, timeout_ms=_TIMEOUT
        ),
        arguments_field="action",
        defaults={"type": "exec", "command": [], "env": {}},
    ),
    "shell": BuiltInTool(
        description="Runs shell commands, one after another.",
        parameters=_object_schema({"commands": _STRINGS}, timeout_ms=_TIMEOUT),
        arguments_field="action",
        defaults={"commands": []},
    ),
    "apply_patch": BuiltInTool(
        description=(
            "Creates, updates or deletes a file. `diff` is in V4A format; deleting needs none."
        ),
        parameters=_object_schema(
            {"type": {"enum": ["create_file", "update_file", "delete_file"]}, "path": _STRING},
            diff=_STRING,
        ),
        arguments_field="operation",
        defaults={"type": "update_file", "path": "", "diff": ""},
    ),
    "tool_search": BuiltInTool(
        description="Finds more tools.",
        parameters=_object_schema({"query": _STRING}),
        arguments_field="arguments",
        defaults={},
    ),
}


class DeclaredTool(NamedTuple):
    """A tool as the client declared it, which is how a call of its function must be reported."""

    type: str  # function, custom, or a key of `BUILT_IN_TOOLS`
    name: str
    namespace: str | None = None


def flat_name(named: Json) -> str:
    """Returns the name that the model sees for a tool, a call or a `tool_choice`.

    A namespace becomes a prefix. A built-in tool has no name, and goes by its type.
    """
    name = named.get("name") or str(named.get("type")).removesuffix("_call")
    if not isinstance(name, str) or (name in ("function", "custom_tool") and "name" not in named):
        raise RequestError("Every function, and every call of one, needs a name.", "tools")
    namespace = named.get("namespace")
    return f"{str(namespace).rstrip('_')}__{name}" if namespace else name


class ToolSet:
    """Collects a request's tools, from its `tools` field and from its items."""

    def __init__(self) -> None:
        self.functions: dict[str, Json] = {}  # chat's form of each tool, by its flat name
        self.declared_tools: dict[str, DeclaredTool] = {}  # by the same names
        self._deferred: set[str] = set()

    @property
    def chat_tools(self) -> list[Json]:
        """The chat request's `tools`. One is deferred only if a search is there to find it."""
        deferred = self._deferred if "tool_search" in self.functions else set()
        return [
            tool | {"defer_loading": True} if name in deferred else tool
            for name, tool in self.functions.items()
        ]

    def add_found(self, tools: Any) -> list[str]:
        """Adds the tools that a search found, and returns their names.

        New tools are deferred. A template that supports this shows them in the search's result, so
        the prompt before that stays the same, and stays in the prefix cache.
        """
        found = ToolSet()
        found.add(tools)
        self._deferred.update(name for name in found.functions if name not in self.functions)
        self.functions |= found.functions
        self.declared_tools |= found.declared_tools
        return list(found.functions)

    def add(self, tools: Any, namespace: str | None = None) -> None:
        """Adds a list of tools, but not hosted ones, which only OpenAI's servers could run."""
        if not isinstance(tools, list):
            raise RequestError("tools must be a list.", "tools")
        for tool in tools:
            match tool:
                case {"type": "namespace", "name": str(name), "tools": inner}:
                    self.add(inner, name)
                case {"type": "function" | "custom" as kind, "name": str(name)}:
                    self._add(DeclaredTool(kind, name, namespace), tool)
                case {"type": "function" | "custom" | "namespace" as kind}:
                    raise RequestError(
                        f"tools: a {kind} tool needs a name beside its type.", "tools"
                    )
                case {"type": "allowed_tools"}:
                    raise RequestError("allowed_tools cannot be one of the tools.", "tool_choice")
                case {"type": str(kind)}:
                    if kind in BUILT_IN_TOOLS and _runs_on_client(tool):
                        self._add(DeclaredTool(kind, kind), tool)
                case _:
                    raise RequestError(
                        f"tools: {short_repr(tool)} is not a tool with a type.", "tools"
                    )

    def _add(self, declared: DeclaredTool, tool: Json) -> None:
        name = flat_name({"name": declared.name, "namespace": declared.namespace})
        function: Json = {"name": name}
        if built_in := BUILT_IN_TOOLS.get(declared.type):
            function |= {"description": built_in.description, "parameters": built_in.parameters}
        for field in ("description", "parameters", "strict"):
            if tool.get(field) is not None:
                function[field] = tool[field]
        if declared.type == "custom":
            function["parameters"] = free_text_parameters(tool.get("format"))
        self.functions[name] = {"type": "function", "function": function}
        self.declared_tools[name] = declared
        if tool.get("defer_loading"):
            self._deferred.add(name)
        else:
            self._deferred.discard(name)


def _runs_on_client(tool: Json) -> bool:
    match tool:
        case {"type": "tool_search"}:
            return bool(tool.get("execution") == "client")
        case {"environment": {"type": kind}}:
            return bool(kind == "local")
    return True
