"""The command line as a whole: help, mistakes, and what `serve` prints and imports."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from stoker.__main__ import COMMANDS, main
from support.commands import stoker
from support.files import CONFIGS
from support.http.mock_server import silent_port
from support.http.server import serve
from support.processes import wait_for


@pytest.fixture
def help_of(capsys, monkeypatch):
    def run(*words):
        monkeypatch.setenv("COLUMNS", "100")
        with pytest.raises(SystemExit) as ending:
            main(words)
        assert ending.value.code == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("command", COMMANDS)
def test_help_is_short_and_grouped(help_of, command):
    lines = help_of(command, "--help").splitlines()
    assert len(lines) <= 45 and max(map(len, lines)) <= 100
    assert any(re.fullmatch(r"\w.*:", line) for line in lines)
    every_line = help_of(command, "--help=all").splitlines()
    if command == "cache":  # Its few flags all fit in the short help.
        assert every_line == lines
    else:
        assert len(every_line) > len(lines)


def test_help_on_a_word(help_of):
    text = help_of("serve", "--help=SSL")
    assert "--ssl-keyfile" in text and "--port" not in text
    assert "--api-key" in help_of("serve", "--help=access")
    assert help_of("serve", "--help=zzz") == help_of("serve", "-h") == help_of("help", "serve")


@pytest.mark.parametrize(
    "line, status, cause",
    [
        ("serv", 2, "did you mean serve?"),
        ("serve", 1, "name a model"),
        ("chat --port {port}", 1, "`stoker chat MODEL` starts a server"),
        ("chat ./absent --port {port}", 1, "there is no folder './absent'"),
        ("chat --url ftp://", 1, "is not a URL"),
        ("chat --url 127.0.0.1:99999", 1, "is not a URL"),
        ("bench --port {port}", 1, "Connection refused"),
        ("bench --port {port} --request-rate 0", 2, "--request-rate"),
        ("bench --port {port} --dataset-name sonnet", 2, "not one of random"),
        ("bench --port {port} --dataset-path absent", 1, "cannot read absent"),
        ("bench --port {port} --plot a.png", 1, ".svg"),
        ("bench some/model --port {port}", 1, "--model picks"),
        ("run-batch m -i absent", 1, "name both files"),
        ("run-batch m -i . -o out", 1, "cannot read ."),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, line, status, cause):
    with silent_port() as port:
        done = stoker(*line.format(port=port).split(), status=status, cwd=tmp_path)
    (message,) = done.stderr.splitlines()
    assert message.startswith("stoker: error: ") and cause in message


def test_a_full_disk_gets_one_line():
    with Path("/dev/full").open("w") as full:
        streams = {"capture_output": False, "stdout": full, "stderr": subprocess.PIPE}
        done = stoker("plan", CONFIGS / "tiny-qwen3-next.json", status=1, **streams)
    assert done.stderr == "stoker: error: No space left on device\n"


def test_the_start_is_told_in_ten_lines_and_its_request_works(tiny):
    with serve(tiny, "--api-key", "secret") as server:
        request = wait_for(lambda: re.search("^curl .*\n", server.log, re.MULTILINE))[0]
        lines = [line for line in server.log.splitlines() if line and "Loading w" not in line]
        assert len(lines) <= 10 and "secret" not in server.log
        for fact in (f"Model: {tiny}", "Cache: ", "Start: ", f"Open {server.url}/ "):
            assert any(fact in line for line in lines)
        phases = re.findall(r"([\d.]+) s", re.search("Start: .*", server.log)[0])
        ready = float(re.search(r"Ready in ([\d.]+) s", server.log)[1])
        assert len(phases) == 4 and sum(map(float, phases)) < ready + 0.1
        reply = subprocess.check_output(
            f"API_KEY=secret no_proxy=*; export no_proxy; {request}", shell=True
        )
    assert b'"object":"chat.completion"' in reply


def test_serve_imports_nothing_of_the_other_commands(tiny):
    with serve(tiny, command=(sys.executable, "-X", "importtime", "-m", "stoker")) as server:
        imported = set(re.findall(r"\| +(\S+)$", server.log, re.MULTILINE))
    commands = {name for name in imported if name.startswith("stoker.cli.")}
    assert "stoker.args.flags" in imported and commands <= {"stoker.cli.serve"}
    assert not imported & {"numpy", "yaml", "readline", "httpx2"}


@pytest.mark.parametrize("line", ["--help", "serve --help"])
def test_help_does_not_import_the_http_client(line):
    command = [sys.executable, "-X", "importtime", "-m", "stoker", *line.split()]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "stoker.args.parser" in log and "httpx" not in log
