"""`stoker run-batch`."""

import json
import shutil
import signal
import subprocess
import threading

import pytest

from support.commands import ENVIRONMENT, STOKER, stoker
from support.files import ROOT
from support.http.mock_server import mock_server, silent_port
from support.marks import full
from support.processes import wait_for

MESSAGES = [{"role": "user", "content": "a\u2028b"}]


def line(name, url="/v1/completions", **body):
    request = {"custom_id": name, "method": "POST", "url": url, "body": body or {"prompt": name}}
    return json.dumps(request, ensure_ascii=False)


def records(path):
    return [json.loads(each) for each in path.read_bytes().splitlines()]


def echo(body):
    return 200, {"said": body["prompt"]}


def stalling_at(prompt, released):
    """Returns an `echo` that holds its reply to `prompt` until the event `released` is set."""

    def answer(body):
        if body["prompt"] == prompt:
            released.wait(60)
        return echo(body)

    return answer


@pytest.fixture
def files(tmp_path):
    """Gives the paths of the input and the output."""
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


def run(files, *words, **options):
    return stoker("run-batch", "-i", files[0], "-o", files[1], *words, **options)


def test_bad_lines_get_records_and_the_rest_are_answered_in_order(tiny, server, files):
    ask = {"max_tokens": 5, "temperature": 0}
    lines = [
        line("chat", "/v1/chat/completions", messages=MESSAGES, stream=True, **ask),
        "",
        '{"custom_id": "torn", ',
        line("text", prompt="é", **ask),
        line("text"),
        "[1]",
        line("speech", "/v1/audio/speech"),
        line("hot", prompt="a", temperature=-1),
        line(None),
        "LATIN",
        line("response", "/v1/responses", input="a", max_output_tokens=2),
    ]
    files[0].write_bytes("\r\n".join(lines).encode("utf-8-sig").replace(b"LATIN", b'"\xe9"'))
    done = run(files, "--model", tiny, "--max-model-len", 512)
    assert "100%" in done.stderr and "3 answered, 7 failed" in done.stderr
    found = records(files[1])
    assert [each["error"] and each["error"]["line"] for each in found] == [
        None,
        3,
        None,
        5,
        6,
        7,
        8,
        9,
        10,
        None,
    ]
    causes = ["not valid JSON", "line 4 has", "object", "url", "temperature", "custom_id", "UTF-8"]
    for error, cause in zip(filter(None, (each["error"] for each in found)), causes, strict=True):
        assert f"in.jsonl, line {error['line']}: " in error["message"] and cause in error["message"]
    assert (found[6]["custom_id"], found[6]["response"]["status_code"]) == ("hot", 400)
    want = server.post("/v1/chat/completions", messages=MESSAGES, **ask)["choices"]
    assert (found[0]["custom_id"], found[0]["response"]["body"]["choices"]) == ("chat", want)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_second_run_keeps_what_is_done(files, number):
    released = threading.Event()
    files[0].write_text("\n".join(map(line, "abcd")), encoding="utf-16")
    with mock_server(stalling_at("b", released)) as server:
        words = ["run-batch", "-i", files[0], "-o", files[1], "--url", server.url]
        first = subprocess.Popen([*STOKER, *words], stderr=subprocess.PIPE, env=ENVIRONMENT)
        wait_for(lambda: files[1].exists() and files[1].read_text().count("\n") == 3)
        first.send_signal(number)
        assert b"Traceback" not in first.communicate(timeout=30)[1] and first.returncode
        released.set()
        before = {each["custom_id"]: each for each in records(files[1])}
        with files[1].open("a") as file:
            file.write('{"id": "batch_req_torn", "custom_id": "b", "resp')
        files[0].write_text("\n".join([*map(line, "abc"), line("d", prompt="edited")]))
        server.bodies.clear()
        assert "4 answered (2 in an earlier run)" in run(files, "--url", server.url).stderr
        assert sorted(body["prompt"] for body in server.bodies) == ["b", "edited"]
    after = records(files[1])
    assert [each["response"]["body"]["said"] for each in after] == ["a", "b", "c", "edited"]
    assert after[::2] == [before["a"], before["c"]]
    run(files, "./not-even-loaded")
    assert records(files[1]) == after


