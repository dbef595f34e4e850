"""The command line's entry point."""

import logging
import re
import signal
import sys
from collections.abc import Sequence

from stoker.cli import flags, serve
from stoker.cli.parser import Parser
from stoker.contract.errors import EngineError, StartupError
from stoker.contract.settings import version


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="stoker", description="A fast, repeatable LLM inference server.")
    parser.add_argument("-v", "--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    flags.add_arguments(commands.add_parser("serve", help="serve a model over HTTP"))
    args = parser.parse_args(argv)
    if args.version:
        print(version())
        return 0
    if args.command is None:
        parser.print_help()
        return 2

    logging.basicConfig(format="%(levelname)s %(asctime)s %(message)s", datefmt="%m-%d %H:%M:%S")
    logging.getLogger("stoker").setLevel(logging.INFO)
    # Both signals unwind the stack, so the worker is ended on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        serve.run(args)
    except (StartupError, EngineError) as error:
        message = " ".join(str(error).splitlines())
        named = re.match(r"--[\w-]+", message)
        where = named and getattr(args, "origins", {}).get(named[0])
        print("stoker: error:", f"{where}: {message}" if where else message, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        pass
    return 0
