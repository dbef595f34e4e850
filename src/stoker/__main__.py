"""The command line's entry point. Only the chosen command's module is imported."""

import argparse
import difflib
import importlib
import io
import logging
import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import NamedTuple

from stoker.args.parser import Parser
from stoker.contract.errors import EngineError, StartupError, explained, short_repr
from stoker.contract.settings import version
from stoker.system.streams import open_missing_streams

USAGE_ERROR = 2  # the exit status that argparse uses


class Command(NamedTuple):
    module: str  # has `add_arguments(parser)`, and `run(args)`, which returns the exit status
    summary: str


COMMANDS = {
    "serve": Command("stoker.cli.serve", "Serve a model over HTTP"),
    "plan": Command(
        "stoker.planner.command",
        "Show what a model needs and what fits, without its weights",
    ),
    "doctor": Command(
        "stoker.cli.doctor", "Check a model's kernels on this machine, without its weights"
    ),
    "cache": Command("stoker.cli.cache", "List or prune the cache of packed weights"),
    "chat": Command("stoker.cli.chat", "Talk to a running server, or to a model"),
    "bench": Command("stoker.cli.bench.command", "Measure any OpenAI-compatible server under load"),
    "run-batch": Command(
        "stoker.cli.batch.command", "Answer a file of requests in OpenAI's batch format"
    ),
}


def main(argv: Sequence[str] | None = None) -> int:
    open_missing_streams()
    try:
        try:
            return _run(sys.argv[1:] if argv is None else argv)
        finally:
            _flush_stdout()
    except BrokenPipeError:  # The reader has left, as `| head` does.
        return 128 + signal.SIGPIPE
    except OSError as error:  # This may be a full disk, or a folder that cannot be read.
        return _fail(explained(error))


def _flush_stdout() -> None:
    """Flushes now, so that a failure to write gets a one-line error."""
    try:
        sys.stdout.flush()
    except OSError:
        # Python flushes again at exit, and would print a traceback if that failed too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _run(argv: Sequence[str]) -> int:
    name, *words = argv or [""]
    if name == "help" and words:  # `stoker help serve` means `stoker serve --help`.
        name = words[0]
        words[0] = "--help"
    if name not in COMMANDS:
        return _run_without_command(name)
    module = importlib.import_module(COMMANDS[name].module)
    parser = Parser(prog=f"stoker {name}", description=f"{COMMANDS[name].summary}.")
    module.add_arguments(parser)
    args = parser.parse_args(words)

    logging.basicConfig(format="%(levelname)s %(asctime)s %(message)s", datefmt="%m-%d %H:%M:%S")
    logging.getLogger("stoker").setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A reply may hold what the locale cannot encode.
    # SIGTERM raises KeyboardInterrupt as Ctrl-C does, so that the workers are ended on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        status: int = module.run(args)
        return status
    except (StartupError, EngineError) as error:
        return _fail(_with_config_line(explained(error), args))
    except KeyboardInterrupt:
        return 0 if name == "serve" else 128 + signal.SIGINT  # A signal is a server's normal end.


def _with_config_line(message: str, args: argparse.Namespace) -> str:
    """Adds the file and line to a message that begins with a flag that `--config` set."""
    origins = getattr(args, "origins", {})
    flag = re.match(r"--[\w-]+", message)
    if flag and flag[0] in origins:
        return f"{origins[flag[0]]}: {message}"
    return message


def _run_without_command(word: str) -> int:
    """Handles a first argument that is not a command: a request for help, or a mistake."""
    if word in ("-v", "--version"):
        print(version())
        return 0
    if word not in ("", "-h", "--help", "help"):
        similar = difflib.get_close_matches(word.lower(), COMMANDS, n=1)
        hint = f"did you mean {similar[0]}?" if similar else f"these are: {', '.join(COMMANDS)}"
        return _fail(f"{short_repr(word)} is not a command; {hint}", status=USAGE_ERROR)
    print("usage: stoker COMMAND [options]\n\nA fast, repeatable LLM inference server.\n")
    for name, command in COMMANDS.items():
        print(f"  {name:11}{command.summary}")
    print("\n`stoker COMMAND --help` lists its flags, and `stoker --version` prints the version.")
    return 0 if word else USAGE_ERROR


def _fail(message: str, status: int = 1) -> int:
    print("stoker: error:", message, file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main())
