"""Which file a name stands for, in a folder and on the Hub, and that no other is downloaded."""

import json
import shutil
from functools import partial

import pytest
from huggingface_hub import constants, hf_hub_download
from msgspec.structs import replace

from stoker.contract.errors import StartupError
from stoker.contract.settings import Settings
from stoker.engine.adapters import read_model_or_base
from stoker.models.resolve import find_tokenizer_path, on_this_node, resolve
from stoker.weights.gguf.choice import choose
from stoker.worker.startup.checkpoint_info import read_checkpoint_info
from support.gguf.tiny import METADATA, llama_tensors, write_llama
from support.gguf.writing import write_gguf
from support.http.mock_hub import hub_in_use

NAME = "owner/model-GGUF"
SPLITS = [f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
PUBLISHED = [
    *("README.md", "imatrix_unsloth.gguf", "mmproj-F16.gguf", "mtp-m-Q8_0.gguf", "._m-Q2_K.gguf"),
    *("m-BF16.gguf", "m.f16.GGUF", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf"),
    *("m-Q2_K.gguf", "m-Q2_K_L.gguf", "m-Q4_0.gguf", "m-Q4_0_4_4.gguf", "m-MXFP4_MOE.gguf"),
    *("m-q5_k_m.gguf", "m-q5_k_m-00001-of-00002.gguf", "m-q5_k_m-00002-of-00002.gguf", *SPLITS),
]


def find(name, **settings):
    return resolve(Settings(model=str(name), **settings), needs_tokenizer=False)


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        (None, "m-Q4_K_M.gguf"),
        ("q4_k_m", "m-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("F16", "m.f16.GGUF"),
        ("Q2_K", "m-Q2_K.gguf"),
        ("Q4_0", "m-Q4_0.gguf"),
        ("MXFP4", "m-MXFP4_MOE.gguf"),
        ("Q5_K_M", "m-q5_k_m.gguf"),
        ("Q8_0", SPLITS[0]),
        ("m-Q8_0-00002-of-00002.gguf", SPLITS[0]),
    ],
)
def test_a_tag_picks_one_model_among_the_files_that_people_publish(tag, expected):
    assert choose(PUBLISHED, tag, NAME) == expected


@pytest.mark.parametrize(
    ("names", "tag"),
    [
        (["m-Q4_K_M-imatrix.gguf", "m-Q8_0.gguf", "m-f16-imatrix.gguf"], "Q4_K_M"),
        (["m-f16.gguf", "m.imatrix.gguf"], None),
        (["Q4_K_M/model.gguf", "Q8_0/model.gguf"], "q4_k_m"),
        (["m-Q3_K_M.gguf", "m-Q2_K.gguf", "m-IQ1_S.gguf"], None),
    ],
)
def test_less_usual_names(names, tag):
    assert choose(names, tag, NAME) == names[0]


def test_a_tag_that_picks_none_or_several_is_refused_with_the_choices():
    with pytest.raises(StartupError, match=r"no GGUF file for 'Q4_K'; .*'m-BF16\.gguf'"):
        choose(PUBLISHED, "Q4_K", NAME)
    with pytest.raises(StartupError, match=r"several models; .*'a-Q8_0\.gguf', 'b-Q8_0\.gguf'$"):
        choose(["a-Q8_0.gguf", "b-Q8_0.gguf", "b-F16.gguf"], None, NAME)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with hub_in_use(tmp_path / "cache", monkeypatch) as running:
        yield running


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A repository's files, and beside them the folder of a safetensors twin."""
    root = tmp_path_factory.mktemp("published")
    path, _ = write_llama(root)
    folder = root / "repository"
    (folder / "Q8_0").mkdir(parents=True)
    shutil.copy(path, folder / "m-Q4_K_M.gguf")
    stored, _ = llama_tensors()
    write_gguf(folder / "Q8_0/m-Q8_0.gguf", "llama", METADATA, stored, split_max_tensors=8)
    write_gguf(folder / "m-Q6_K.gguf", "falcon", METADATA, stored)
    return folder


@pytest.fixture
def source(published, tmp_path):
    return shutil.copytree(published, tmp_path / "source")


def test_a_folder_gives_its_gguf_unless_it_has_safetensors(source, published):
    assert find(source).gguf_path == source / "m-Q4_K_M.gguf"
    assert find(f"{source}:Q8_0").shards == SPLITS
    shutil.copy(published.parent / "twin/config.json", source)
    assert find(source).gguf
    shutil.copy(published.parent / "twin/model.safetensors", source)
    assert not find(source).gguf
    assert find(source, load_format="gguf").gguf
    assert find(source, quantization="gguf").gguf
    with pytest.raises(StartupError, match="twin has no GGUF file"):
        find(published.parent / "twin", quantization="gguf")


def test_a_file_is_known_by_its_suffix_or_by_its_first_bytes(source):
    blob = (source / "m-Q4_K_M.gguf").rename(source / "sha256-0a1b")
    assert find(blob).shards == [blob.name]
    with pytest.raises(StartupError, match=r"absent\.gguf is missing"):
        find(source / "absent.gguf")


@pytest.mark.parametrize(
    ("name", "expected", "has_config"),
    [
        (f"{NAME}:Q8_0", SPLITS, False),
        (f"{NAME}/m-Q4_K_M.gguf", ["m-Q4_K_M.gguf"], False),
        (NAME, ["m-Q4_K_M.gguf"], False),
        (NAME, ["m-Q4_K_M.gguf"], True),
    ],
)
def test_only_the_named_model_is_downloaded_and_then_the_hub_is_not_asked(
    hub, source, published, name, expected, has_config
):
    if has_config:  # as in Unsloth's repositories
        shutil.copy(published.parent / "twin/config.json", source)
    commit = hub.push(NAME, source)
    files = find(name)
    assert (files.shards, list(files.stamps), files.commit) == (expected, expected, commit)
    assert sorted(set(hub.downloads) - {"config.json"}) == expected
    hub.requests.clear()
    assert find(name) == files
    assert hub.requests == []


def test_a_mirror_that_lags_behind_its_api_gives_the_commit_that_it_has(hub, source, monkeypatch):
    held = hub.push(NAME, source)
    named = hub.push(NAME, source, branch="ahead")
    about = json.dumps({"id": NAME, "sha": named}).encode()
    monkeypatch.setattr(hub, "_describe", lambda *_: (200, {}, about))
    assert find(f"{NAME}:Q4_K_M").commit == held
    hub.requests.clear()
    assert find(f"{NAME}:Q4_K_M").commit == held
    assert hub.requests == []


def test_a_missing_file_is_not_looked_for_on_the_hub(hub):
    with pytest.raises(StartupError, match=r"absent\.gguf is missing"):
        read_model_or_base(resolve, Settings(model="absent.gguf"))
    assert hub.requests == []


def test_a_tokenizer_is_found_under_the_names_that_a_model_is(hub, source):
    hub.push(NAME, source)
    for name in (NAME, f"{NAME}:Q4_K_M", str(source)):
        assert find_tokenizer_path(name, None, None, None).name == "m-Q4_K_M.gguf"


def test_offline_a_file_that_another_program_has_cached_is_used(hub, source, monkeypatch):
    hub.push(NAME, source)
    for name in SPLITS:
        hf_hub_download(NAME, name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find(f"{NAME}:Q8_0").shards == find(NAME).shards == SPLITS
    with pytest.raises(StartupError, match="downloading it failed"):
        find(f"{NAME}:Q4_K_M")


def test_a_download_that_was_cut_short_is_finished(hub, source):
    hub.push(NAME, source)
    hub.withheld = {SPLITS[1]}
    with pytest.raises(StartupError, match="downloading it failed"):
        find(f"{NAME}:Q8_0")
    hub.withheld = set()
    assert find(f"{NAME}:Q8_0").shards == SPLITS


def test_a_model_is_refused_or_planned_by_its_header_alone(hub, source):
    hub.push(NAME, source)
    hub.token = "secret"
    with_token = partial(Settings, hf_token="secret")
    with pytest.raises(StartupError, match="the architecture 'falcon' is not supported"):
        resolve(with_token(model=f"{NAME}:Q6_K"))
    info = read_checkpoint_info(with_token(model=f"{NAME}:Q8_0"))
    assert info.tensors["lm_head.weight"].dtype == "Q8_0"
    assert hub.downloads == []


def test_a_repository_with_safetensors_is_never_taken_for_its_gguf(hub, source, published):
    shutil.copy(published.parent / "twin/model.safetensors", source)
    hub.push(NAME, source)
    with pytest.raises(StartupError, match=r"downloading it failed.*config\.json"):
        find(NAME)
    assert hub.downloads == []


def test_a_clusters_node_fetches_the_same_files(hub, source, tmp_path):
    hub.push(NAME, source)
    files = find(f"{NAME}:Q8_0")
    elsewhere = replace(files, location=str(tmp_path / "absent"), cache=str(tmp_path / "node"))
    own = on_this_node(elsewhere)
    assert own.gguf_path.is_relative_to(tmp_path / "node")
    assert all((own.folder / name).exists() for name in SPLITS)
