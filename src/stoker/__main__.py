"""The command line's entry point. Only the chosen command's module is imported."""

import difflib
import importlib
import io
import logging
import os
import re
import signal
import sys
from collections.abc import Sequence

from stoker.cli.args.parser import Parser
from stoker.contract.errors import EngineError, StartupError, explained, short_repr
from stoker.contract.settings import version
from stoker.system.streams import open_missing_streams

# Each module has `add_arguments(parser)`, and `run(args)`, which returns the exit status.
COMMANDS = {
    "serve": ("stoker.cli.serve", "Serve a model over HTTP"),
    "plan": (
        "stoker.planner.command",
        "Show what a model needs and what fits, without its weights",
    ),
    "doctor": ("stoker.cli.doctor", "Check a model's kernels on this machine, without its weights"),
    "chat": ("stoker.cli.chat", "Talk to a running server, or to a model"),
    "bench": ("stoker.cli.bench.command", "Measure any OpenAI-compatible server under load"),
    "run-batch": ("stoker.cli.batch.command", "Answer a file of requests in OpenAI's batch format"),
}


def main(argv: Sequence[str] | None = None) -> int:
    open_missing_streams()
    try:
        try:
            return _run(sys.argv[1:] if argv is None else argv)
        finally:
            _flush_stdout()
    except OSError as error:  # a folder that is not ours to read, a full disk, `| head`
        quiet = isinstance(error, BrokenPipeError)
        return 128 + signal.SIGPIPE if quiet else _fail(explained(error))


def _flush_stdout() -> None:
    try:
        sys.stdout.flush()
    except OSError:  # without this it would fail again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _run(argv: Sequence[str]) -> int:
    name, *words = argv or [""]
    if name == "help" and words:
        name, words = words[0], ["--help", *words[1:]]
    if name not in COMMANDS:
        return _without_command(name)
    module, summary = COMMANDS[name]
    command = importlib.import_module(module)
    parser = Parser(prog=f"stoker {name}", description=f"{summary}.")
    command.add_arguments(parser)
    args = parser.parse_args(words)

    logging.basicConfig(format="%(levelname)s %(asctime)s %(message)s", datefmt="%m-%d %H:%M:%S")
    logging.getLogger("stoker").setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a reply may hold what the locale cannot show
    # Both signals unwind the stack, so the worker is ended on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        status: int = command.run(args)
        return status
    except (StartupError, EngineError) as error:
        message = explained(error)
        named = re.match(r"--[\w-]+", message)
        where = named and getattr(args, "origins", {}).get(named[0])
        return _fail(f"{where}: {message}" if where else message)
    except KeyboardInterrupt:
        return 0 if name == "serve" else 128 + signal.SIGINT


def _without_command(word: str) -> int:
    if word in ("-v", "--version"):
        print(version())
        return 0
    if word not in ("", "-h", "--help", "help"):
        close = difflib.get_close_matches(word.lower(), COMMANDS, 1)
        hint = f"did you mean {close[0]}?" if close else f"these are: {', '.join(COMMANDS)}"
        return _fail(f"{short_repr(word)} is not a command; {hint}", 2)
    print("usage: stoker COMMAND [options]\n\nA fast, repeatable LLM inference server.\n")
    for name, (_, summary) in COMMANDS.items():
        print(f"  {name:11}{summary}")
    print("\n`stoker COMMAND --help` lists its flags, and `stoker --version` prints the version.")
    return 0 if word else 2


def _fail(message: str, status: int = 1) -> int:
    print("stoker: error:", message, file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main())
