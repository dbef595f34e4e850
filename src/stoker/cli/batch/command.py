"""`stoker run-batch`: sends a file of requests in OpenAI's batch format to a server."""

import argparse
import asyncio
import contextlib
import uuid
from pathlib import Path
from typing import Any

from tqdm import tqdm

from stoker.args import flags
from stoker.args.parser import Parser, positive
from stoker.cli.batch.output_file import OutputFile, is_custom_id, make_record
from stoker.cli.client.event_loop import run_async
from stoker.cli.client.http import CHAT, COMPLETIONS, Client, Json, error_message
from stoker.cli.client.jsonl import Line, json_lines
from stoker.cli.client.temp_server import temporary_server
from stoker.cli.terminal import note
from stoker.contract.errors import StartupError, short_repr
from stoker.contract.files import user_path, writing
from stoker.contract.pooling import POOLING_PATHS
from stoker.system.streams import stop_waiting_for_stderr

ROUTES = (CHAT, COMPLETIONS, "/v1/responses", "/v1/messages", *POOLING_PATHS)
MAX_ATTEMPTS = 60  # in a row that get a 429, while no other request is answered either
MAX_RETRY_SECONDS = 60
MAX_ERRORS_SHOWN = 5
# A record holds one complete reply, so these fields are removed from each request.
_DROPPED_FIELDS = ("stream", "stream_options", "background")


