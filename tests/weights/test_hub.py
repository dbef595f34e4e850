"""Models from the Hub: one commit for every process, and a cache that is trusted only if whole."""

import json
import os
import shutil
import subprocess
import sys
from textwrap import dedent

import pytest
from huggingface_hub import constants, hf_hub_download
from msgspec.structs import replace

from stoker import LLM, SamplingParams
from stoker.contract.errors import StartupError
from stoker.contract.settings import Settings
from stoker.engine.prepare.defaults import sampling_defaults
from stoker.models.resolve import on_this_node, resolve
from stoker.weights.checkpoint import read_headers
from stoker.weights.index import INDEX_FILE
from stoker.worker.startup.checkpoint_info import read_checkpoint_info
from support.checkpoints.editing import copy_model, edit_json
from support.checkpoints.tiny import write_model
from support.http.mock_hub import hub_in_use
from support.http.mock_server import silent_port

NAME, OTHER = "owner/model", "owner/other"
NAMED_TEMPLATE = "additional_chat_templates/tool_use.jinja"
LAST_SHARD = "model-00003-of-00003.safetensors"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with hub_in_use(tmp_path / "cache", monkeypatch) as running:
        yield running


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    write_model(folder, save={"max_shard_size": "100KB"})
    (folder / "generation_config.json").write_text('{"temperature": 0.25}')
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (folder / NAMED_TEMPLATE).parent.mkdir()
    (folder / NAMED_TEMPLATE).write_text("tools: {{ messages[0].content }}")
    assert (folder / LAST_SHARD).exists()
    return folder


@pytest.fixture
def source(sharded, tmp_path):
    """The repository's files, which a test may change and push."""
    return shutil.copytree(sharded, tmp_path / "source")


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def change_weights(path):
    data = path.read_bytes()
    path.write_bytes(data[:-4] + bytes(4))


def test_a_model_is_served_from_the_hub_and_then_without_asking_it(hub, source):
    (source / "pytorch_model.bin").write_text("another format")
    hub.push(NAME, source)
    greedy = SamplingParams(temperature=0, logprobs=1)
    with LLM(source) as local, LLM(NAME) as fetched:
        assert fetched.generate("a", greedy)[0].outputs == local.generate("a", greedy)[0].outputs
        assert fetched.get_default_sampling_params().temperature == 0.25
    (source / "pytorch_model.bin").unlink()
    hub.requests.clear()
    assert contents(resolve(Settings(model=NAME)).folder) == contents(source)
    assert hub.requests == []


@pytest.mark.parametrize(
    "lost", ["generation_config.json", "chat_template.jinja", NAMED_TEMPLATE, LAST_SHARD]
)
def test_a_download_that_was_cut_short_is_finished_and_never_used_as_it_is(
    hub, source, lost, monkeypatch
):
    hub.push(NAME, source)
    hub.withheld = {lost}
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        with pytest.raises(StartupError, match="downloading it failed"):
            resolve(Settings(model=NAME))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    hub.withheld = set()
    assert contents(resolve(Settings(model=NAME)).folder) == contents(source)


def test_a_cache_that_was_filled_file_by_file_is_completed(hub, source, monkeypatch, caplog):
    """As transformers fills it, which leaves no list of the commit's files."""
    hub.push(NAME, source)
    for path in source.iterdir():
        if path.is_file() and path.name != "generation_config.json":
            hf_hub_download(NAME, path.name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve(Settings(model=NAME)).generation_config() == {}
    assert "cached copy is used as it is" in caplog.text
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    hub.downloads.clear()
    assert resolve(Settings(model=NAME)).generation_config() == {"temperature": 0.25}
    assert sorted(hub.downloads) == [NAMED_TEMPLATE, "generation_config.json"]


def test_a_whole_snapshot_is_used_without_importing_an_http_client(hub, source, tmp_path):
    """That import would take a large share of a start."""
    commit = hub.push(NAME, source)
    resolve(Settings(model=NAME))
    program = f"""
        import sys
        from stoker.contract.settings import Settings
        from stoker.models.resolve import resolve
        files = resolve(Settings(model={NAME!r}, download_dir={str(tmp_path / "cache")!r}))
        print(files.commit, [name for name in sys.modules if name.startswith("httpx")])
    """
    environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "1"}
    printed = subprocess.check_output([sys.executable, "-c", dedent(program)], env=environment)
    assert printed.decode() == f"{commit} []\n"


