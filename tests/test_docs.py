"""The manual's examples run, and it names every flag."""

import argparse
import re
import subprocess
import sys

from stoker.cli import flags
from support import ROOT, SMOL, downloaded

USAGE = (ROOT / "docs/usage.md").read_text()


def test_the_python_example_runs():
    downloaded(SMOL)
    (example,) = re.findall(r"```python\n(.*?)```", USAGE, re.DOTALL)
    done = subprocess.run([sys.executable, "-c", example], capture_output=True, text=True)
    assert done.stdout.endswith("The capital of France is Paris.\n"), done.stderr


def test_every_flag_is_documented():
    parser = argparse.ArgumentParser(add_help=False)
    flags.add_arguments(parser)
    named = set(re.findall(r"--(?:no-)?([a-z-]+)", " ".join(parser._option_string_actions)))
    assert named == set(re.findall(r"`--(?:\[no-\])?([a-z-]+)", USAGE))
