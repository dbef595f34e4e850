"""Adapters over HTTP: naming one on every route, and loading and unloading while serving."""

import json
import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from stoker.args.flags import read_settings
from stoker.contract.lora import read_lora_modules
from support.checkpoints.peft_adapters import TOKENS, edited_copy
from support.commands import parse_flags
from support.http.mock_hub import running_hub
from support.http.server import complete, restarts, serve
from support.processes import wait_for, worker_pids

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
LONG = {"prompt": "Once upon", "max_tokens": 1200, "ignore_eos": True, "seed": 1, "logprobs": 0}
MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def served(tiny, made, tmp_path_factory):
    allowed = tmp_path_factory.mktemp("allowed")
    dora = json.dumps({"name": "dora", "path": str(made["dora"].folder), "base_model_name": "m"})
    flags = ["--dtype", "float32", "--max-model-len", 1300, "--api-key", "key", "--enable-lora"]
    flags += ["--lora-modules", f"plain={made['plain'].folder}", dora]
    flags += ["--allowed-control-folders", allowed, "--download-dir", allowed / "hub"]
    with running_hub() as hub:
        variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True", "HF_ENDPOINT": hub.url}
        with serve(tiny, *flags, env=os.environ | variables) as server:
            server.http.headers["Authorization"] = "Bearer key"
            server.allowed, server.hub = allowed, hub
            yield server


def logprobs(server, model):
    body = {"model": model, "prompt": TOKENS, "max_tokens": 0, "echo": True, "logprobs": 0}
    return server.post("/v1/completions", **body)["choices"][0]["logprobs"]["token_logprobs"][1:]


def load(server, name, path, **more):
    return server.http.post(LOAD, json={"lora_name": name, "lora_path": str(path), **more})


def error_of(reply):
    error = reply.json()["error"]
    return reply.status_code, error["type"], error["message"]


def names(server):
    return [card["id"] for card in server.http.get("/v1/models").json()["data"]]


def test_the_models_are_listed_and_match_their_twins(served, made):
    base, *cards = served.http.get("/v1/models").json()["data"][:3]
    assert (base["id"], base["parent"]) == ("m", None)
    for card, name in zip(cards, ("plain", "dora"), strict=True):
        assert (card["id"], card["root"], card["parent"]) == (name, str(made[name].folder), "m")
        assert logprobs(served, name) == pytest.approx(made[name].logprobs, abs=1e-4)
    reply = served.http.post("/v1/completions", json={"model": "Plain", "prompt": "a"})
    assert reply.status_code == 404 and "m, plain, dora" in reply.text


GREEDY = {"temperature": 0, "max_tokens": 24}
BODIES = {
    "/v1/completions": {"prompt": "Hello", **GREEDY},
    "/v1/chat/completions": {"messages": MESSAGES, **GREEDY},
    "/v1/chat/completions/batch": {"messages": [MESSAGES], **GREEDY},
    "/v1/responses": {"input": "Hello", "temperature": 0, "max_output_tokens": 24},
    "/v1/messages": {"messages": MESSAGES, **GREEDY},
    "/invocations": {"prompt": "Hello", **GREEDY},
    "/generative_scoring": {"query": "a", "items": ["b"], "label_token_ids": [1, 2]},
}


@pytest.mark.parametrize("path", BODIES)
def test_every_route_applies_and_names_the_adapter(served, path):
    def content(model):
        reply = served.post(path, model=model, **BODIES[path])
        assert reply["model"] == model
        if "output" in reply:
            return reply["output"][0]["content"]
        return reply.get("choices") or reply.get("content") or reply["data"]

    assert content("plain") != content("m") == content("m")


