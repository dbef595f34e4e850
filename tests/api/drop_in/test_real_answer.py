"""x"""

import subprocess
import sys

import openai
import pytest

from support.files import SMOL, downloaded, outside_file
from support.http.server import serve


@pytest.fixture(scope="module")
def real_server():
    tools = "--enable-auto-tool-choice", "--tool-call-parser", "hermes"
    with serve(downloaded(SMOL), "--max-model-len", "2048", *tools) as running:
        yield running


def test_the_openai_client_gets_a_real_answer(real_server):
    http = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"{real_server.url}/v1", api_key="none", http_client=http)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    reply = client.chat.completions.create(model="m", messages=question, temperature=0)
    assert reply.choices[0].message.content == "The capital of France is Paris."


@pytest.mark.full
def test_the_conformance_script_passes(real_server):
    command = [
        sys.executable,
        outside_file("tools/conform"),
        str(real_server.port),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "45 passed, 0 failed\n", done.stdout + done.stderr
