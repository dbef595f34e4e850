"""`stoker chat`: a conversation in the terminal, with a running server or a temporary one."""

import argparse
import contextlib
import io
import re
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TextIO

from stoker.args import flags
from stoker.args.parser import Parser
from stoker.cli.client.event_loop import run_async
from stoker.cli.client.http import CHAT, Client, Json, ServerError, UnreachableError, server_url
from stoker.cli.client.temp_server import temporary_server
from stoker.cli.terminal import dim, note, strip_control_characters
from stoker.contract.errors import StartupError, short_repr

KEYS_HELP = "Ctrl-C stops a reply, /clear forgets the conversation, and Ctrl-D leaves."


def add_arguments(parser: Parser) -> None:
    parser.usage = "stoker chat [MODEL] [options]"
    parser.description = (
        "Talk to the server at --host and --port. If that does not serve MODEL, start one that\n"
        "does, with any flags of `stoker serve`."
    )
    parser.conflict_handler = "resolve"  # As in vLLM, -q means --quick here, not --quantization.
    add = parser.add_argument_group("conversation").add_argument
    flags.add_arguments(parser, shown=("model_tag", "host", "port", "api_key"))
    add("--url", help="the server, in place of --host and --port")
    add("--model-name", metavar="NAME", help="which of its models (default: the first)")
    add("--system-prompt", metavar="TEXT", help="the conversation's first message")
    add("--quick", "-q", metavar="MESSAGE", help="send one message, print the reply and leave")
    add("--temperature", type=float, metavar="T", help="0 is greedy (default: the model's)")
    add("--max-tokens", type=int, metavar="N", help="the longest reply")
    add("--stats", action="store_true")  # vLLM has this flag. Here the figures are always shown.


def run(args: argparse.Namespace) -> int:
    with _find_or_start_server(args) as (client, model):
        conversation = _Conversation(
            client,
            request_fields={"model": model} | flags.given(args, ("temperature", "max_tokens")),
            system_prompt=args.system_prompt,
            is_interactive=args.quick is None and sys.stdin.isatty(),
        )
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="replace")
        if args.quick is not None:
            conversation.send(args.quick)
        elif conversation.is_interactive:
            note(f"Talking to {model}.\n{KEYS_HELP}")
            conversation.handle_lines(_typed_lines())
        else:
            conversation.handle_lines(_piped_lines())
    return 0


@contextlib.contextmanager
def _find_or_start_server(args: argparse.Namespace) -> Iterator[tuple[Client, str]]:
    """Yields a client, and the name of the model to ask it for."""
    model = args.model_tag or args.model
    may_start_server = bool(model) and not args.url
    api_key = args.api_key[0] if args.api_key else None
    client = Client(args.url or server_url(args.host, args.port), api_key)
    try:
        served_names = run_async(client.list_models())
    except ServerError as error:
        if may_start_server:
            served_names = []
        elif isinstance(error, UnreachableError):
            raise StartupError(f"{error}; `stoker chat MODEL` starts a server") from None
        else:
            raise StartupError(str(error)) from None

    if may_start_server and model not in served_names:
        with temporary_server(args) as client:
            yield client, run_async(client.list_models())[0]
        return
    name = args.model_name or model or served_names[0]
    if name not in served_names:
        raise StartupError(
            f"{client.url} serves {short_repr(served_names, 200)}, but not {short_repr(name, 200)}"
        )
    if may_start_server:
        note(f"{client.url} is serving this model already, with its own settings.")
    yield client, name


def _piped_lines() -> Iterator[str]:
    for line in sys.stdin:
        text = line.strip("\ufeff\r\n")  # A piped file may begin with a byte-order mark.
        if text.strip():
            yield text


def _typed_lines() -> Iterator[str]:
    # Importing readline gives `input` line editing and a history. Not every Python has it.
    with contextlib.suppress(ImportError):
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines are one message.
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