def test_an_answer_stays_until_there_is_a_new_one(files):
    def picky(body):
        return (400, {"error": "no"}) if body["prompt"] == "refused" else echo(body)

    def ask(*prompts):
        files[0].write_text("\n".join(line(f"r{n}", prompt=p) for n, p in enumerate(prompts)))

    with mock_server(picky) as server, silent_port() as port:
        ask("a", "b")
        run(files, "--url", server.url)
        written = files[1].read_bytes()
        first = records(files[1])

        ask("refused", "edited")
        run(files, "./no-such-model", status=1)
        run(files, "--url", f"127.0.0.1:{port}", status=1)
        assert files[1].read_bytes() == written

        for _ in range(2):
            assert "1 failed" in run(files, "--url", server.url).stderr
            failed, replaced = records(files[1])
            assert failed["error"]["line"] == 1 and failed["earlier_answer"] == first[0]
            assert replaced["response"]["body"] == {"said": "edited"}
            assert "earlier_answer" not in replaced

        ask("a", "edited")
        run(files, "./not-even-loaded")
        assert records(files[1]) == [first[0], replaced]


@pytest.mark.parametrize("number", [full(signal.SIGINT), signal.SIGKILL])
def test_a_run_that_is_cut_short_keeps_the_answers_that_it_has_not_replaced(files, number):
    released = threading.Event()

    def said():
        return [each["response"]["body"]["said"] for each in records(files[1])]

    with mock_server(stalling_at("new b", released)) as server:
        files[0].write_text("\n".join(map(line, "ab")))
        run(files, "--url", server.url)
        files[0].write_text("\n".join(line(name, prompt=f"new {name}") for name in "ab"))
        words = ["run-batch", "-i", files[0], "-o", files[1], "--url", server.url]
        with subprocess.Popen([*STOKER, *words], env=ENVIRONMENT) as second:
            wait_for(lambda: "new a" in files[1].read_text())
            second.send_signal(number)
        assert said() == (["new a", "b"] if number == signal.SIGINT else ["a", "b", "new a"])
        released.set()
        assert "(1 in an earlier run)" in run(files, "--url", server.url).stderr
    assert said() == ["new a", "new b"]


def test_the_output_of_the_first_release_still_opens(files):
    shutil.copy(ROOT / "tests/vectors/batch-output-1.jsonl", files[1])
    answered, edited, refused, other = records(files[1])
    assert refused["error"] and other["custom_id"] == "gone"
    files[0].write_text("\n".join([line("a"), line("b", prompt="edited"), line("c")]))
    with mock_server(echo) as server:
        run(files, "--url", server.url)
    assert sorted(body["prompt"] for body in server.bodies) == ["c", "edited"]
    after = records(files[1])
    assert [each["response"]["body"]["said"] for each in after] == ["a", "edited", "c", "gone"]
    assert (after[0], after[3]) == (answered, other) and after[1]["id"] != edited["id"]


@pytest.mark.full
def test_a_busy_server_is_waited_for_and_a_failure_is_tried_again(files):
    statuses = [429, 429, 500, 200]
    files[0].write_text(line("a"))
    with mock_server(lambda body: (statuses.pop(0), {})) as server:
        for status in (500, 200):
            run(files, "--url", server.url)
            assert [each["response"]["status_code"] for each in records(files[1])] == [status]


@pytest.mark.full
def test_no_other_file_is_overwritten(files):
    files[0].write_text(line("a"))
    assert "is the input" in run((files[0], files[0]), "m", status=1).stderr
    for content in ("my notes\n", '{\n  "port": 1\n}', line("b")):
        files[1].write_text(content)
        assert "out.jsonl, line 1: not a batch's record" in run(files, "m", status=1).stderr
        assert files[1].read_text() == content
    assert "cannot write" in run((files[0], files[0] / "out"), "m", status=1).stderr
    with mock_server(echo) as server:
        printed = run((files[0], "/dev/stdout"), "--url", server.url).stdout
    assert json.loads(printed)["custom_id"] == "a"
