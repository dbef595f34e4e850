"""`stoker chat`."""

import re
import time

import pytest

from support.commands import Terminal, stoker
from support.files import SMOL, downloaded
from support.http.mock_server import delta, mock_server, silent_port
from support.processes import children, is_running, wait_for

PROMPT = r"> $"


def mock_reply(body):
    said = body["messages"][-1]["content"]
    if said == "refuse":
        return 400, {"error": {"message": "This model's maximum context length is 9 tokens."}}
    if said == "go on":
        return endless()
    return [
        delta(role="assistant"),
        delta(reasoning_content="Hmm."),
        delta(content="\x1b]0;title\x07You said "),
        delta("stop", content=said),
        {"choices": [], "usage": {"completion_tokens": 7}},
    ]


def endless():
    while True:
        yield delta(content="more ")
        time.sleep(0.01)


def test_a_conversation_in_a_terminal():
    with (
        mock_server(mock_reply) as server,
        Terminal("chat", "--url", server.url + "/v1/", "--system-prompt", "Hi") as screen,
    ):

        def say(keys):
            screen.type(keys)
            shown = screen.read_to(r"\r\n.*\r\n(\x1b\[\?2004h)?" + PROMPT)
            return shown, [message["content"] for message in server.bodies[-1]["messages"]]

        assert "Talking to other" in screen.read_to(PROMPT)
        shown, sent = say("één\n")
        assert "\x1b[2mHmm.\x1b[0m" in shown and "You said één" in shown
        assert "\x1b]" not in shown and re.search(r"7 tokens, [\d.]+ tokens/s", shown)
        assert "/clear starts afresh" in say("refuse\n")[0]

        screen.type("go on\n")
        screen.read_to("more more ")
        assert "stopped" in say("\x03")[0]
        _, sent = say("\x1b[200~two\rlines\x1b[201~\n")
        assert sent[:2] + sent[3::2] == ["Hi", "één", "go on", "two\nlines"]
        assert sent[2].endswith("You said één") and sent[4].startswith("more more ")

        shown, latest = say("/claer\n")
        assert "/claer is not a command" in shown and latest == sent
        say("/clear\n")
        assert say("\x1b[A" * 3 + "\n")[1] == ["Hi", "two\nlines"]  # the up arrow
        screen.type("\x04")
        assert screen.process.wait(30) == 0


@pytest.mark.full
def test_in_a_pipe_stdout_holds_only_the_answers():
    with mock_server(mock_reply) as server:
        done = stoker("chat", "--url", server.url, "--api-key", "k", input="\ufeffa\r\n\r\nb")
        assert done.stdout == "]0;titleYou said a\n]0;titleYou said b\n"
        assert "Hmm." in done.stderr and "\x1b" not in done.stderr
        assert server.calls[0][1]["Authorization"] == "Bearer k"
        assert (
            "context length" in stoker("chat", "--url", server.url, "-q", "refuse", status=1).stderr
        )
        assert "but not 'x'" in stoker("chat", "x", "--url", server.url, status=1).stderr


def test_a_model_that_is_being_served_is_not_loaded_again(server):
    flags = ["--max-tokens", 3, "--temperature", 0]
    done = stoker("chat", "m", "--port", server.port, "-q", "Hello", *flags)
    assert "serving this model already" in done.stderr and "3 tokens" in done.stderr


@pytest.mark.full
def test_its_own_server_outlives_ctrl_c_but_not_the_command():
    model = downloaded(SMOL)
    with (
        silent_port() as port,
        Terminal("chat", model, "--port", port, "--temperature", 0) as screen,
    ):
        screen.read_to(PROMPT)
        (front,) = children(screen.process.pid)
        server_pids = [front, *children(front)]
        screen.type("Write a very long story about the sea.\n")
        screen.read_to(r"sea\.[^\n]*\n.*\w+ \w+ \w+")
        screen.type("\x03")
        screen.read_to("(?s)stopped.*" + PROMPT)
        screen.type("/clear\n")
        screen.read_to("(?s)forgotten.*" + PROMPT)
        screen.type("What is the capital of France?\n")
        assert "Paris" in screen.read_to("tokens/s")
        screen.process.kill()
        wait_for(lambda: not any(map(is_running, server_pids)))
