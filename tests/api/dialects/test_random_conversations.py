"""A server answers any valid conversation in every dialect."""

import pytest

from support.http.server import serve
from support.text.conversations import DIALECTS, FUNCTIONS, Talk, body, random_talk
from support.text.small_templates import ARGUMENT_TEXT


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_server_answers_any_conversation(scripted, dialect):
    for seed in range(10):
        reply = scripted.http.post(dialect, json=body(random_talk(seed, dialect), dialect))
        assert reply.status_code == 200, reply.text


def test_tools_are_taken_with_a_template_whose_markup_no_parser_reads(scripted):
    with serve(scripted.folder, "--chat-template", ARGUMENT_TEXT) as server:
        assert "tool calls hermes, in place of unknown markup" in server.log
        for dialect in DIALECTS:
            talk = Talk([{"role": "user", "content": "a"}], FUNCTIONS, None)
            reply = server.http.post(dialect, json=body(talk, dialect))
            assert reply.status_code == 200, reply.text
