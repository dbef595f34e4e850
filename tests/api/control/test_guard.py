"""Control routes are off by default. When on, they need the key and refuse other sites' pages."""

import json

import pytest
from starlette.datastructures import Headers

from stoker.api.control.folders import allowed_folder
from stoker.api.server.origins import OriginCheck
from stoker.api.web.options import ServerOptions
from stoker.contract.errors import RequestError, StartupError
from support.http.server import serve

KEY = {"Authorization": "Bearer key"}


def routes(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    return {(method, path) for path in paths for method in paths[path]}


def test_each_is_off_by_default_and_guarded_when_on(server, tiny):
    flags = ["--enable-control-routes", "--api-key", "key", "--root-path", "/llm"]
    with serve(tiny, *flags, "--allowed-origins", '["https://app.test"]') as guarded:
        control_routes = routes(guarded) - routes(server)
        assert {
            ("post", "/sleep"),
            ("get", "/is_paused"),
            ("post", "/collective_rpc"),
        } < control_routes
        listed = KEY | {"Origin": "https://app.test"}
        assert guarded.http.get("/v1/models", headers=listed).status_code == 200
        for method, path in control_routes:
            assert server.http.request(method, path).status_code == 404
            for prefix in ("", "/llm"):
                assert guarded.http.request(method, prefix + path).status_code == 401
                assert (
                    guarded.http.request(method, prefix + path, headers=listed).status_code == 403
                )
        own = KEY | {"Origin": guarded.url}
        assert guarded.http.get("/is_paused", headers=own).json() == {"is_paused": False}
        operations = guarded.http.get("/openapi.json").json()["paths"]
        assert all(operations[path][method]["description"] for method, path in control_routes)


@pytest.mark.parametrize(
    ("headers", "api_key", "is_refused"),
    [
        ({}, [], False),
        ({"host": "service.test"}, [], False),  # A program may use any name.
        ({"origin": "http://127.0.0.1:8000"}, [], False),
        ({"sec-fetch-site": "none"}, [], False),
        ({"origin": "http://127.0.0.1:3000"}, [], True),
        ({"origin": "null"}, ["key"], True),
        ({"sec-fetch-site": "cross-site"}, [], True),  # An image's GET has no Origin.
        ({"host": "rebound.test", "origin": "http://rebound.test"}, [], True),
        ({"host": "proxy.test", "origin": "https://proxy.test"}, ["key"], False),
    ],
)
def test_which_pages_are_refused_though_every_origin_is_allowed(headers, api_key, is_refused):
    check = OriginCheck(ServerOptions(served_model_name=["m"], api_key=api_key)).check_control
    headers = Headers({"host": "127.0.0.1:8000"} | headers)
    if is_refused:
        with pytest.raises(RequestError, match="control route refuses"):
            check(headers)
    else:
        check(headers)


@pytest.fixture
def folders(tmp_path):
    """Returns the allowed folder, which has a checkpoint, and one beside it that is not allowed."""
    for name in ("runs/step", "runs-private"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "model.safetensors").touch()
    return tmp_path / "runs", tmp_path / "runs-private"


def status_of(path, *allowed):
    options = ServerOptions(
        served_model_name=["m"], allowed_control_folders=list(map(str, allowed))
    )
    try:
        assert allowed_folder(options, str(path), "path") == path.resolve()
    except RequestError as error:
        assert error.param == "path"
        return error.status
    return 200


def test_a_folder_must_really_be_under_an_allowed_one(folders):
    runs, private = folders
    (runs / "latest").symlink_to("step")
    (runs / "out").symlink_to(private)
    (private / "alias").symlink_to(runs)
    assert status_of(runs / "step") == 403
    for path in (runs, runs / "step", runs / "latest", runs / "step/../step"):
        assert status_of(path, runs) == status_of(path, private / "alias") == 200
    for path in (private, private / "absent", runs / "out", runs / "../runs-private", runs.parent):
        assert status_of(path, runs) == 403
    assert status_of(runs / "absent", runs) == 404
    assert status_of(runs / "step/model.safetensors", runs) == 404
    assert status_of(runs / "a\0b", runs) == status_of(runs / ("a" * 5000), runs) == 400


@pytest.mark.parametrize("way", ["link", "relative", "absolute"])
def test_so_must_every_file_that_is_read_from_it(folders, way):
    runs, private = folders
    target = private / "model.safetensors"
    if way == "link":
        (runs / "step/adapter_config.json").symlink_to(target)
    else:
        shard = "../../runs-private/model.safetensors" if way == "relative" else str(target)
        index = json.dumps({"weight_map": {"lm_head.weight": shard}})
        (runs / "step/model.safetensors.index.json").write_text(index)
    assert status_of(runs / "step", runs) == 403
    assert status_of(runs / "step", runs, private) == 200


@pytest.mark.parametrize("blobs_are_real", [True, False])
def test_a_snapshot_in_the_hubs_cache_may_link_to_its_own_blobs(folders, blobs_are_real):
    runs, private = folders
    repository = runs / "models--owner--name"
    snapshot = repository / "snapshots/0123"
    snapshot.mkdir(parents=True)
    if blobs_are_real:
        private.rename(repository / "blobs")
    else:
        (repository / "blobs").symlink_to(private)
    (snapshot / "model.safetensors").symlink_to("../../blobs/model.safetensors")
    assert status_of(snapshot, snapshot) == (200 if blobs_are_real else 403)


@pytest.mark.parametrize("name", ["", __file__])
def test_an_allowed_folder_that_cannot_be_one_stops_the_start(name):
    with pytest.raises(StartupError, match="--allowed-control-folders"):
        ServerOptions(served_model_name=["m"], allowed_control_folders=[name])
