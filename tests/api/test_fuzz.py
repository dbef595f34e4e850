"""No body, however odd, gets a 500 or no answer. The server's model refuses images unfetched."""

import copy
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from support.http.bodies import ASK, CHAT, CODEX_TOOLS, MESSAGES, RESPONSES, TALK, TOOLS
from support.http.server import serve

ODD = [None, True, 0, -1, 3, 1.5, 2**64, 10**30, "", " ", "a", "\ud83d", "\0", "#", "²", "required"]
ODD += [[], {}, [None], [[]], [{}], ["a"], [1], {"a": None}, {"type": {}}, {"type": "text"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "null"}]},
        "b": {"$ref": "#/$defs/b"},
        "c": {"type": "array", "items": {"const": "x"}, "format": "date"},
    },
    "required": ["a"],
    "$defs": {"b": {"type": "string", "enum": ["x"]}},
}
CALL = {"id": "a", "type": "function", "function": {"name": "now", "arguments": "{}"}}
SCORES = {
    "content": [{"token_id": 1, "logprob": 0, "top_logprobs": [{"token_id": 2, "logprob": 0}]}]
}
MADE = {
    "request_id": "a",
    "choices": [
        {
            "index": 0,
            "token_ids": [1],
            "finish_reason": "stop",
            "stop_reason": "a",
            "logprobs": SCORES,
        }
    ],
    "prompt_logprobs": [None, {"98": {"logprob": -1, "rank": 1}}],
    "usage": {"prompt_tokens_details": {"cached_tokens": 1}},
}
SAMPLING = {"max_tokens": 4, "n": 1, "stop": ["x"], "bad_words": ["b"], "logprob_token_ids": [1]}
SAMPLING |= {"logit_bias": {"1": 1}, "min_tokens": 1, "thinking_token_budget": 2, "seed": 1}
STRUCTURE = {"begin": "<a>", "schema": SCHEMA, "end": "b"}
TOOL_CHANGES = [
    {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "b"}}},
    {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "a"}},
]
SEEDS = [
    (
        CHAT,
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "a"}]},
                {"role": "assistant", "content": "a", "reasoning": "a", "tool_calls": [CALL]},
                {"role": "tool", "tool_call_id": "a", "content": "a"},
                {"role": "developer", "content": "a"},
            ],
            "tools": [
                {
                    "type": "function",
                    "function": {"name": "now", "parameters": SCHEMA, "strict": True},
                }
            ],
            "tool_choice": {
                "allowed_tools": {"mode": "required", "tools": [{"function": {"name": "now"}}]}
            },
            "continue_final_message": False,
            "echo": True,
            **SAMPLING,
        },
    ),
    (
        CHAT,
        ASK[CHAT]
        | SAMPLING
        | {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
        | {"tools": TOOLS[CHAT], "chat_template_kwargs": {"enable_thinking": True}},
    ),
    (CHAT + "/batch", {"messages": [TALK, TALK], "echo": True, "max_tokens": 2}),
    (
        "/v1/completions",
        {"prompt": ["ab"], "echo": True, "logprobs": 1, **SAMPLING}
        | {
            "structured_outputs": {"structural_tag": {"structures": [STRUCTURE], "triggers": ["<"]}}
        },
    ),
    (
        RESPONSES,
        {
            "input": [
                {
                    "type": "message",
                    "role": "user",
                    "content": [{"type": "input_text", "text": "a"}],
                },
                {"type": "reasoning", "summary": [{"text": "a"}], "content": [{"text": "a"}]},
                {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "a"},
                {"type": "local_shell_call", "call_id": "b", "action": {"command": ["a"]}},
                {"type": "function_call_output", "call_id": "a", "output": "a"},
                {"type": "tool_search_output", "tools": TOOLS[RESPONSES]},
            ],
            "tools": CODEX_TOOLS,
            "tool_choice": {"type": "function", "name": "read", "namespace": "files"},
            "text": {"format": {"type": "text"}},
            "reasoning": {"effort": "low"},
            "previous_response_id": None,
            "background": False,
            "max_output_tokens": 4,
        },
    ),
    (
        MESSAGES,
        {
            "system": [{"type": "text", "text": "a"}],
            "messages": [
                *TALK,
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": "a"},
                        {"type": "tool_use", "id": "a", "name": "now", "input": {"a": 1}},
                    ],
                },
                {
                    "role": "user",
                    "content": [
                        {
                            "type": "tool_result",
                            "tool_use_id": "a",
                            "content": [{"type": "text", "text": "a"}],
                        }
                    ],
                },
                {"role": "system", "content": "a"},
                {"role": "assistant", "content": [{"type": "text", "text": "a"}]},
            ],
            "tools": TOOLS[MESSAGES],
            "tool_choice": {"type": "tool", "name": "now"},
            "thinking": {"type": "enabled", "budget_tokens": 2},
            "output_config": {"format": {"type": "json_schema", "schema": {}}},
            "max_tokens": 4,
        },
    ),
    (
        "/tokenize",
        {
            "messages": [
                {"role": "assistant", "tool_calls": [{"custom": {"name": "a", "input": "a"}}]},
                {"role": "tool", "content": [{"type": "tool_reference", "name": "a"}]},
            ],
            "tools": [{"type": "custom", "custom": {"name": "a"}, "defer_loading": True}],
        },
    ),
    (
        RESPONSES + "/input_tokens",
        {
            "input": [
                {"type": "function_call", "name": "a", "arguments": "{}"},
                {"role": "assistant", "content": "a"},
                {"role": "assistant", "content": [{"type": "output_text", "text": "a"}]},
            ],
            "tools": [{"type": "tool_search", "execution": "client"}],
            "tool_choice": {"type": "allowed_tools", "tools": [{"type": "custom", "name": "a"}]},
        },
    ),
    (
        MESSAGES + "/count_tokens",
        {
            "messages": [{"role": "system", "content": TOOL_CHANGES}],
            "tools": [{"name": "a", "defer_loading": True}],
        },
    ),
    (
        "/inference/v1/generate",
        {
            "token_ids": [1],
            "sampling_params": SAMPLING | {"logprobs": 1},
            "reasoning_stage": "thinking",
        },
    ),
    (
        CHAT + "/derender",
        {
            "generate_response": MADE,
            "chat_request": ASK[CHAT] | {"logprobs": True, "echo": True, "n": 1},
        },
    ),
    (
        CHAT + "/derender",
        {
            "stream": True,
            "generate_chunk": MADE,
            "stream_state": {"token_ids": {"0": [1]}},
            "chat_request": ASK[CHAT],
        },
    ),
    (
        "/v1/completions/derender",
        {"generate_responses": [MADE], "prompt_tokens": [2], "prompt_token_ids": [[97, 98]]}
        | {"completion_request": {"prompt": "ab", "echo": True, "logprobs": 1}},
    ),
    ("/generative_scoring", {"query": "a", "items": ["b", [1]], "label_token_ids": [1, 2]}),
]


