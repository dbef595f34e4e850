"""Random valid conversations, as each dialect sends them and as transformers takes them.

Every text holds a word of its own, such as `w17x`, so that a test can look for it in a prompt.
"""

import itertools
import json
import random
import re
from types import SimpleNamespace
from typing import NamedTuple

from stoker.api.dialects.anthropic import request as anthropic
from stoker.api.dialects.responses import request as responses
from stoker.api.generate.chat_request import render
from stoker.api.generate.schema import Conversation
from stoker.api.web.http import convert
from support.http.bodies import CHAT, MESSAGES, RESPONSES

DIALECTS = (CHAT, RESPONSES, MESSAGES)
WORD = re.compile(r"w\d+x")


def _object(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


# The first two have all that any template takes for granted. The rest are as Pydantic and Zod
# write them, or leave out what is optional.
FUNCTIONS = [
    {
        "name": "read_file",
        "description": "Reads a <file>, é.",
        "parameters": _object("path", path={"type": "string", "description": "Where it is."}),
    },
    {
        "name": "add",
        "description": "Adds.",
        "parameters": _object(
            a={"type": "integer", "description": "One."},
            b={"type": "number", "description": "Another."},
        ),
    },
    {"name": "now", "parameters": {"type": "object"}},
    {"name": "ping", "description": "", "parameters": {}},
    {
        "name": "mcp__db__query",
        "description": "Asks.",
        "parameters": _object(
            limit={"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
            order={"enum": ["up", 1, None]},
            tags={"type": ["array", "null"], "items": {"type": "string"}},
            rows={"type": "array", "items": {"$ref": "#/$defs/Row"}},
            items={"type": "array"},
            anything=True,
        )
        | {"$defs": {"Row": _object("type", type={"const": "row"})}, "additionalProperties": False},
    },
]
_DECORATIONS = ("{}", "{}", "{}", " {} \n", 'A "{}", é 🙂', "{}\n\n{{{{ x }}}} <b>&\\")
_VALUES = (1, 2.5, True, None, [], ["a", {"b": None}], {"items": {"type": "x"}}, "", "a\nb")


class Talk(NamedTuple):
    messages: list  # Arguments are mappings, and reasoning is under `reasoning_content`.
    functions: list
    effort: str | None

    @property
    def tools(self):
        return [{"type": "function", "function": each} for each in self.functions]


class _Writer:
    def __init__(self, seed, dialect):
        self.random, self.dialect = random.Random(f"{seed} {dialect}"), dialect
        self.numbers = itertools.count()
        self.messages = []
        # Many templates take neither, and then transformers has no prompt to compare with.
        self.with_parts, self.with_long_ids = self.chance(0.25), self.chance(0.3)

    def chance(self, probability):
        return self.random.random() < probability

    def text(self):
        return self.random.choice(_DECORATIONS).format(f"w{next(self.numbers)}x")

    def content(self):
        if self.with_parts and self.chance(0.5):
            return [{"type": "text", "text": self.text()} for _ in range(2)]
        return "" if self.chance(0.05) else self.text()

    def instruct(self):
        if self.dialect == MESSAGES:
            self.messages.append({"role": "system", "content": self.text()})
        else:
            role = "developer" if self.chance(0.3) else "system"
            self.messages.append({"role": role, "content": self.content()})

    def ask(self):
        self.messages.append({"role": "user", "content": self.content()})

    def answer(self, **more):
        thought = {"reasoning_content": "I think so."} if self.chance(0.3) else {}
        self.messages.append({"role": "assistant", "content": self.content()} | thought | more)

    def use_tools(self):
        calls = [self.call() for _ in range(self.random.choice([1, 1, 2, 3]))]
        self.answer(tool_calls=calls, **({"content": ""} if self.chance(0.6) else {}))
        for call in self.random.sample(calls, len(calls)) if self.chance(0.2) else calls:
            result = {"role": "tool", "tool_call_id": call["id"], "content": self.content()}
            self.messages.append(result)

    def call(self):
        number = next(self.numbers)
        arguments = {"path": self.text(), "items": self.random.choice(_VALUES)}
        function = {
            "name": self.random.choice(FUNCTIONS)["name"],
            "arguments": dict(list(arguments.items())[: self.random.randrange(3)]),
        }
        call_id = f"call_{number:024}" if self.with_long_ids else f"c{number:08}"
        return {"id": call_id, "type": "function", "function": function}


def random_talk(seed, dialect):
    """Half of them are orderly, as most templates want. The others have turns in any order."""
    writer = _Writer(seed, dialect)
    pick, with_calls = writer.random, writer.chance(0.7)
    if writer.chance(0.5):
        steps = [writer.instruct] if writer.chance(0.5) else []
        for _ in range(pick.randint(1, 3)):
            rounds = pick.randrange(3) if with_calls else 0
            steps += [writer.ask, *[writer.use_tools] * rounds, writer.answer]
        steps.pop()
    else:
        kinds = [writer.instruct, writer.ask, writer.ask, writer.answer]
        steps = pick.choices(kinds + [writer.use_tools] * (2 * with_calls), k=pick.randint(1, 7))
    for step in steps:
        step()
    offered = FUNCTIONS[: pick.choice([1, 2, 2, len(FUNCTIONS)])]
    effort = pick.choice(["low", "medium", "high", "xhigh"]) if writer.chance(0.15) else None
    return Talk(
        writer.messages, offered if writer.chance(0.8 if with_calls else 0.2) else [], effort
    )


def body(talk, dialect):
    """The request that sends the conversation."""
    fields = {CHAT: _chat, RESPONSES: _responses, MESSAGES: _messages}[dialect](talk)
    return json.loads(json.dumps({name: value for name, value in fields.items() if value}))


def _chat(talk):
    messages = json.loads(json.dumps(talk.messages))
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            message["content"] = message["content"] or None
    fields = {"messages": messages, "tools": talk.tools, "max_tokens": 1}
    return fields | {"reasoning_effort": talk.effort}


def _responses(talk):
    items, previous_role = [], None
    for message in talk.messages:
        role, content = message["role"], message["content"]
        if isinstance(content, list):
            kind = "output_text" if role == "assistant" else "input_text"
            content = [part | {"type": kind} for part in content]
        if thought := message.get("reasoning_content"):
            parts = [{"type": "reasoning_text", "text": thought}]
            items.append({"type": "reasoning", "summary": [], "content": parts})
        if role == "tool":
            result = {"call_id": message["tool_call_id"], "output": content}
            items.append({"type": "function_call_output"} | result)
        elif content or "tool_calls" not in message or previous_role == "assistant":
            items.append({"type": "message", "role": role, "content": content})
        for call in message.get("tool_calls", ()):
            function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
            items.append({"type": "function_call", "call_id": call["id"]} | function)
        previous_role = role
    return {
        "input": items,
        "tools": [{"type": "function"} | each for each in talk.functions],
        "reasoning": talk.effort and {"effort": talk.effort},
        "max_output_tokens": 1,
    }


def _messages(talk):
    turns, previous_role = [], None
    for message in talk.messages:
        role, content = message["role"], message["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if role == "tool":
            blocks = [
                {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": content}
            ]
        elif role == "assistant":
            blocks = _assistant_blocks(message, blocks if content else [])
        if previous_role == "tool" and role in ("tool", "user"):
            turns[-1]["content"] += blocks
        else:
            turns.append({"role": "user" if role == "tool" else role, "content": list(blocks)})
        previous_role = role
    has_system = len(turns) > 1 and turns[0]["role"] == "system"
    return {
        "system": turns.pop(0)["content"] if has_system else None,
        "messages": turns,
        "tools": [
            {
                "input_schema" if name == "parameters" else name: value
                for name, value in each.items()
            }
            for each in talk.functions
        ],
        "output_config": talk.effort and {"effort": talk.effort},
        "max_tokens": 1,
    }


def _assistant_blocks(message, texts):
    thought = message.get("reasoning_content")
    thoughts = [{"type": "thinking", "thinking": thought, "signature": "a"}] if thought else []
    calls = [
        {
            "type": "tool_use",
            "id": call["id"],
            "name": call["function"]["name"],
            "input": call["function"]["arguments"],
        }
        for call in message.get("tool_calls", ())
    ]
    return thoughts + texts + calls


def prompt_text(template, dialect, fields):
    """The prompt that a server with this `ChatTemplate` makes of a request."""
    if dialect == MESSAGES:
        fields = anthropic.chat_fields(fields, model_reasons=False, counting=True)
    elif dialect == RESPONSES:
        request = convert(fields, responses.ResponsesRequest)
        fields, _ = responses.chat_fields(fields, request, request.items)
    unlimited = SimpleNamespace(
        check_characters=lambda characters: None, check_messages=lambda count: None
    )
    service = SimpleNamespace(engine=SimpleNamespace(template=template, prompt_checker=unlimited))
    return render(service, convert(fields, Conversation)).text
