"""The completions and chat routes, through a real server."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from support.checkpoints.editing import copy_model, edit_json
from support.checkpoints.tiny import END, VOCABULARY
from support.http.server import serve

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
TALK = [{"role": "user", "content": "hi"}]
ROUTES = {COMPLETIONS: {"prompt": "hi"}, CHAT: {"messages": TALK}}
LETTERS = {"allowed_token_ids": list(b"abc "), "seed": 3, "temperature": 9}


def text_of(choice):
    return (
        choice["text"]
        if "text" in choice
        else choice.get("message", choice.get("delta"))["content"]
    )


def joined(events, index=0):
    return "".join(text_of(c) for event in events for c in event["choices"] if c["index"] == index)


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("more", [{}, {"stop": ["ab", "c c"]}, {"echo": True}])
def test_streams_add_up_to_whole_replies(server, path, more):
    body = ROUTES[path] | LETTERS | more | {"n": 3, "max_tokens": 30, "return_token_ids": True}
    whole = server.post(path, **body)
    *events, last = server.events(path, **body, stream_options={"include_usage": True})
    for index, choice in enumerate(whole["choices"]):
        parts = [c for event in events for c in event["choices"] if c["index"] == index]
        assert joined(events, index) == text_of(choice)
        assert [t for part in parts for t in part.get("token_ids") or []] == choice["token_ids"]
        assert [p["finish_reason"] for p in parts if p["finish_reason"]] == [
            choice["finish_reason"]
        ]
        assert parts[-1]["stop_reason"] == choice["stop_reason"]
    assert any(c["finish_reason"] == "stop" for c in whole["choices"]) == ("stop" in more)
    assert last["choices"] == []
    assert last["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    assert whole["usage"]["completion_tokens"] == sum(len(c["token_ids"]) for c in whole["choices"])


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("character", ["🙂", "한"])
def test_a_character_split_across_tokens_arrives_whole(server, path, character):
    # Falling biases and a repetition penalty make the model spell the character's bytes in order.
    data = list(character.encode())
    body = ROUTES[path] | {"temperature": 0, "repetition_penalty": 100}
    body["logit_bias"] = {byte: 100 - 20 * place for place, byte in enumerate(data)}
    for count, want in ((len(data), character), (len(data) - 1, "")):
        assert text_of(server.post(path, **body, max_tokens=count)["choices"][0]) == want
        assert joined(server.events(path, **body, max_tokens=count)) == want


def test_replies_fit_the_sdks_types(server):
    body = {"messages": TALK, "max_tokens": 4, "logprobs": True, "top_logprobs": 2, **LETTERS}
    reply = ChatCompletion.model_validate(server.post(CHAT, **body), strict=True)
    chunks = [
        ChatCompletionChunk.model_validate(e, strict=True) for e in server.events(CHAT, **body)
    ]
    entries = [e for chunk in chunks[1:] for e in chunk.choices[0].logprobs.content]
    assert entries == reply.choices[0].logprobs.content
    assert [len(entry.top_logprobs) for entry in entries] == [2] * 4


@pytest.mark.parametrize("prompt", ["héllo", list("héllo".encode())])
def test_echo_scores_the_prompt_and_keeps_it_beside_token_ids(server, prompt):
    body = {"prompt": prompt, "echo": True, "logprobs": 1, "return_token_ids": True, **LETTERS}
    bare = server.post(COMPLETIONS, **body, max_tokens=0)
    assert (bare["choices"][0]["text"], bare["usage"]["completion_tokens"]) == ("héllo", 0)
    (choice,) = server.post(COMPLETIONS, **body, max_tokens=2)["choices"]
    assert choice["text"] == "héllo" + bytes(choice["token_ids"]).decode()
    assert choice["logprobs"]["text_offset"] == [0, 1, 1, 2, 3, 4, 5, 6]
    assert (
        choice["logprobs"]["token_logprobs"][:6] == bare["choices"][0]["logprobs"]["token_logprobs"]
    )
    events = server.events(COMPLETIONS, **body, max_tokens=2)
    for name, want in choice["logprobs"].items():
        assert [item for e in events for item in e["choices"][0]["logprobs"][name]] == want


def test_cached_tokens_and_salts(server):
    def cached(**more):
        usage = server.post(COMPLETIONS, prompt="cache me " * 8, max_tokens=1, **more)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    hits = server.metric("prefix_cache_hits_total")
    assert [cached(), cached(), cached(cache_salt="x"), cached(cache_salt="x")] == [0, 64, 0, 64]
    assert server.metric("prefix_cache_hits_total") == hits + 128


REFUSED = [
    ("logit_bias", {str(VOCABULARY): 1}),
    ("logit_bias", {"-3": 1}),
    ("logit_bias", {"cat": 1}),
    ("logit_bias", {"1": float("inf")}),
    ("allowed_token_ids", [VOCABULARY]),
    ("allowed_token_ids", [-3]),
    ("allowed_token_ids", []),
    ("stop_token_ids", [VOCABULARY]),
    ("stop_token_ids", [10**30]),
    ("seed", 10**25),
    ("top_k", 0.3),
    ("top_k", -2),
    ("top_k", 10**25),
    ("temperature", float("nan")),
    ("temperature", float("inf")),
    ("temperature", 10**400),
    ("temperature", "hot"),
    ("top_p", 0),
    ("min_p", 1.5),
    ("repetition_penalty", 1e-300),
    ("frequency_penalty", 3),
    ("max_tokens", -1),
    ("max_tokens", True),
    ("n", 0),
    ("n", 5_000_000),
    ("prompt_logprobs", 21),
    ("stop", ""),
    ("stop", [1]),
    ("truncate_prompt_tokens", -2),
    ("response_format", {"type": "yaml"}),
    ("guided_regex", "(ab"),
    ("logprob_token_ids", [VOCABULARY]),
    ("bad_words", [""]),
    ("thinking_token_budget", 5),
    ("use_beam_search", True),
    ("priority", "high"),
]


@pytest.mark.parametrize("name, value", REFUSED, ids=lambda value: str(value)[:20])
def test_a_bad_field_is_named_before_any_stream_opens(server, name, value):
    for path, body in ROUTES.items():
        for stream in (False, True):
            content = json.dumps(body | {"min_tokens": 2, "stream": stream, name: value})
            reply = server.http.post(path, content=content)
            error = reply.json()["error"]
            assert (reply.status_code, error["code"], error["param"]) == (400, 400, name)
            assert name in error["message"] and len(error["message"]) < 300


@pytest.mark.parametrize(
    "path, body, cause",
    [
        (COMPLETIONS, {"prompt": ""}, "no tokens"),
        (COMPLETIONS, {"prompt": []}, "no tokens"),
        (COMPLETIONS, {"prompt": [[]]}, "no tokens"),
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"prompt": [VOCABULARY]}, "prompt holds the token id 263"),
        (COMPLETIONS, {"prompt": [[1], [-3]]}, "prompt holds the token id -3"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "token ids"),
        (COMPLETIONS, {"prompt": ["a", 1]}, "token ids"),
        (COMPLETIONS, {"prompt": ["a"] * 600, "n": 2}, "1200; the limit is 1024"),
        (COMPLETIONS, {"prompt": "a", "allowed_token_ids": [END], "min_tokens": 1}, "min_tokens"),
        (
            COMPLETIONS,
            {"prompt": "a" * 522},
            "context length is 512 tokens. However, your prompt has 522",
        ),
        (COMPLETIONS, {"prompt": "a" * 512}, "maximum context length is 512"),
        (COMPLETIONS, {"prompt": "a" * 10**7}, "has at least"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": "a" * 600}]},
            "maximum context length is 512",
        ),
        (CHAT, {"messages": []}, "empty"),
        (CHAT, {"messages": [{"content": "a"}]}, "role"),
        (CHAT, {"messages": [{"role": "user", "content": 7}]}, "content"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        (CHAT, {"messages": TALK, "tools": [{"type": "function"}]}, "tools[0]"),
        (CHAT, {"messages": TALK, "tools": [{"function": {"name": "f"}}]}, "--tool-call-parser"),
        (CHAT, {"messages": TALK, "top_logprobs": 2}, "logprobs"),
        ("/tokenize", {}, "messages"),
        ("/detokenize", {"tokens": [-1]}, "tokens holds"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_prompt_gets_its_cause(server, path, body, cause):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    "content, status",
    [
        (b"", 400),
        (b"[]", 400),
        (b'{"a', 400),
        (b'{"prompt": "\xff"}', 400),
        (b"[" * 10**5, 400),
        (b" " * (65 << 20), 413),
    ],
    ids=["empty", "list", "cut", "not utf-8", "deep", "huge"],
)
def test_a_bad_body(server, content, status):
    reply = server.http.post(COMPLETIONS, content=content)
    assert reply.status_code == reply.json()["error"]["code"] == status
    assert server.http.get("/health").status_code == 200


def test_null_means_unset_and_odd_text_is_repaired(server):
    nulls = dict.fromkeys(["max_tokens", "tool_choice", "stream", "n", "stop", "logprobs", "model"])
    talk = [{"role": "assistant", "content": None}, {"role": "user", "content": "\ud83d!"}]
    body = {"messages": talk, "allowed_token_ids": [END], "return_token_ids": True, **nulls}
    reply = server.http.post(CHAT, content=b"\xef\xbb\xbf" + json.dumps(body).encode()).json()
    assert "\ufffd!".encode() in bytes(token for token in reply["prompt_token_ids"] if token < 256)
    assert reply["choices"][0]["finish_reason"] == "stop"


def test_two_live_requests_may_share_an_id(server):
    def ask(letter):
        body = {"prompt": "a", "max_tokens": 300, "allowed_token_ids": [ord(letter)]}
        return server.post(COMPLETIONS, request_id="same", **body)

    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(ask, "wxyz"))
    assert [r["choices"][0]["text"] for r in replies] == [letter * 300 for letter in "wxyz"]
    assert {reply["id"] for reply in replies} == {"cmpl-same"}


def test_more_than_the_workers_socket_holds_is_all_served(server):
    prompts = [[200 + index % 3] * 500 for index in range(1024)]  # a megabyte on the wire
    reply = server.post(COMPLETIONS, prompt=prompts, max_tokens=1, cache_salt="s" * 10**6)
    assert reply["usage"]["completion_tokens"] == 1024


def test_values_are_read_as_leniently_as_vllm_reads_them(server):
    odd = {"max_tokens": 5.0, "temperature": "0", "stream": 0, "ignore_eos": 1, "stop": "7"}
    odd["response_format"] = {"type": "text", "json_schema": None}
    reply = server.post(COMPLETIONS, prompt=["123"], return_token_ids=True, **odd)
    assert reply["choices"][0]["prompt_token_ids"] == list(b"123")
    assert reply["usage"]["completion_tokens"] == 5


def test_default_lengths(tiny, tmp_path):
    folder = copy_model(tiny, tmp_path)
    edit_json(folder / "generation_config.json", max_new_tokens=20)
    with serve(folder) as server:

        def length(path, **more):
            return server.post(path, **ROUTES[path], ignore_eos=True, **more)["usage"][
                "completion_tokens"
            ]

        assert [length(COMPLETIONS), length(CHAT), length(COMPLETIONS, min_tokens=30)] == [
            16,
            20,
            30,
        ]


def test_a_prompt_is_cut_only_on_request(server):
    def kept(**more):
        body = {"prompt": "ab" + "-" * 600 + "yz", "max_tokens": 1, "return_token_ids": True}
        return bytes(server.post(COMPLETIONS, **body, **more)["choices"][0]["prompt_token_ids"])

    assert kept(truncate_prompt_tokens=3) == b"-yz"
    assert kept(truncate_prompt_tokens=3, truncation_side="right") == b"ab-"
    assert len(kept(truncate_prompt_tokens=-1)) == 511


def test_unknown_models_paths_and_methods(server):
    reply = server.http.post(COMPLETIONS, json={"prompt": "a", "model": "other\n"})
    assert (reply.status_code, reply.json()["error"]["param"]) == (404, "model")
    assert server.http.get('/no"where').json() == {"detail": "Not Found"}
    assert server.http.get(COMPLETIONS).status_code == 405
    metrics = server.http.get("/metrics").text
    assert 'handler="none",method="GET",status="4xx"' in metrics and "where" not in metrics


def test_metrics_count_a_request(server):
    names = ["prompt_tokens_total", "generation_tokens_total", "request_success_total"]
    names += ["time_to_first_token_seconds_count", "inter_token_latency_seconds_count"]
    names += ["request_params_n_count", "request_params_n_sum"]
    before = [server.metric(name) for name in names]
    server.post(COMPLETIONS, prompt="abc", n=2, max_tokens=5, ignore_eos=True)
    after = [server.metric(name) for name in names]
    assert [b - a for a, b in zip(before, after, strict=True)] == [6, 10, 2, 2, 8, 1, 2]