@pytest.fixture(scope="module")
def fuzzed(scripted):
    flags = ["--tool-call-parser", "glm47", "--max-model-len", "2048"]
    flags += ["--override-generation-config.max_new_tokens", "8", "--disable-uvicorn-access-log"]
    flags += ["--allowed-media-domains", "images.invalid"]  # so no generated URL is fetched
    with serve(scripted.folder, *flags) as running:
        yield running
        assert running.http.get("/health").status_code == 200
        assert "Traceback" not in running.log, running.log[running.log.find("Traceback") :][:6000]


def places(value):
    """The path to everything within a JSON value."""
    children = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    )
    for key, child in children:
        yield (key,)
        yield from ((key, *path) for path in places(child))


@pytest.mark.parametrize("tries", [2, pytest.param(len(ODD), marks=pytest.mark.full)])
@pytest.mark.parametrize("path, seed", SEEDS, ids=[path for path, _ in SEEDS])
def test_an_odd_value_anywhere_in_a_sound_body(fuzzed, path, seed, tries):
    fuzzed.post(path, **seed)
    choose, failures = random.Random(0), []
    for *way, key in places(seed):
        for odd in choose.sample(ODD, tries):
            body = holder = json.loads(json.dumps({"stream": choose.random() < 0.3} | seed))
            for step in way:
                holder = holder[step]
            holder[key] = copy.deepcopy(odd)
            reply = fuzzed.http.post(path, content=json.dumps(body))
            if reply.status_code >= 500:
                failures.append((way, key, odd))
    assert not failures


@pytest.mark.parametrize("examples", [3, pytest.param(100, marks=pytest.mark.full)])
def test_schemathesis_finds_no_500_and_no_hang(fuzzed, tmp_path, examples):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{fuzzed.url}/openapi.json"]
    command += ["--seed", "1", "--max-examples", str(examples), "--checks", "not_a_server_error"]
    command += ["--request-timeout", "60", "--suppress-health-check", "all", "--no-color"]
    command += ["--phases", "examples,fuzzing" + (",coverage" if examples > 3 else "")]
    environment = os.environ | {"NO_PROXY": "127.0.0.1"}
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)
    print(done.stdout[-1500:])
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr
