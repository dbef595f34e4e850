"""Keys, TLS, CORS, a root path and the logs."""

import os
import pickle
import re
import socket
import ssl
import tomllib

import httpx
import msgspec
import pytest
from starlette.datastructures import Headers

from stoker.api.routes import OPEN_PATHS
from stoker.api.server.origins import OriginCheck
from stoker.api.web.options import ServerOptions
from stoker.args.flags import add_arguments
from stoker.args.parser import Parser
from stoker.cli.serve import server_options
from stoker.contract.channel import Inbox
from stoker.contract.errors import RequestError
from stoker.contract.messages import ToWorker
from stoker.contract.pooling import POOLING_PATHS
from support.files import ROOT
from support.http.server import certify, serve
from support.processes import wait_for

KEY = {"Authorization": "Bearer second"}
TALK = [{"role": "user", "content": "a secret"}]


@pytest.fixture(scope="module")
def guarded(tiny):
    flags = ["--api-key", "first", "second", "--root-path", "/llm/", "--enable-log-requests"]
    flags += ["--allowed-origins", '["https://app.test"]', "--trust-request-chat-template"]
    with serve(tiny, *flags, "--enable-force-include-usage", "--max-logprobs", "30") as running:
        yield running


def test_every_route_but_the_written_list_needs_a_key(guarded):
    paths = guarded.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path]]
    routes += [("get", path) for path in (*OPEN_PATHS, "/absent", "/health/../version", "/docs/x")]
    assert len(routes) > 30
    wrong = [
        {},
        {"Authorization": "Bearer secon"},
        {"Authorization": "second"},
        {"x-api-key": b"\xff"},
    ]
    for method, path in routes:
        for prefix, headers in zip(["", "/llm", "", ""], wrong, strict=True):
            reply = guarded.http.request(method, prefix + path, headers=headers)
            assert reply.status_code == (200 if path in OPEN_PATHS else 401), path
        assert guarded.http.request(method, path, headers=KEY).status_code != 401
    manual = re.search(r"need no key:(.*?)\.\s", (ROOT / "docs/api.md").read_text(), re.DOTALL)
    assert set(re.findall(r"`(\S+)`", manual[1])) == set(OPEN_PATHS)


def test_each_dialect_has_its_own_header_and_refusal(guarded):
    body = {"messages": TALK, "max_tokens": 1}
    assert guarded.http.post("/v1/messages", json=body, headers={"x-api-key": "first"}).is_success
    assert guarded.http.post("/v1/messages").json()["error"]["type"] == "authentication_error"
    assert guarded.http.post("/v1/responses").json()["error"]["code"] == 401


def test_a_root_path_may_be_present_or_stripped(guarded):
    for prefix in ("", "/llm"):
        assert guarded.http.get(prefix + "/v1/models", headers=KEY).json()["data"][0]["id"] == "m"
    assert guarded.http.get("/llm/openapi.json").json()["servers"] == [{"url": "/llm"}]
    guarded.http.get("/llm/v1/responses/abc", headers=KEY)
    assert 'handler="/v1/responses/{response_id}"' in guarded.http.get("/metrics").text


def test_cors_answers_before_the_key_is_asked_for(guarded):
    def preflight(origin):
        asking = {"Access-Control-Request-Method": "POST", "Origin": origin}
        asking["Access-Control-Request-Headers"] = "authorization"
        return guarded.http.options("/v1/messages", headers=asking)

    assert (
        preflight("https://app.test").headers["access-control-allow-origin"] == "https://app.test"
    )
    assert preflight("https://other.test").status_code == 400


def test_the_logs_name_requests_but_hold_no_text(guarded):
    body = {"messages": TALK, "max_tokens": 1, "request_id": "one\nINFO forged"}
    guarded.http.post("/v1/chat/completions", json=body, headers=KEY)
    guarded.http.get("/a%0AINFO forged")
    wait_for(lambda: '"GET /a%0AINFO%20forged HTTP/1.1" 401' in guarded.log)
    assert '"POST /v1/chat/completions HTTP/1.1" 200' in guarded.log
    assert "Received request 'one\\nINFO forged'" in guarded.log
    assert not re.search("secret|second|\nINFO forged", guarded.log)


def test_the_logs_hold_no_query_string_and_no_control_characters(tiny):
    with serve(tiny, "--uvicorn-log-level", "trace") as server:
        server.http.get("/version?api_key=sk-hidden&sk-bare")
        server.http.get("/load", headers={"X-Forwarded-For": b'a\t\x9b2J\x85 - "forged'})
        server.http.get("/ping", headers={"X-Forwarded-For": "2001:db8::1"})
        wait_for(lambda: '2001:db8::1:0 - "GET /ping HTTP/1.1" 200' in server.log)
        assert '"GET /version HTTP/1.1" 200' in server.log and "Started scope" in server.log
        assert 'a%09%9B2J%85%20-%20%22forged:0 - "GET /load' in server.log
        assert not re.search("sk-|[\t\x80-\x9f]", server.log)


@pytest.mark.parametrize(
    "headers, status",
    [
        ({}, 200),
        ({"Origin": "https://app.test"}, 200),
        ({"Origin": "http://box.test:8000", "Host": "box.test:8000"}, 200),
        ({"Origin": "https://box.test", "Host": "Box.test:443"}, 200),
        ({"Origin": "https://proxy.test", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Origin": "https://other.test"}, 403),
        ({"Origin": "https://app.test.other.test"}, 403),
        ({"Origin": "http://app.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://box.test:9000", "Host": "box.test:8000"}, 403),
        ({"Origin": "https://www.box.test", "Sec-Fetch-Site": "same-site"}, 403),
    ],
)
def test_only_a_listed_origin_or_the_servers_own_is_served(guarded, headers, status):
    headers = headers | KEY | {"Content-Type": "text/plain"}
    body = '{"prompt": "a", "max_tokens": 1}'
    reply = guarded.http.post("/v1/completions", content=body, headers=headers)
    assert reply.status_code == status
    assert ("--allowed-origins" in reply.text) == (status == 403)
    assert guarded.http.get("/metrics", headers=headers).status_code == status
    assert "This server has no key" not in guarded.log


def test_an_unlisted_origin_is_refused_in_each_dialects_words(guarded):
    def error_type(path):
        reply = guarded.http.post(path, headers={"Origin": "https://other.test"})
        return reply.json()["error"]["type"]

    assert error_type("/v1/messages") == "permission_error"
    assert error_type("/v1/responses") == "PermissionDeniedError"


@pytest.mark.parametrize(
    "listed, foreign, remedy",
    [
        (["*"], {"origin": "https://other.test"}, "--allowed-origins"),
        (["*"], {"host": "other.test:8000", "origin": "http://other.test:8000"}, "--api-key"),
        (["HTTPS://App.test/"], {"host": "other.test"}, "--api-key"),
    ],
)
def test_a_keyless_server_warns_once_of_a_foreign_origin_or_host(caplog, listed, foreign, remedy):
    origins = OriginCheck(ServerOptions(served_model_name=["m"], allowed_origins=listed))
    for host in ("localhost:8000", "127.0.0.1:8000", "[::1]:8000", "192.0.2.7"):
        origins.check(Headers({"host": host, "origin": f"http://{host}"}))
    if listed != ["*"]:
        origins.check(Headers({"host": "localhost", "origin": "https://app.test"}))
    assert not caplog.messages
    for _ in range(2):
        origins.check(Headers({"host": "localhost"} | foreign))
    (message,) = caplog.messages
    assert "other.test" in message and remedy in message


def test_by_default_every_origin_is_served_and_the_log_says_so(server):
    reply = server.http.get("/version", headers={"Origin": "https://other.test"})
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, "*")
    assert server.log.count("This server has no key") == 1


def test_the_manuals_codex_provider_reaches_responses(guarded):
    manual = (ROOT / "docs/api.md").read_text()
    config = tomllib.loads(re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1])
    provider = config["model_providers"][config["model_provider"]]
    assert provider["wire_api"] == "responses" and config["model_context_window"] > 0
    path = provider["base_url"].removeprefix("http://127.0.0.1:8000") + "/responses"
    reply = guarded.http.post(path, json={"input": "a", "max_output_tokens": 1}, headers=KEY)
    assert reply.json()["object"] == "response"
    assert not re.search("export OPENAI_BASE_URL.*Codex", manual)


def test_an_empty_list_of_origins_leaves_only_the_servers_own():
    parser = Parser()
    add_arguments(parser)
    args = parser.parse_args(["--allowed-origins", "[]", "--served-model-name", "m"])
    origins = OriginCheck(server_options(args))
    origins.check(Headers({"host": "localhost:8000", "origin": "http://localhost:8000"}))
    with pytest.raises(RequestError, match="not in this server's --allowed-origins"):
        origins.check(Headers({"host": "localhost:8000", "origin": "https://other.test"}))


def test_flags_that_change_replies(guarded):
    def post(path, **body):
        return guarded.http.post(path, json=body, headers=KEY)

    assert (
        '"total_tokens":3' in post("/v1/completions", prompt="ab", max_tokens=1, stream=True).text
    )
    assert [post("/v1/completions", prompt="a", logprobs=n).status_code for n in (30, 31)] == [
        200,
        400,
    ]
    assert post("/tokenize", messages=TALK, chat_template="{{ 6 * 7 }}").json()["tokens"] == [
        52,
        50,
    ]
    for source in ("{{ cycler.__init__.__globals__.os }}", "{% if %}"):
        assert post("/tokenize", messages=TALK, chat_template=source).status_code == 400


def test_the_pages_are_whole_and_load_nothing_from_outside(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    for page in ("/docs", "/redoc"):
        html = server.http.get(page).text
        assert all(f" {path}</code>" in html for path in paths) and "thinking_token_budget" in html
        assert not re.search(r"""(src|href)=["']?(\w+:)?//""", html)


def test_each_routes_example_works(server):
    """The pooling routes' own tests send their examples to models that pool."""
    for path, methods in server.http.get("/openapi.json").json()["paths"].items():
        if path not in POOLING_PATHS and (body := methods.get("post", {}).get("requestBody")):
            server.post(path, **body["content"]["application/json"]["example"])


def test_tls_and_the_key_from_the_environment(tiny, tmp_path):
    key, certificate = certify(tmp_path)
    flags = ["--ssl-keyfile", key, "--ssl-certfile", certificate, "--disable-uvicorn-access-log"]
    environment = os.environ | {"VLLM_API_KEY": "second", "VLLM_USE_V1": "hidden"}
    with serve(tiny, *flags, env=environment) as server:
        trusting = ssl.create_default_context(cafile=certificate)
        with httpx.Client(base_url=server.url, verify=trusting, trust_env=False) as client:
            assert [client.get("/version", headers=h).status_code for h in ({}, KEY)] == [401, 200]
        assert server.url.startswith("https:") and "VLLM_USE_V1" in server.log
        assert not re.search("hidden|second|VLLM_API_KEY|GET /version", server.log)


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_no_pickle_is_ever_loaded(server, tmp_path):
    payload = pickle.dumps(Marker(tmp_path / "ran"))
    for body in (
        {"prompt": "a", "prompt_embeds": payload.hex()},
        {"prompt": "a", "logits_processors": [payload.hex()]},
    ):
        assert server.http.post("/v1/completions", json=body).status_code == 400
    job = {"token_ids": [1], "sampling_params": {}, "features": {"kwargs_data": payload.hex()}}
    assert server.http.post("/inference/v1/generate", json=job).status_code == 400
    near, far = socket.socketpair()
    with near, far, pytest.raises(msgspec.DecodeError):
        near.sendall(len(payload).to_bytes(4, "little") + payload)
        Inbox(far, ToWorker).receive(wait=True)
    assert not (tmp_path / "ran").exists()
    assert not any("import pickle" in path.read_text() for path in (ROOT / "src").rglob("*.py"))


def test_a_giant_body_is_refused_while_it_is_read(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        head = b"POST /v1/messages HTTP/1.1\r\nHost: test\r\nContent-Length: 200000000\r\n\r\n"
        connection.sendall(head + b'{"messages": ')
        assert b" 413 " in connection.recv(1 << 16)
    reply = server.http.post("/v1/messages", content=(b" " * 2**20 for _ in range(65)))
    assert reply.json()["error"]["type"] == "request_too_large"
    reply = server.http.post("/tokenize", json={"prompt": "a" * (2**23 + 1)})
    assert reply.status_code == 400 and len(reply.text) < 300