def add_arguments(parser: Parser) -> None:
    parser.usage = "stoker run-batch MODEL -i IN.jsonl -o OUT.jsonl [options]"
    parser.description = (
        "Answer a file of requests in OpenAI's batch format, with any flags of `stoker serve`.\n"
        "Run again, it keeps the answers that are in the output already."
    )
    add = parser.add_argument_group("batch").add_argument
    flags.add_arguments(parser, shown=("model_tag", "config"))
    add("--input-file", "-i", type=user_path, metavar="FILE", help="a request on each line")
    add("--output-file", "-o", type=user_path, metavar="FILE", help="a record for each request")
    add("--url", help="a running server to use, in place of MODEL")
    add(
        "--max-concurrency",
        type=positive,
        default=256,
        metavar="N",
        help="the most requests in flight (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    input_path = args.input_file
    output_path = args.output_file
    if not input_path or not output_path:
        raise StartupError("name both files: stoker run-batch MODEL -i IN.jsonl -o OUT.jsonl")
    lines = _read_requests(input_path)
    if not lines:
        raise StartupError(f"{input_path} holds no requests")
    with writing(output_path):
        if output_path.exists() and output_path.samefile(input_path):
            raise StartupError(f"{output_path} is the input; the output needs a file of its own")
        output = OutputFile(output_path, lines)

    pending = [line for line in lines if line.number not in output.records]
    try:
        for line in pending:
            if line.error:
                message = f"{input_path}, line {line.number}: {line.error}"
                output.add(line, make_record(line, response=None, error=message))
        if valid_lines := [line for line in pending if not line.error]:
            with _find_or_start_server(args, valid_lines) as client:
                stop_waiting_for_stderr()  # This starts threads, so it must follow the fork.
                run_async(_send_all(client, valid_lines, output, args))
    except KeyboardInterrupt:
        note(f"Stopped at {len(output.records)} of {len(lines)}. Run it again to go on.")
        raise
    finally:
        output.close()
    _print_summary(output, num_resumed=len(lines) - len(pending))
    return 0


def _read_requests(path: Path) -> list[Line]:
    """Returns the file's lines, with `error` set on each that is not a valid request."""
    first_uses: dict[str | int, int] = {}  # the number of the first line with each custom_id
    lines = []
    for line in json_lines(path):
        custom_id = line.fields.get("custom_id")
        if line.error:
            error = line.error
        elif not is_custom_id(custom_id):
            error = "custom_id must be a string"
        elif custom_id in first_uses:
            first_use = first_uses[custom_id]
            error = f"line {first_use} has the custom_id {short_repr(custom_id)} already"
        else:
            first_uses[custom_id] = line.number
            error = _request_error(line.fields)
        lines.append(line._replace(error=error))
    return lines


def _request_error(request: Json) -> str:
    """Returns what is wrong with the request's method, URL or body, or "" if nothing is."""
    method = request.get("method")
    if str(method or "POST").strip().upper() != "POST":
        return f"method must be POST, not {short_repr(method)}"
    url = request.get("url")
    if _normalise_route(url) not in ROUTES:
        return f"url must be one of {', '.join(ROUTES)}, not {short_repr(url)}"
    if not isinstance(request.get("body"), dict):
        return "body must be a JSON object"
    if request["body"].get("encoding_format") in ("bytes", "bytes_only"):
        return "encoding_format must be float or base64, since a record is JSON"
    return ""


def _normalise_route(url: Any) -> str:
    return "/" + str(url).strip().strip("/").lower()


def _find_or_start_server(
    args: argparse.Namespace, lines: list[Line]
) -> contextlib.AbstractContextManager[Client]:
    """Without a URL or a model in `args`, this serves the one model that the requests name."""
    if args.url:
        api_key = args.api_key[0] if args.api_key else None
        return contextlib.nullcontext(Client(args.url, api_key))
    if not (args.model_tag or args.model):
        bodies = [line.fields["body"] for line in lines]
        models = {str(body["model"]) for body in bodies if body.get("model")}
        if len(models) != 1:
            raise StartupError("name a model, or a server with --url: stoker run-batch MODEL ...")
        args.model = models.pop()
    return temporary_server(args)


async def _send_all(
    client: Client, lines: list[Line], output: OutputFile, args: argparse.Namespace
) -> None:
    """Adds each line's record to the output as its reply arrives."""
    await client.list_models()  # A wrong address or key is then one error, not one for each line.
    unsent = iter(lines)  # shared by all the senders

    async def send_until_done() -> None:
        for line in unsent:
            output.add(line, await _send(client, line, args.input_file, output))
            progress.update()

    num_done = len(output.records)
    num_senders = min(args.max_concurrency, len(lines))
    total = num_done + len(lines)
    with tqdm(desc="Requests", total=total, initial=num_done, unit="req") as progress:
        await asyncio.gather(*(send_until_done() for _ in range(num_senders)))


async def _send(client: Client, line: Line, input_path: Path, output: OutputFile) -> Json:
    """Returns the line's record. While the server is overloaded, this waits and tries again."""
    route = _normalise_route(line.fields["url"])
    body = {key: value for key, value in line.fields["body"].items() if key not in _DROPPED_FIELDS}
    num_attempts = 0
    while num_attempts < MAX_ATTEMPTS:
        num_done = len(output.records)
        reply = await client.post(route, body)
        if reply.status != 429:
            break
        seconds = int(reply.retry_after) if reply.retry_after.isdecimal() else 1
        await asyncio.sleep(min(seconds, MAX_RETRY_SECONDS))
        # Each text to embed counts as load, so a batch's own requests can fill the queue for long.
        num_attempts = num_attempts + 1 if len(output.records) == num_done else 0
    response = {
        "status_code": reply.status,
        "request_id": f"req_{uuid.uuid4().hex}",
        "body": reply.body,
    }
    if reply.status == 200:
        return make_record(line, response=response)
    message = f"{input_path}, line {line.number}: {error_message(reply.body)}"
    return make_record(line, response=response, error=message)


def _print_summary(output: OutputFile, num_resumed: int) -> None:
    errors = [record["error"] for _, record in sorted(output.records.items()) if record["error"]]
    for error in errors[:MAX_ERRORS_SHOWN]:
        note(error["message"])
    if output.orphans:
        note(f"{len(output.orphans)} earlier answer(s) to other requests are kept at the end.")
    answered = f"{len(output.records) - len(errors)} answered"
    if num_resumed:
        answered += f" ({num_resumed} in an earlier run)"
    note(f"{output.path}: {answered}, {len(errors)} failed.")