class _Conversation:
    """Keeps the history. In a terminal, Ctrl-C or an error ends the reply, not the command."""

    def __init__(
        self,
        client: Client,
        *,
        request_fields: Json,
        system_prompt: str | None,
        is_interactive: bool,
    ) -> None:
        self.is_interactive = is_interactive
        self._client = client
        self._request_fields = request_fields
        self._system = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._turns: list[Json] = []

    def handle_lines(self, lines: Iterable[str]) -> None:
        """Runs each line that is a command such as /clear, and sends the others as messages."""
        for line in lines:
            command = line.strip().lower()
            if command in ("/exit", "/quit", "/bye"):
                return
            if command == "/clear":
                self._turns.clear()
                note("The conversation is forgotten.")
            elif command in ("/help", "/?"):
                note(KEYS_HELP)
            elif self.is_interactive and re.fullmatch("/[a-z]+", command):
                note(f"{command} is not a command. {KEYS_HELP}")
            else:
                self.send(line)

    def send(self, text: str) -> None:
        """Prints the reply. A stopped reply stays in the history; a refused message does not."""
        message = {"role": "user", "content": text}
        printer = _ReplyPrinter()
        try:
            run_async(self._stream_reply(message, printer))
        except KeyboardInterrupt:
            if not self.is_interactive:
                raise
            printer.ending = "stopped"
        except ServerError as error:
            if not self.is_interactive:
                raise
            printer.end_line()
            is_too_long = "context length" in str(error)
            note(f"{error} /clear starts afresh." if is_too_long else str(error))
            return
        printer.end_line()
        note(printer.summary())
        if printer.content or printer.ending != "stopped":
            self._turns += [message, {"role": "assistant", "content": printer.content}]

    async def _stream_reply(self, message: Json, printer: "_ReplyPrinter") -> None:
        body = self._request_fields | {"messages": [*self._system, *self._turns, message]}
        async with contextlib.aclosing(self._client.stream(CHAT, body)) as chunks:
            async for chunk in chunks:
                printer.show(chunk)


class _ReplyPrinter:
    """Prints a reply as it arrives: the answer to stdout, and the reasoning dimmed to stderr."""

    def __init__(self) -> None:
        self.content = ""  # the answer so far, without the reasoning
        self.ending = ""  # why the reply ended early, if it did
        self._start_time = time.perf_counter()
        self._chunk_times: list[float] = []  # when each chunk with text arrived
        self._num_reported_tokens = 0  # from the server's usage
        self._last_stream: TextIO | None = None  # the one with an unfinished line

    def show(self, chunk: Json) -> None:
        usage = chunk.get("usage") or {}
        self._num_reported_tokens = usage.get("completion_tokens") or self._num_reported_tokens
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            if reasoning := delta.get("reasoning") or delta.get("reasoning_content"):
                self._write(dim(strip_control_characters(reasoning), sys.stderr), sys.stderr)
            if content := delta.get("content"):
                self.content += content
                self._write(strip_control_characters(content), sys.stdout)
            if reasoning or content:
                self._chunk_times.append(time.perf_counter())
            if choice.get("finish_reason") == "length":
                self.ending = "cut at the token limit"

    def end_line(self) -> None:
        if self._last_stream:
            print(file=self._last_stream, flush=True)

    def summary(self) -> str:
        """Returns a line such as "[7 tokens, 41.0 tokens/s, first after 0.12 s]"."""
        times = self._chunk_times
        num_tokens = self._num_reported_tokens or len(times)
        parts = ["1 token" if num_tokens == 1 else f"{num_tokens} tokens"]
        if len(times) > 1:
            parts.append(f"{(num_tokens - 1) / (times[-1] - times[0]):.1f} tokens/s")
        if times:
            parts.append(f"first after {times[0] - self._start_time:.2f} s")
        if self.ending:
            parts.append(self.ending)
        return f"[{', '.join(parts)}]"

    def _write(self, text: str, stream: TextIO) -> None:
        if self._last_stream is not stream:
            self.end_line()
        self._last_stream = stream
        print(text, end="", file=stream, flush=True)
