"""Sampling defaults come from `generation_config.json`, and yield to flags and requests."""

import json

from msgspec.structs import replace

from stoker.contract.settings import Settings
from stoker.engine.prepare.defaults import sampling_defaults
from stoker.models.resolve import resolve
from support.checkpoints.editing import copy_model
from support.http.server import serve


def test_generation_defaults_yield_to_the_flags(tiny, tmp_path):
    stated = {"presence_penalty": 1.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1}
    path = copy_model(tiny, tmp_path) / "generation_config.json"
    path.write_text(json.dumps(stated | {"max_new_tokens": 9, "num_beams": 4, "top_k": None}))
    settings = Settings(model=str(path.parent))
    files = resolve(settings)
    assert sampling_defaults(files, settings) == stated | {"max_tokens": 9}
    settings = replace(settings, override_generation_config={"presence_penalty": 0})
    assert sampling_defaults(files, settings) == stated | {"max_tokens": 9, "presence_penalty": 0}
    settings = replace(settings, generation_config="vllm")
    assert sampling_defaults(files, settings) == {"presence_penalty": 0}


def test_a_default_penalty_holds_on_every_route_until_a_request_states_its_own(tiny, tmp_path):
    folder = copy_model(tiny, tmp_path)
    (folder / "generation_config.json").write_text('{"frequency_penalty": 2, "temperature": 0}')
    talk = [{"role": "user", "content": "Hello"}]
    with serve(folder) as server:

        def chat(**fields):
            reply = server.post("/v1/chat/completions", messages=talk, max_tokens=60, **fields)
            return reply["choices"][0]["message"]["content"]

        def completion(**fields):
            reply = server.post("/v1/completions", prompt="Hello", max_tokens=60, **fields)
            return reply["choices"][0]["text"]

        for ask in (completion, chat):
            assert ask() == ask(frequency_penalty=2) != ask(frequency_penalty=0)
        message = server.post("/v1/messages", model="m", messages=talk, max_tokens=60)
        response = server.post("/v1/responses", input=talk, max_output_tokens=60)
        assert message["content"][0]["text"] == chat()
        assert response["output"][0]["content"][0]["text"] == chat()
