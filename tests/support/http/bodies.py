"""The same question and the same tools, as each of the three chat dialects spells them."""

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
TALK = [{"role": "user", "content": "Go on."}]
WEATHER = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}, "days": {"const": 3}}}
FUNCTIONS = [{"name": "weather", "parameters": WEATHER}, {"name": "now", "parameters": {}}]
ASK = {
    CHAT: {"messages": TALK},
    RESPONSES: {"input": TALK},
    MESSAGES: {"messages": TALK, "max_tokens": 300},
}
TOOLS = {
    CHAT: [{"type": "function", "function": each} for each in FUNCTIONS],
    RESPONSES: [{"type": "function", "strict": False, **each} for each in FUNCTIONS],
    MESSAGES: [{"name": each["name"], "input_schema": each["parameters"]} for each in FUNCTIONS],
}


def without_ids(value):
    if isinstance(value, list):
        return list(map(without_ids, value))
    if isinstance(value, dict):
        return {k: without_ids(v) for k, v in value.items() if k not in ("id", "call_id")}
    return value


CODEX_TOOLS = [
    {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
    },
    {
        "type": "namespace",
        "name": "files",
        "description": "",
        "tools": [{"type": "function", "name": "read"}],
    },
    {"type": "local_shell"},
    {"type": "web_search"},
]
