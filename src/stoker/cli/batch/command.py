"""`stoker run-batch`."""

import argparse
import contextlib
import time
import uuid
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from stoker.cli.args import flags
from stoker.cli.args.parser import Parser, positive
from stoker.cli.batch.output_file import Journal, make_record
from stoker.cli.client.http import CHAT, COMPLETIONS, Client, Json, error_message
from stoker.cli.client.jsonl import Line, json_lines
from stoker.cli.client.temp_server import private_server
from stoker.cli.client.threads import concurrently
from stoker.cli.terminal import note
from stoker.contract.errors import StartupError, short_repr
from stoker.contract.files import user_path, writing
from stoker.system.streams import stop_waiting_for_stderr

ROUTES = (CHAT, COMPLETIONS, "/v1/responses", "/v1/messages")
BUSY_TRIES = 60  # of a request that the server has no room for


def add_arguments(parser: Parser) -> None:
    parser.usage = "stoker run-batch MODEL -i IN.jsonl -o OUT.jsonl [options]"
    parser.description = (
        "Answer a file of requests in OpenAI's batch format, with any flags of `stoker serve`.\n"
        "Run again, it keeps the answers that are in the output already."
    )
    add = parser.add_argument_group("batch").add_argument
    flags.add_arguments(parser, shown=("model_tag", "config"))
    add("--input-file", "-i", type=user_path, metavar="FILE", help="a request on each line")
    add("--output-file", "-o", type=user_path, metavar="FILE", help="a record for each of those")
    add("--url", help="a running server to use, in place of MODEL")
    add(
        "--max-concurrency",
        type=positive,
        default=256,
        metavar="N",
        help="the most requests in flight (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    source, target = args.input_file, args.output_file
    if not source or not target:
        raise StartupError("name both files: stoker run-batch MODEL -i IN.jsonl -o OUT.jsonl")
    if not (lines := list(_checked(json_lines(source)))):
        raise StartupError(f"{source} holds no requests")
    with writing(target):
        if target.exists() and target.samefile(source):
            raise StartupError(f"{target} is the input; the output needs a file of its own")
        journal = Journal(target, lines)
    waiting = [line for line in lines if line.number not in journal.records]
    kept = len(lines) - len(waiting)
    try:
        for line in waiting:
            if line.fault:
                journal.add(
                    line, make_record(line, None, f"{source}, line {line.number}: {line.fault}")
                )
        if sound := [line for line in waiting if not line.fault]:
            _answer_all(args, sound, journal, len(lines))
    except KeyboardInterrupt:
        note(f"Stopped at {len(journal.records)} of {len(lines)}. Run it again to go on.")
        raise
    finally:
        journal.close()
    errors = [record["error"] for _, record in sorted(journal.records.items()) if record["error"]]
    for error in errors[:5]:
        note(error["message"])
    if journal.others:
        note(f"{len(journal.others)} earlier answer(s) to other requests are kept at the end.")
    earlier = f" ({kept} in an earlier run)" * bool(kept)
    note(f"{target}: {len(lines) - len(errors)} answered{earlier}, {len(errors)} failed.")
    return 0


def _answer_all(args: argparse.Namespace, lines: list[Line], journal: Journal, total: int) -> None:
    if not (args.url or args.model_tag or args.model):  # the requests may agree on one
        named = {str(line.fields["body"].get("model") or "") for line in lines} - {""}
        if len(named) != 1:
            raise StartupError("name a model, or a server with --url: stoker run-batch MODEL ...")
        args.model = named.pop()
    running = args.url and contextlib.nullcontext(
        Client(args.url, args.api_key and args.api_key[0])
    )
    with running or private_server(args) as client:
        stop_waiting_for_stderr()  # this starts threads, so it must follow the server's fork
        client.models()  # a wrong address or key is one error, not one for each line
        with tqdm(desc="Requests", total=total, initial=len(journal.records), unit="req") as bar:
            answer = partial(_answer, client, args.input_file)
            for line, record in concurrently(answer, lines, args.max_concurrency):
                journal.add(line, record)
                bar.update()


def _checked(lines: Iterator[Line]) -> Iterator[Line]:
    first_use: dict[str, int] = {}
    for line in lines:
        name, method, url, body = map(line.fields.get, ("custom_id", "method", "url", "body"))
        if line.fault:
            fault = line.fault
        elif type(name) not in (str, int):
            fault = "custom_id must be a string"
        elif (earlier := first_use.setdefault(repr(name), line.number)) != line.number:
            fault = f"line {earlier} has the custom_id {short_repr(name)} already"
        elif str(method or "POST").strip().upper() != "POST":
            fault = f"method must be POST, not {short_repr(method)}"
        elif _route(url) not in ROUTES:
            fault = f"url must be one of {', '.join(ROUTES)}, not {short_repr(url)}"
        else:
            fault = "" if isinstance(body, dict) else "body must be a JSON object"
        yield line._replace(fault=fault)


def _route(url: Any) -> str:
    return "/" + str(url).strip().strip("/").lower()


def _answer(client: Client, source: Path, line: Line) -> tuple[Line, Json]:
    whole = ("stream", "stream_options", "background")
    body = {name: value for name, value in line.fields["body"].items() if name not in whole}
    for _ in range(BUSY_TRIES):
        status, reply, wait = client.post(_route(line.fields["url"]), body)
        if status != 429:
            break
        time.sleep(min(60, int(wait)) if wait.isdecimal() else 1)
    response = {"status_code": status, "request_id": f"req_{uuid.uuid4().hex}", "body": reply}
    fault = "" if status == 200 else f"{source}, line {line.number}: {error_message(reply)}"
    return line, make_record(line, response, fault)
