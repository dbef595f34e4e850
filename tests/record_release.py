"""Records this checkout's public surface, for `e2e/test_release.py`. Run it at a release:

.venv/bin/python tests/record_release.py > tests/vectors/release-N.json
"""

import json
import sys
import tempfile
from pathlib import Path

import stoker
from support.checkpoints.scripted import write_scripted
from support.http.server import serve
from support.public_surface import config_values, flags, metrics, python_names, replies, routes


def record():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        says = write_scripted(folder)
        with stoker.LLM(folder) as llm:
            parts = {"flags": flags() | config_values(folder), "python": python_names(llm)}
        with serve(folder) as server:
            server.says = says
            parts |= {"http": replies(server) | routes(server), "metrics": metrics(server)}
    lines = [
        f'"{part}": {{\n'
        + ",\n".join(f"{json.dumps(k)}: {json.dumps(sorted({*v}))}" for k, v in found.items())
        for part, found in parts.items()
    ]
    sys.stdout.write("{\n" + "\n},\n".join(lines) + "\n}\n}\n")


if __name__ == "__main__":
    record()
