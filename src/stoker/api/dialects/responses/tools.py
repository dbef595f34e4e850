"""The Responses dialect's kinds of tool, each as a function that any model can call."""

from typing import Any, NamedTuple

from stoker.api.web.http import Json
from stoker.contract.errors import RequestError, short_repr
from stoker.text.chat.tool_lists import free_text_parameters


def _object(required: Json, **optional: Json) -> Json:
    return {"type": "object", "properties": required | optional, "required": [*required]}


_STRING: Json = {"type": "string"}
_STRINGS: Json = {"type": "array", "items": _STRING}
_TIMEOUT: Json = {"type": "integer"}


class BuiltIn(NamedTuple):
    """A tool that OpenAI defines and the client runs. Its call is an item of type `NAME_call`."""

    description: str
    parameters: Json
    field: str  # of the item, which holds the arguments
    defaults: Json  # what the dialect requires there, whatever the model wrote


BUILT_IN = {
    "local_shell": BuiltIn(
        "Runs a program, given as a list of its name and arguments.",
        _object({"command": _STRINGS}, working_directory=_STRING, timeout_ms=_TIMEOUT),
        "action",
        {"type": "exec", "command": [], "env": {}},
    ),
    "shell": BuiltIn(
        "Runs shell commands, one after another.",
        _object({"commands": _STRINGS}, timeout_ms=_TIMEOUT),
        "action",
        {"commands": []},
    ),
    "apply_patch": BuiltIn(
        "Creates, updates or deletes a file. `diff` is in V4A format; deleting needs none.",
        _object(
            {"type": {"enum": ["create_file", "update_file", "delete_file"]}, "path": _STRING},
            diff=_STRING,
        ),
        "operation",
        {"type": "update_file", "path": "", "diff": ""},
    ),
    "tool_search": BuiltIn("Finds more tools.", _object({"query": _STRING}), "arguments", {}),
}


class Origin(NamedTuple):
    type: str  # function, custom, or a key of `BUILT_IN`
    name: str
    namespace: str | None = None


def flat_name(stated: Json) -> str:
    """The one name that the model sees, for a tool, a call or a choice of tool."""
    name = stated.get("name") or str(stated.get("type")).removesuffix("_call")
    if not isinstance(name, str) or (name in ("function", "custom_tool") and "name" not in stated):
        raise RequestError("Every function, and every call of one, needs a name.", "tools")
    namespace = stated.get("namespace")
    return f"{str(namespace).rstrip('_')}__{name}" if namespace else name


class Toolbox:
    def __init__(self) -> None:
        self.functions: dict[str, Json] = {}  # as chat completions takes them
        self.origins: dict[str, Origin] = {}
        self._deferred: set[str] = set()

    @property
    def chat_tools(self) -> list[Json]:
        """A tool is deferred only if the client has a search that could find it."""
        deferred = self._deferred if "tool_search" in self.functions else set()
        return [
            tool | {"defer_loading": True} if name in deferred else tool
            for name, tool in self.functions.items()
        ]

    def add_found(self, tools: Any) -> list[str]:
        """Adds what a search found, and returns the names.

        New tools are deferred. A template that can then shows them in the search's result, and the
        prompt before that stays the same.
        """
        found = Toolbox()
        found.add(tools)
        self._deferred.update(name for name in found.functions if name not in self.functions)
        self.functions |= found.functions
        self.origins |= found.origins
        return list(found.functions)

    def add(self, tools: Any, namespace: str | None = None) -> None:
        """Leaves out hosted tools, which only OpenAI's servers could run."""
        if not isinstance(tools, list):
            raise RequestError("tools must be a list.", "tools")
        for tool in tools:
            match tool:
                case {"type": "namespace", "name": str(name), "tools": inner}:
                    self.add(inner, name)
                case {"type": "function" | "custom" as kind, "name": str(name)}:
                    self._add(Origin(kind, name, namespace), tool)
                case {"type": "function" | "custom" | "namespace" as kind}:
                    raise RequestError(
                        f"tools: a {kind} tool needs a name beside its type.", "tools"
                    )
                case {"type": "allowed_tools"}:
                    raise RequestError("allowed_tools cannot be one of the tools.", "tool_choice")
                case {"type": str(kind)}:
                    if kind in BUILT_IN and _runs_on_client(tool):
                        self._add(Origin(kind, kind), tool)
                case _:
                    raise RequestError(
                        f"tools: {short_repr(tool)} is not a tool with a type.", "tools"
                    )

    def _add(self, origin: Origin, tool: Json) -> None:
        name = flat_name({"name": origin.name, "namespace": origin.namespace})
        function: Json = {"name": name}
        if built_in := BUILT_IN.get(origin.type):
            function |= {"description": built_in.description, "parameters": built_in.parameters}
        for field in ("description", "parameters", "strict"):
            function |= {field: tool[field]} if tool.get(field) is not None else {}
        if origin.type == "custom":
            function["parameters"] = free_text_parameters(tool.get("format"))
        self.functions[name] = {"type": "function", "function": function}
        self.origins[name] = origin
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
