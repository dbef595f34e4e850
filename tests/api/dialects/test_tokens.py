"""The routes that work on token ids: render, generate, derender and scoring."""

import pytest

from support.http.bodies import ASK, CHAT, TOOLS, without_ids


@pytest.mark.parametrize("script", ["calls", "thought"])
def test_render_generate_and_derender_add_up_to_one_request(scripted, script):
    request = ASK[CHAT] | scripted.says[script] | {"tools": TOOLS[CHAT], "stop": "four"}
    request |= {"logprobs": True, "top_logprobs": 2, "n": 2}
    request |= {"tool_choice": "required"} if script == "calls" else {}
    direct, job = scripted.post(CHAT, **request), scripted.post(CHAT + "/render", **request)
    made = scripted.post("/inference/v1/generate", **job)
    fields = {"chat_request": request, "prompt_tokens": len(job["token_ids"])}
    reply = scripted.post(CHAT + "/derender", generate_response=made, **fields)
    assert without_ids(reply["choices"]) == without_ids(direct["choices"])
    assert reply["usage"]["total_tokens"] == direct["usage"]["total_tokens"]

    state, deltas = None, []
    for chunk in scripted.events("/inference/v1/generate", **job):
        step = scripted.post(
            CHAT + "/derender", stream=True, generate_chunk=chunk, stream_state=state, **fields
        )
        state = step["stream_state"]
        deltas += [choice["delta"] for choice in step["chunk"]["choices"] if choice["index"] == 1]
    message = direct["choices"][1]["message"]
    assert deltas[0]["role"] == "assistant"
    for field in ("content", "reasoning"):
        assert "".join(delta.get(field) or "" for delta in deltas) == (message[field] or "")
    arguments = [c["function"]["arguments"] for d in deltas for c in d.get("tool_calls", [])]
    assert "".join(arguments) == "".join(
        c["function"]["arguments"] for c in message.get("tool_calls", [])
    )


def test_scored_and_echoed_completions_survive_the_three_steps(server):
    request = {"prompt": ["ab", "cde"], "echo": True, "logprobs": 2, "max_tokens": 5, "seed": 1}
    made = [
        server.post("/inference/v1/generate", **job, output_mode="text")
        for job in server.post("/v1/completions/render", **request)
    ]
    fields = {"generate_responses": made, "prompt_tokens": [2, 3]}
    reply = server.post("/v1/completions/derender", completion_request=request, **fields)
    assert reply["choices"] == server.post("/v1/completions", **request)["choices"]
    bare = server.post("/v1/completions/derender", **fields)["choices"]
    assert [each["text"] for each in bare] == [each["choices"][0]["text"] for each in made]


def test_scoring_puts_the_item_first_on_request(server):
    def scores(query, items, **more):
        body = {"query": query, "items": items, "label_token_ids": [1, 2]} | more
        return [row["score"] for row in server.post("/generative_scoring", **body)["data"]]

    assert scores("a", ["b", [98]], item_first=True) == scores("b", ["a"]) * 2
    assert scores("a", ["b"]) != scores("b", ["a"])
    assert scores("a", ["b"])[0] + scores("a", ["b"], label_token_ids=[2, 1])[0] == pytest.approx(1)