def test_a_stream_a_rendered_job_and_sagemakers_header_keep_the_adapter(served):
    body = BODIES["/v1/completions"]
    assert {each["model"] for each in served.events("/v1/completions", model="dora", **body)} == {
        "dora"
    }
    expected = served.post("/v1/completions", model="dora", **body)["choices"][0]["text"]
    (job,) = served.post("/v1/completions/render", model="dora", **body)
    generated = served.post("/inference/v1/generate", **job)
    reply = served.post("/v1/completions/derender", model="dora", generate_responses=[generated])
    assert (reply["model"], reply["choices"][0]["text"]) == ("dora", expected)
    header = {"X-Amzn-SageMaker-Adapter-Identifier": "dora"}
    reply = served.http.post("/invocations", json=body, headers=header).json()
    assert reply["choices"][0]["text"] == expected


def test_loading_replacing_and_unloading(served, made):
    folder = shutil.copytree(made["plain"].folder, served.allowed / "new")
    reply = load(served, 'a"b', folder)
    assert reply.text == "Success: LoRA adapter 'a\"b' added successfully."
    assert logprobs(served, 'a"b') == logprobs(served, "plain") and names(served)[-1] == 'a"b'

    shutil.copytree(made["dora"].folder, folder, dirs_exist_ok=True)
    assert error_of(load(served, 'a"b', folder))[:2] == (400, "InvalidUserInput")
    bad = edited_copy(folder, served.allowed / "bad", r=64)
    assert "--max-lora-rank" in error_of(load(served, 'a"b', bad, load_inplace=True))[2]
    assert logprobs(served, 'a"b') == logprobs(served, "plain")
    assert load(served, 'a"b', folder, load_inplace=True).status_code == 200
    assert logprobs(served, 'a"b') == logprobs(served, "dora")

    assert served.http.post(UNLOAD, json={"lora_name": 'a"b'}).text.startswith("Success:")
    reply = served.http.post(UNLOAD, json={"lora_name": 'a"b'})
    assert error_of(reply)[:2] == (404, "NotFoundError")
    assert served.http.post("/adapters", json={"name": "s", "src": str(folder)}).is_success
    assert served.http.delete("/adapters/s").is_success and names(served) == ["m", "plain", "dora"]


def test_the_routes_are_guarded(served, server, made):
    inside = shutil.copytree(made["plain"].folder, served.allowed / "guarded")
    body = {"lora_name": "x", "lora_path": str(inside)}
    assert server.http.post(LOAD, json=body).status_code == 404
    for header, status in (({"Authorization": ""}, 401), ({"Origin": "http://a.example"}, 403)):
        assert served.http.post(LOAD, json=body, headers=header).status_code == status
        reply = served.http.post(UNLOAD, json={"lora_name": "plain"}, headers=header)
        assert reply.status_code == status
    (served.allowed / "link").symlink_to(made["plain"].folder)
    for name, path, status in (
        ("x", made["plain"].folder, 403),
        ("x", served.allowed / "link", 403),
        ("x", served.allowed / "missing", 404),
        ("x", served.allowed, 404),
        ("x", "", 400),
        ("", inside, 400),
        ("m", inside, 400),
        ("a\nb", inside, 400),
    ):
        assert load(served, name, path).status_code == status
    assert "x" not in names(served) and "plain" in names(served)


def test_a_hub_id(served, made, tmp_path):
    served.hub.push("someone/good", made["dora"].folder)
    pickled = shutil.copytree(made["dora"].folder, tmp_path / "pickled")
    (pickled / "adapter_model.safetensors").rename(pickled / "adapter_model.bin")
    served.hub.push("someone/pickled", pickled)
    assert load(served, "hub", "someone/good").is_success
    assert logprobs(served, "hub") == logprobs(served, "dora")
    served.http.post(UNLOAD, json={"lora_name": "hub"})
    assert "which is a pickle" in error_of(load(served, "hub", "someone/pickled"))[2]
    assert "adapter_model.bin" not in served.hub.downloads
    assert load(served, "hub", "someone/absent").status_code == 404


