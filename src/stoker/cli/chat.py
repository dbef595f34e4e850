"""`stoker chat`."""

import argparse
import contextlib
import io
import re
import sys
import time
from collections.abc import Iterator
from typing import TextIO

from stoker.cli.args import flags
from stoker.cli.args.parser import Parser
from stoker.cli.client.http import CHAT, Client, Json, ServerError, UnreachableError, address
from stoker.cli.client.temp_server import private_server
from stoker.cli.terminal import dim, harmless, note
from stoker.contract.errors import StartupError, short_repr

KEYS = "Ctrl-C stops a reply, /clear forgets the conversation, and Ctrl-D leaves."


def add_arguments(parser: Parser) -> None:
    parser.usage = "stoker chat [MODEL] [options]"
    parser.description = (
        "Talk to the server at --host and --port. If that does not serve MODEL, start one that\n"
        "does, with any flags of `stoker serve`."
    )
    parser.conflict_handler = "resolve"  # as in vLLM, -q is --quick here
    add = parser.add_argument_group("conversation").add_argument
    flags.add_arguments(parser, shown=("model_tag", "host", "port", "api_key"))
    add("--url", help="the server, in place of --host and --port")
    add("--model-name", metavar="NAME", help="which of its models (default: the first)")
    add("--system-prompt", metavar="TEXT", help="the conversation's first message")
    add("--quick", "-q", metavar="MESSAGE", help="send one message, print the reply and leave")
    add("--temperature", type=float, metavar="T", help="0 is greedy (default: the model's)")
    add("--max-tokens", type=int, metavar="N", help="the longest reply")
    add("--stats", action="store_true")  # vLLM's; they are always shown


def run(args: argparse.Namespace) -> int:
    with _server(args) as (client, model):
        given = {"model": model, "temperature": args.temperature, "max_tokens": args.max_tokens}
        settings = {name: value for name, value in given.items() if value is not None}
        opening = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
        history: list[Json] = list(opening)
        typed = args.quick is None and sys.stdin.isatty()
        if typed:
            note(f"Talking to {model}.\n{KEYS}")
        for text in _lines(typed) if args.quick is None else [args.quick]:
            command = text.strip().lower() if args.quick is None else ""
            if command in ("/exit", "/quit", "/bye"):
                break
            if command == "/clear":
                history = list(opening)
                note("The conversation is forgotten.")
            elif command in ("/help", "/?"):
                note(KEYS)
            elif typed and re.fullmatch("/[a-z]+", command):
                note(f"{command} is not a command. {KEYS}")
            else:
                _exchange(client, settings, history, text, typed=typed)
    return 0


@contextlib.contextmanager
def _server(args: argparse.Namespace) -> Iterator[tuple[Client, str]]:
    """A client, and the name of the model to ask for."""
    model = args.model_tag or args.model
    client = Client(args.url or address(args.host, args.port), args.api_key and args.api_key[0])
    may_start, names = bool(model and not args.url), []
    try:
        names = client.models()
    except ServerError as error:
        if not may_start:
            hint = "; `stoker chat MODEL` starts a server" * isinstance(error, UnreachableError)
            raise StartupError(f"{error}{hint}") from None
    if may_start and model not in names:
        with private_server(args) as client:
            yield client, client.models()[0]
        return
    if (name := args.model_name or model or names[0]) not in names:
        raise StartupError(
            f"{client.url} serves {short_repr(names, 200)}, but not {short_repr(name, 200)}"
        )
    if may_start:
        note(f"{client.url} is serving this model already, with its own settings.")
    yield client, name


def _lines(typed: bool) -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    if not typed:
        yield from filter(str.strip, (line.strip("\ufeff\r\n") for line in sys.stdin))
        return
    with contextlib.suppress(ImportError):  # `input` then has editing, and arrows for history
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
    while True:
        try:
            print()
            text = input("> ")
        except KeyboardInterrupt:
            note("\nCtrl-D or /exit leaves.")
        except EOFError:
            print()
            return
        else:
            if text.strip():
                yield text


def _exchange(
    client: Client, settings: Json, history: list[Json], text: str, *, typed: bool
) -> None:
    """What was said of a stopped reply stays in the history. A refused message does not."""
    asked, reply = {"role": "user", "content": text}, _Reply()
    try:
        for chunk in client.stream(CHAT, settings | {"messages": [*history, asked]}):
            reply.show(chunk)
    except KeyboardInterrupt:
        if not typed:
            raise
        reply.ending = "stopped"
    except ServerError as error:
        if not typed:
            raise
        reply.end_line()
        note(f"{error}{' /clear starts afresh.' * ('context length' in str(error))}")
        return
    reply.end_line()
    note(reply.summary())
    if reply.text or reply.ending != "stopped":
        history += [asked, {"role": "assistant", "content": reply.text}]


class _Reply:
    """Prints a reply as it comes: the answer to stdout, and reasoning dimmed to stderr."""

    def __init__(self) -> None:
        self.text = self.ending = ""
        self._began = time.perf_counter()
        self._times: list[float] = []  # of the chunks that held text
        self._tokens = 0
        self._open: TextIO | None = None  # the stream that was last written to

    def show(self, chunk: Json) -> None:
        self._tokens = (chunk.get("usage") or {}).get("completion_tokens") or self._tokens
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            if thought := delta.get("reasoning") or delta.get("reasoning_content"):
                self._write(dim(harmless(thought), sys.stderr), sys.stderr)
            if text := delta.get("content"):
                self.text += text
                self._write(harmless(text), sys.stdout)
            if thought or text:
                self._times.append(time.perf_counter())
            if choice.get("finish_reason") == "length":
                self.ending = "cut at the token limit"

    def end_line(self) -> None:
        if self._open:
            print(file=self._open, flush=True)

    def summary(self) -> str:
        tokens = self._tokens or len(self._times)
        facts = [f"{tokens} token{'s' * (tokens != 1)}"]
        if len(self._times) > 1:
            facts.append(f"{(tokens - 1) / (self._times[-1] - self._times[0]):.1f} tokens/s")
        if self._times:
            facts.append(f"first after {self._times[0] - self._began:.2f} s")
        return f"[{', '.join(filter(None, [*facts, self.ending]))}]"

    def _write(self, text: str, stream: TextIO) -> None:
        if self._open is not stream:
            self.end_line()
        self._open = stream
        print(text, end="", file=stream, flush=True)