@pytest.mark.parametrize("has_list", [False, True])
def test_a_cache_that_lacks_a_small_file_stays_at_its_commit(hub, source, has_list):
    """Earlier versions fetched fewer files, and an upgrade must not change the weights."""
    commit = hub.push(NAME, source)
    folder, want = resolve(Settings(model=NAME)).folder, contents(source)
    (folder / NAMED_TEMPLATE).unlink()
    if not has_list:
        shutil.rmtree(folder.parent.parent / "trees")
    change_weights(source / LAST_SHARD)
    hub.push(NAME, source)
    files = resolve(Settings(model=NAME))
    assert files.commit == commit and contents(files.folder) == want


def test_a_cache_without_modelopts_file_still_starts_offline(hub, source, monkeypatch):
    (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": null}}')
    commit = hub.push(NAME, source)
    (resolve(Settings(model=NAME)).folder / "hf_quant_config.json").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve(Settings(model=NAME)).commit == commit


def test_a_node_fetches_the_fronts_commits_after_main_has_moved(hub, source, tmp_path):
    commits = [hub.push(name, source) for name in (NAME, OTHER)]
    front = resolve(Settings(model=NAME, speculative_config={"model": OTHER}))
    want = contents(source)
    change_weights(source / LAST_SHARD)
    for name in (NAME, OTHER):
        hub.push(name, source)
    shutil.rmtree(tmp_path / "cache")  # a node has a disk of its own
    node = on_this_node(front)
    assert [node.folder.name, node.draft.folder.name] == commits
    assert contents(node.folder) == contents(node.draft.folder) == want
    node.check_unchanged()


@pytest.mark.parametrize("of_draft", [False, True])
def test_a_node_whose_folder_holds_other_weights_is_refused(sharded, source, tmp_path, of_draft):
    front = resolve(Settings(model=str(sharded), speculative_config={"model": str(sharded)}))
    there = replace(front.draft if of_draft else front, location=str(source))
    sent = replace(front, draft=there) if of_draft else there
    on_this_node(sent).check_unchanged()  # a copy, with its own times of modification
    change_weights(source / LAST_SHARD)
    with pytest.raises(StartupError, match=f"{source / LAST_SHARD} differs"):
        on_this_node(sent)


def test_a_stale_index_beside_a_lone_file(hub, source, tiny):
    for shard in source.glob("*.safetensors"):
        shard.unlink()
    shutil.copy(tiny / "model.safetensors", source)
    hub.push(NAME, source)
    assert read_checkpoint_info(Settings(model=NAME)).tensors.keys() == read_headers(tiny).keys()
    files = resolve(Settings(model=NAME))
    assert files.shards == ["model.safetensors"] and contents(files.folder) == contents(source)


def test_an_unindexed_mtp_file_is_fetched_only_for_speculation(hub, source):
    (source / "mtp.safetensors").write_text("not read until the worker starts")
    hub.push(NAME, source)
    indexed = sorted({*json.loads((source / INDEX_FILE).read_text())["weight_map"].values()})
    assert resolve(Settings(model=NAME)).shards == indexed
    assert "mtp.safetensors" not in hub.downloads
    files = resolve(Settings(model=NAME, speculative_config={"method": "mtp"}))
    assert files.shards == [*indexed, "mtp.safetensors"] and "mtp.safetensors" in hub.downloads


@pytest.mark.parametrize(
    "settings, model, tokenizer",
    [
        ({"tokenizer_revision": "v2"}, (NAME, "main"), (NAME, "v2")),
        ({"revision": "v2"}, (NAME, "v2"), (NAME, "v2")),
        ({"revision": "v2", "tokenizer": OTHER}, (NAME, "v2"), (OTHER, "v2")),
        ({"revision": "v2", "tokenizer_revision": "main"}, (NAME, "v2"), (NAME, "main")),
    ],
)
def test_the_tokenizers_name_and_revision_default_to_the_models(
    hub, source, settings, model, tokenizer
):
    commits = {(NAME, branch): hub.push(NAME, source, branch) for branch in ("main", "v2")}
    (source / "config.json").unlink()  # a repository may hold a tokenizer alone
    commits |= {(OTHER, branch): hub.push(OTHER, source, branch) for branch in ("main", "v2")}
    files = resolve(Settings(model=NAME, **settings))
    assert (files.commit, files.tokenizer_path.name) == (commits[model], commits[tokenizer])


def test_a_tokenizer_may_be_a_repository_with_only_a_tiktoken_file(hub, source):
    hub.push(NAME, source)
    (source / "tokenizer.json").rename(source / "tiktoken.model")
    hub.push(OTHER, source)
    files = resolve(Settings(model=NAME, tokenizer=OTHER))
    assert (files.tokenizer_path / "tiktoken.model").exists()
    assert (resolve(Settings(model=OTHER)).folder / "tiktoken.model").exists()


def test_generation_config_from_another_repository(hub, source, tiny):
    hub.push(OTHER, source)
    settings = Settings(model=str(tiny), generation_config=OTHER)
    assert sampling_defaults(resolve(settings), settings) == {"temperature": 0.25}
    assert hub.downloads == ["generation_config.json"]
    with pytest.raises(StartupError, match="--generation-config: 'owner/absent'"):
        sampling_defaults(resolve(settings), replace(settings, generation_config="owner/absent"))


def test_no_weights_download_for_a_plan_for_dummy_weights_or_for_a_refused_config(hub, source):
    hub.push(NAME, source)
    shapes = {
        name: tensor.shape
        for name, tensor in read_checkpoint_info(Settings(model=NAME)).tensors.items()
    }
    assert shapes == {name: tensor.shape for name, tensor in read_headers(source).items()}
    assert resolve(Settings(model=NAME, load_format="dummy")).shards == []
    edit_json(source / "config.json", hidden_act="gelu")
    hub.push(OTHER, source)
    with pytest.raises(StartupError, match="gelu"):
        resolve(Settings(model=OTHER))
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_a_hub_that_does_not_answer_is_asked_once(hub, monkeypatch, caplog):
    with silent_port() as port:
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", f"http://127.0.0.1:{port}/")
        with pytest.raises(StartupError, match=r"downloading it failed: .*refused"):
            resolve(Settings(model=NAME))
    assert "Retrying" not in caplog.text


def test_a_revision_in_a_download_folder(tiny, tmp_path):
    repository = tmp_path / "models--some--model"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/v2").write_text("abc\n")
    copy_model(tiny, repository, max_position_embeddings=77).rename(repository / "abc")
    (repository / "snapshots").mkdir()
    (repository / "abc").rename(repository / "snapshots/abc")
    with LLM("some/model", revision="v2", download_dir=tmp_path) as llm:
        (result,) = llm.generate("a" * 70, SamplingParams(ignore_eos=True))
    assert len(result.outputs[0].token_ids) == 7


def test_a_token_opens_gated_repositories(hub, source):
    hub.push(NAME, source)
    hub.push(OTHER, source)
    hub.token = "made-up"
    with pytest.raises(StartupError, match="needs HF_TOKEN"):
        resolve(Settings(model=NAME))
    settings = Settings(model=NAME, tokenizer=OTHER, hf_token="made-up\n")  # as read from a file
    assert read_checkpoint_info(settings).tensors  # It fetches the shards' headers alone.
    assert (resolve(settings).folder / LAST_SHARD).exists()