def test_a_running_request_outlives_its_adapters_name_its_files_and_the_worker(served, made):
    def in_use():
        line = re.search(
            r"^vllm:lora_requests_info\{(.*)\} ", served.http.get("/metrics").text, re.M
        )
        return dict(re.findall(r'(\w+)="(.*?)"', line[1]))

    expected = complete(served, LONG | {"model": "dora"})
    folder = shutil.copytree(made["dora"].folder, served.allowed / "brief")
    load(served, "brief", folder)
    shutil.rmtree(folder)
    (worker,) = worker_pids(served.process.pid)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(complete, served, LONG | {"model": "brief"})
        wait_for(lambda: in_use()["running_lora_adapters"] == "brief")
        os.kill(worker, signal.SIGSTOP)
        waiting = pool.submit(logprobs, served, "plain")
        wait_for(lambda: in_use()["waiting_lora_adapters"] == "plain")
        assert in_use()["max_lora"] == "1"
        assert served.http.post(UNLOAD, json={"lora_name": "brief"}).is_success
        os.kill(worker, signal.SIGKILL)
        assert running.result() == expected and restarts(served) == 1
        assert waiting.result() == pytest.approx(made["plain"].logprobs, abs=1e-4)
    assert in_use()["running_lora_adapters"] == in_use()["waiting_lora_adapters"] == ""


@pytest.mark.full
def test_a_hub_id_as_the_model(tiny, made, tmp_path):
    folder = edited_copy(made["plain"].folder, tmp_path / "a", base_model_name_or_path="one/base")
    with running_hub() as hub:
        hub.push("one/base", tiny)
        hub.push("one/adapter", folder)
        flags = "--dtype", "float32", "--download-dir", tmp_path / "cache"
        with serve("one/adapter", *flags, env=os.environ | {"HF_ENDPOINT": hub.url}) as server:
            for name in ("m", None):
                assert logprobs(server, name) == pytest.approx(made["plain"].logprobs, abs=1e-4)
            assert server.http.get("/v1/models").json()["data"][0]["root"] == "one/adapter"


@pytest.mark.parametrize(
    "value",
    [
        "[a=/x, 'b=/y=1,2']",
        "\n  - name: a\n    path: /x\n  - b=/y=1,2",
        """['{"name": "a", "path": "/x", "is_3d_lora_weight": true}', 'b=/y=1,2']""",
        """'[{"name": "a", "path": "/x"}, {"name": "b", "path": "/y=1,2"}]'""",
    ],
)
def test_lora_modules_in_a_config_file(tmp_path, value):
    (tmp_path / "c.yaml").write_text(f"model: m\nlora-modules: {value}\n")
    settings = read_settings(parse_flags("--config", tmp_path / "c.yaml"))
    modules = read_lora_modules(settings.lora_modules)
    assert [each[:2] for each in modules] == [("a", "/x"), ("b", "/y=1,2")] and settings.enable_lora


@pytest.mark.parametrize(
    "words, cause",
    [
        (["--lora-modules", "/only/a/path"], "needs both a name and a path"),
        (["--lora-modules", '{"name": "a"}'], "missing required field `path`"),
        (["--lora-modules", '{"name": "a", "path": "b", "rank": 1}'], "unknown field `rank`"),
        (["--lora-modules", "a=b", "--no-enable-lora"], "need --enable-lora"),
        (["--max-loras", 4, "--max-cpu-loras", 2], "--max-cpu-loras 2 must be at least"),
        (["--max-lora-rank", 513], "--max-lora-rank must be a whole number from 1 to 512"),
        (["--max-lora-rank", 8, "--max-expert-lora-rank", 9], "must be at most --max-lora-rank"),
        (["--lora-dtype", "int8"], "--lora-dtype must be one of"),
        (["--default-mm-loras", '{"audio": "a"}'], "--default-mm-loras takes"),
    ],
)
def test_bad_flags(words, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        read_settings(parse_flags("m", *words))
