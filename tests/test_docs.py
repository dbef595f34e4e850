"""The manual's examples run, and it names every flag."""

import re
import subprocess
import sys

from stoker.cli import flags
from stoker.cli.parser import Parser
from support import ROOT, SMOL, downloaded

USAGE = (ROOT / "docs/usage.md").read_text()


def test_the_python_example_runs():
    downloaded(SMOL)
    (example,) = re.findall(r"```python\n(.*?)```", USAGE, re.DOTALL)
    done = subprocess.run([sys.executable, "-c", example], capture_output=True, text=True)
    assert done.stdout.endswith("The capital of France is Paris.\n"), done.stderr


def test_every_flag_is_documented():
    parser = Parser()
    flags.add_arguments(parser)
    named = set(re.findall(r"--(?:no-)?([a-z-]+)", " ".join(parser._option_string_actions)))
    assert named - {"help"} == set(re.findall(r"`--(?:\[no-\])?([a-z-]+)", USAGE))
