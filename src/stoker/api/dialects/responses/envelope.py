"""A response before it has output. It repeats the request, with every default filled in.

The Open Responses schema requires most of these fields, even where they are null.
"""

import time

from stoker.api.dialects.responses.request import ResponsesRequest
from stoker.api.web.http import Json
from stoker.contract.params import SamplingParams

_REPEATED = (
    "background",
    "instructions",
    "max_output_tokens",
    "max_tool_calls",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "store",
    "top_logprobs",
    "truncation",
)
_LABELS = ("prompt_cache_key", "safety_identifier")  # text in a reply, though sent as a number
_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")


def envelope(
    key: str, model: str, fields: Json, body: ResponsesRequest, params: SamplingParams
) -> Json:
    """`fields` is the request as it came, and `body` the same after checking."""
    reasoning = fields.get("reasoning")
    if reasoning is not None:
        reasoning = {"effort": None, "summary": None} | reasoning
    tool_choice = body.tool_choice
    if isinstance(tool_choice, dict) and tool_choice.get("type") == "allowed_tools":
        tool_choice = tool_choice | {"mode": tool_choice.get("mode") or "auto"}
    return {
        "id": f"resp_{key}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "queued" if body.background else "in_progress",
        "output": [],
        **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
        **{name: getattr(body, name) for name in _REPEATED},
        **{name: str(fields[name]) if name in fields else None for name in _LABELS},
        **{name: getattr(params, name) for name in _SAMPLING},
        "service_tier": "default",
        "tools": list(map(_tool, body.tools)),
        "tool_choice": tool_choice,
        "reasoning": reasoning,
        "text": _text(fields.get("text", {})),
    }


def _tool(tool: Json) -> Json:
    if tool.get("type") != "function":
        return tool
    return tool | {name: tool.get(name) for name in ("description", "parameters", "strict")}


def _text(stated: Json) -> Json:
    text = {name: value for name, value in stated.items() if value is not None}
    wanted = text.get("format") or {"type": "text"}
    if wanted.get("type") == "json_schema":
        wanted = wanted | {
            "name": wanted.get("name") or "response",
            "description": wanted.get("description"),
            "strict": bool(wanted.get("strict")),
        }
    return text | {"format": wanted}
