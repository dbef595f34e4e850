"""Lists what a program can see of Stoker: flags, Python names, routes, reply fields and metrics."""

import importlib
import inspect
import json
import re

import stoker
from stoker.__main__ import COMMANDS
from stoker.args.parser import Parser
from stoker.contract.settings import Settings

TALK = [{"role": "user", "content": "Hello"}]
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {}}}
CONFIG_FILE = """\
model: owner/model
served_model_name: [a, b]
max-model-len: 4k
kv-cache-memory-bytes: 1G
enable-prefix-caching: false
hf-overrides: {rope_scaling: {rope_type: yarn, factor: 2}}
speculative-config: '{"method": "ngram", "num_speculative_tokens": 3}'
allowed-origins: ["http://page.example"]
trust-remote-code: true
"""


def command_parser(name):
    parser = Parser(prog=f"stoker {name}")
    importlib.import_module(COMMANDS[name][0]).add_arguments(parser)
    return parser


def flags():
    """For each command, its flags with the number of values and the choices that each takes."""
    return {
        f"stoker {name}": [
            f"{flag} {action.nargs or ''} {choice}".strip()
            for flag, action in command_parser(name)._option_string_actions.items()
            for choice in action.choices or [""]
        ]
        for name in COMMANDS
    }


def config_values(folder):
    """What a --config file sets, and the defaults beside it. Notepad may save it in these ways."""
    values = {}
    for encoding in ("utf-8-sig", "utf-16"):
        path = folder / "flags.yaml"
        path.write_text(CONFIG_FILE, encoding, newline="\r\n")
        parsed = vars(command_parser("serve").parse_args(["--config", str(path)]))
        values[f"--config in {encoding}"] = [
            f"{name}={value!r}"
            for name, value in parsed.items()
            if value is not None and name not in ("config", "origins")
        ]
    return values


def parameters(function):
    """Each with its default, and with its place if it may be given by position."""
    return [
        f"{place if each.kind is each.POSITIONAL_OR_KEYWORD else '*'} {name}"
        + ("" if each.default is each.empty else f"={each.default!r}")
        for place, (name, each) in enumerate(inspect.signature(function).parameters.items())
    ]


def python_names(llm):
    params = stoker.SamplingParams(max_tokens=1, logprobs=1, prompt_logprobs=1)
    (result,) = llm.generate("ab", params, use_tqdm=False)
    objects = {
        "LLM": llm,
        "SamplingParams": params,
        "RequestOutput": result,
        "CompletionOutput": result.outputs[0],
        "Logprob": next(iter(result.outputs[0].logprobs[0].values())),
    }
    return {
        "stoker": stoker.__all__,
        **{name: [n for n in dir(each) if n[0] != "_"] for name, each in objects.items()},
        "LLM()": [*parameters(stoker.LLM), *Settings.__struct_fields__],
        "LLM.generate()": parameters(llm.generate),
        "LLM.chat()": parameters(llm.chat),
        "SamplingParams()": parameters(stoker.SamplingParams),
    }


def fields(value, path=""):
    """Every leaf of a JSON value, with its type. An object's `type` is part of the path."""
    if isinstance(value, list):
        return {field for each in value for field in fields(each, f"{path}[]")} or {f"{path}[]"}
    if not isinstance(value, dict):
        kind = "number" if type(value) in (int, float) else type(value).__name__
        return {f"{path}: {kind}"}
    if value.get("type") not in (None, "function"):  # only a streamed call's first part has that
        path += f"<{value['type']}>"
    return {field for key, each in value.items() for field in fields(each, f"{path}.{key}")}


def reply_fields(reply):
    if reply.headers.get("content-type", "").startswith("text/event-stream"):
        events = re.findall(r"^data: (\{.*)$", reply.text, re.MULTILINE)
        found = {field for event in events for field in fields(json.loads(event))}
        # Which nulls a stream has depends on how many tokens each event happens to carry.
        found = {field for field in found if not field.endswith("NoneType")}
    else:
        found = fields(reply.json()) if reply.content else set()
    return [f"status {reply.status_code}", *found]


def streamable_requests(says):
    calls, thought = says["calls"] | {"model": "m"}, says["thought"]
    scored = {"prompt_logprobs": 1, "return_token_ids": True}
    usage = {"stream_options": {"include_usage": True}}
    chat_tools = [{"type": "function", "function": WEATHER}]
    message_tools = [{"name": "weather", "input_schema": WEATHER["parameters"]}]
    return {
        "/v1/chat/completions": {"messages": TALK, "tools": chat_tools, "logprobs": True}
        | {"top_logprobs": 1, **calls, **scored, **usage},
        "/v1/completions": {"prompt": "ab", "logprobs": 1, "max_tokens": 3}
        | {**thought, **scored, **usage},
        "/v1/responses": {"input": "Hello", "tools": [{"type": "function"} | WEATHER], **calls},
        "/v1/messages": {"messages": TALK, "tools": message_tools, "max_tokens": 99, **calls},
        "/inference/v1/generate": {"token_ids": [72], "sampling_params": {"logprobs": 1} | thought},
    }


def replies(server):
    """`server` runs the model of `scripted.py`."""
    made = {"choices": [{"index": 0, "token_ids": [72, 105], "finish_reason": "length"}]}
    ask = {"messages": TALK, "max_tokens": 2}
    bodies = streamable_requests(server.says)
    found = {
        f"{path}, streamed": server.http.post(path, json=body | {"stream": True})
        for path, body in bodies.items()
    }
    bodies |= {
        "/v1/chat/completions/batch": {"messages": [TALK]} | server.says["plain"],
        "/v1/chat/completions/render": ask,
        "/v1/chat/completions/derender": {"generate_response": made, "chat_request": ask},
        "/v1/completions/render": {"prompt": "ab"},
        "/v1/completions/derender": {"generate_responses": [made]},
        "/v1/messages/count_tokens": {"messages": TALK},
        "/tokenize": {"prompt": "ab", "return_token_strs": True},
        "/detokenize": {"tokens": [72]},
        "/generative_scoring": {"query": "a", "items": ["b"], "label_token_ids": [89, 78]},
        "/invocations": ask | server.says["plain"],
        "/is_scaling_elastic_ep": {},
    }
    found |= {path: server.http.post(path, json=body) for path, body in bodies.items()}
    for path in ("/v1/chat/completions", "/v1/responses", "/v1/messages"):
        found[f"{path}, refused"] = server.http.post(path, json=bodies[path] | {"top_p": 2})
    for path in ("/v1/models", "/version", "/load", "/health", "/absent"):
        found[path] = server.http.get(path)
    stored = f"/v1/responses/{found['/v1/responses'].json()['id']}"
    found["DELETE /v1/responses"] = server.http.delete(stored)
    return {name: reply_fields(reply) for name, reply in found.items()}


def routes(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    return {"routes": [f"{method} {path}" for path, methods in paths.items() for method in methods]}


def metrics(server):
    """Each metric's type, labels and buckets."""
    found = {}
    text = server.http.get("/metrics").text
    family = r"(?m)^# TYPE ((?:vllm|stoker|http)\S+) (\w+)\n((?:\w.*\n)*)"
    for name, kind, samples in re.findall(family, text):
        labels = re.findall(r'(le="[^"]*"|\w+(?==))', samples)
        found[name] = [kind, *labels]
    return found
