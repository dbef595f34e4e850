"""Builds a response object without output. It repeats the request, with every default filled in.

The Open Responses schema requires most of these fields, even where they are null.
"""

import time

from stoker.api.dialects.responses.request import ResponsesRequest
from stoker.api.web.http import Json, without_nulls
from stoker.contract.params import SamplingParams

_FIELDS_FROM_BODY = (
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
# A reply has these as text, even if the client sent a number.
_LABEL_FIELDS = ("prompt_cache_key", "safety_identifier")
_FIELDS_FROM_PARAMS = ("temperature", "top_p", "presence_penalty", "frequency_penalty")


def empty_response(
    fields: Json, body: ResponsesRequest, *, key: str, model: str, params: SamplingParams
) -> Json:
    """Returns the response. `fields` is the request as it came, and `body` is its struct."""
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
        "completed_at": None,
        "error": None,
        "incomplete_details": None,
        "usage": None,
        **{name: getattr(body, name) for name in _FIELDS_FROM_BODY},
        **{name: str(fields[name]) if name in fields else None for name in _LABEL_FIELDS},
        **{name: getattr(params, name) for name in _FIELDS_FROM_PARAMS},
        "service_tier": "default",
        "tools": [_echo_tool(tool) for tool in body.tools],
        "tool_choice": tool_choice,
        "reasoning": reasoning,
        "text": _echo_text_config(fields.get("text", {})),
    }


def _echo_tool(tool: Json) -> Json:
    if tool.get("type") != "function":
        return tool
    return tool | {name: tool.get(name) for name in ("description", "parameters", "strict")}


def _echo_text_config(config: Json) -> Json:
    text = without_nulls(config)
    text_format = text.get("format") or {"type": "text"}
    if text_format.get("type") == "json_schema":
        text_format = text_format | {
            "name": text_format.get("name") or "response",
            "description": text_format.get("description"),
            "strict": bool(text_format.get("strict")),
        }
    return text | {"format": text_format}
