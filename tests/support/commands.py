"""Runs `stoker` as a user does, in a pipe or a terminal, and parses its command lines."""

import contextlib
import json
import os
import re
import select
import shlex
import subprocess
import sys

from stoker.args import flags
from stoker.args.parser import Parser
from stoker.planner import command as plan
from support.files import PROGRAMS
from support.processes import wait_for

STOKER = [sys.executable, "-m", "stoker"]
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.endswith("API_KEY")}


def stoker(*words, status=0, **options):
    done = subprocess.run(
        [*STOKER, *map(str, words)],
        **{"capture_output": True, "text": True, "timeout": 300, "env": ENVIRONMENT} | options,
    )
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done


def stoker_with(constants):
    """Returns the command `stoker`, changed by `{module: {constant's name: value}}`."""
    by_name = {module.__name__: values for module, values in constants.items()}
    return [sys.executable, PROGRAMS / "stoker_with_constants.py", json.dumps(by_name)]


def after_shell(line, command):
    """Returns `command`, to be run by a shell after a line such as `ulimit -n 96`."""
    return ["sh", "-c", f'{line}; exec "$@"', "sh", *command]


class Terminal:
    """A command whose controlling terminal is a pseudo-terminal, so that Ctrl-C is a signal."""

    def __init__(self, *words):
        self._keys, far = os.openpty()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *STOKER, *map(str, words)],
            stdin=far,
            stdout=far,
            stderr=far,
            env=ENVIRONMENT | {"TERM": "xterm", "NO_COLOR": ""},
        )
        os.close(far)
        self._unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._keys)

    def type(self, text):
        os.write(self._keys, text.encode())

    def read_to(self, pattern):
        def found():
            with contextlib.suppress(OSError):  # the command has ended
                if select.select([self._keys], [], [], 0)[0]:
                    self._unread += os.read(self._keys, 1 << 16)
            return re.search(pattern.encode(), self._unread)

        end = wait_for(found).end()
        text, self._unread = self._unread[:end].decode(), self._unread[end:]
        assert "Traceback" not in text
        return text


def parse_flags(*words):
    parser = Parser()
    flags.add_arguments(parser)
    return parser.parse_args(list(map(str, words)))


def plan_facts(model, line=""):
    parser = Parser()
    plan.add_arguments(parser)
    args = parser.parse_args([str(model), *shlex.split(line)])
    return plan._facts(plan._read_settings(args), args.device_memory, args.memory_bandwidth)
