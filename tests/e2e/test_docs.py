"""The manual's examples run, its links lead somewhere, and it names every flag."""

import json
import re
import shlex
import subprocess
import sys

import pytest

from stoker.args import flags
from stoker.args.parser import Parser
from stoker.contract.settings import flag
from stoker.contract.vllm.flags import UNUSED_FLAGS
from support.commands import ENVIRONMENT, STOKER
from support.files import ROOT, SMOL, downloaded
from support.http.server import serve
from support.models_table import with_current_table

TOP_PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md"]
PATHS = {path.name: path for path in [*TOP_PAGES, *ROOT.glob("docs/*.md")]}
PAGES = {name: path.read_text() for name, path in PATHS.items()}
# Their examples need other servers, outside files or GPUs.
NOT_RUN = ("benchmarks.md", "gpu.md")
# What a shell example must print, by the first of these phrases that it contains. A new kind of
# example fails until it has a line here.
PRINTED_BY = {
    "capital of France": r"Paris",
    "Is Paris in France?": r'answer\\": *(true|false)',
    "/scale_elastic_ep": r"Scaled to 2 data parallel engines",
    "stoker plan": r"\nCache +[1-9][\d,]* tokens",
    "stoker chat": r"[A-Za-z]{4}",
    "stoker bench": r"Requests failed( +0)+\n",
    "stoker run-batch": r"\A\Z",  # it writes a file, which is checked instead
    "export ": r"\A\Z",
}


def examples(page):
    return re.findall(r"```(sh|python)\n(.*?)```", PAGES[page], re.DOTALL)


def parsed(words):
    parser = Parser()
    flags.add_arguments(parser)
    return parser, parser.parse_args(words)


@pytest.fixture(scope="module")
def first_server():
    """The one that the quick start tells the reader to start, but for its port."""
    downloaded(SMOL)
    (line,) = (text for _, text in examples("quickstart.md") if text.startswith("stoker serve"))
    model, *words = shlex.split(line)[2:]
    with serve(model, *words, "--served-model-name", model) as server:
        yield server


def run(kind, text, server, folder):
    """With `stoker` and port 8000 standing for this checkout and the test's own server."""
    text = text.replace("127.0.0.1:8000", f"127.0.0.1:{server.port}")
    command = f'stoker() {{ {shlex.join(STOKER)} "$@" --port {server.port}; }}\n{text}'
    command = command.replace("curl ", "curl --fail-with-body ")
    words = [sys.executable, "-c", text] if kind == "python" else ["bash", "-ec", command]
    options = {"cwd": folder, "env": ENVIRONMENT | {"no_proxy": "*"}, "timeout": 600}
    done = subprocess.run(words, capture_output=True, text=True, **options)
    assert done.returncode == 0, text + done.stdout + done.stderr
    return done.stdout


def check_example(kind, text, said, folder):
    if kind == "python":
        assert "Paris" in said
        return
    patterns = [pattern for phrase, pattern in PRINTED_BY.items() if phrase in text]
    assert patterns, f"PRINTED_BY does not say what this prints:\n{text}"
    assert re.search(patterns[0], said), text + said
    if plot := re.search(r"--plot (\S+)", text):
        assert "<svg" in (folder / plot[1]).read_text()
    if batch := re.search(r"run-batch .* -o (\S+)", text):
        lines = (folder / batch[1]).read_text().splitlines()
        statuses = [json.loads(line)["response"]["status_code"] for line in lines]
        assert statuses == [200] * text.count("custom_id")


def serves_an_answer(model, *words):
    downloaded(model)
    talk = [{"role": "user", "content": "What is the capital of France?"}]
    with serve(model, *words) as server:
        reply = server.post("/v1/chat/completions", messages=talk, temperature=0, max_tokens=12)
    assert "Paris" in reply["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=() if page == "README.md" else pytest.mark.full)
        for page in sorted(PAGES)
        if examples(page) and page not in NOT_RUN
    ],
)
def test_the_examples_run(first_server, tmp_path, page):
    (tmp_path / "benchmarks").symlink_to(ROOT / "benchmarks")
    printed = ""
    for kind, text in examples(page):
        if text.startswith("# needs"):  # hardware; its flags at least must be sound
            flags.read_settings(parsed(shlex.split(text.replace("\\\n", ""), True)[2:])[1])
        elif text.startswith("stoker serve"):
            if page != "quickstart.md":  # that is `first_server`
                for line in text.replace("\\\n", "").splitlines():
                    serves_an_answer(*shlex.split(line)[2:])
        elif not text.startswith("make "):  # test_install.py runs those
            said = run(kind, text, first_server, tmp_path)
            check_example(kind, text, said, tmp_path)
            printed += said
    if page == "deployments.md":
        for shown in re.findall(r"```text\n(.*?)```", PAGES[page], re.DOTALL):
            assert shown in printed


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    folder = PATHS[page].parent
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = folder / (target or page)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_links_to_every_page():
    for path in ROOT.glob("docs/*.md"):
        assert f"(docs/{path.name})" in PAGES["README.md"]


def test_every_flag_is_documented():
    def named(text):
        return set(re.findall(r"`--(?:\[no-\])?([a-z][a-z0-9-]+)", text))

    real = set(
        re.findall(r"--(?:no-)?([a-z0-9-]+)", " ".join(parsed([])[0]._option_string_actions))
    )
    assert named(PAGES["usage.md"] + PAGES["parallelism.md"] + PAGES["vllm.md"]) == real - {"help"}
    assert {flag(name)[2:] for name in UNUSED_FLAGS} <= named(PAGES["vllm.md"])


@pytest.mark.parametrize("page", ["architecture.md", "extending.md"])
def test_the_pages_about_the_source_name_files_and_code_that_exist(page):
    quoted = re.findall(r"`([^`\n]+)`", PAGES[page])
    paths = [each for each in quoted if re.fullmatch(r"\w+/[\w/]*(\.(py|h|cpp))?", each)]
    roots = [ROOT, ROOT / "src/stoker", ROOT / "csrc"]
    assert paths and not [each for each in paths if not any((r / each).exists() for r in roots)]

    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("csrc/**/*.h"), *ROOT.glob("tests/**/*.py")]
    words = {word for file in files for word in re.findall(r"\w+", file.read_text())}
    names = [each for each in quoted if re.fullmatch(r"\w+(\.\w+)?", each)]
    assert not [name for name in names if not words.issuperset(name.split("."))]


def test_the_extending_page_shows_a_family_whole():
    source, test_line = re.findall(r"```(?:py|text)\n(.*?)```", PAGES["extending.md"], re.DOTALL)
    assert source == (ROOT / "src/stoker/models/families/smollm3.py").read_text()
    assert test_line in (ROOT / "tests/support/checkpoints/families.py").read_text()


def test_the_table_of_models_is_that_of_the_registry():
    assert with_current_table(PAGES["models.md"]) == PAGES["models.md"]
