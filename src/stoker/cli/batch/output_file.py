"""The output file of a batch, from which an interrupted run resumes.

Each line of the file is a *record*. An *answer* is a record whose response has the status 200.

A record is appended as each request ends, and the file is put in the input's order at the end.
A record's id is a hash of its request, so a request that has been edited runs again. Its earlier
answer stays in the file until there is a new one, either in its own place or as the
`earlier_answer` of a failure's record.
"""

import json
import os
import re
import shutil
from hashlib import blake2b
from pathlib import Path
from typing import Any, Literal, TextIO, TypeGuard

from stoker.cli.client.http import Json
from stoker.cli.client.jsonl import Line, json_lines
from stoker.contract.errors import StartupError
from stoker.contract.files import writing

_STOKER_RECORD_ID = re.compile(r"batch_req_[0-9a-f]{24}")
_RECORD_START = b'{"id": '  # how each record that is written here begins


def is_custom_id(value: Any) -> TypeGuard[str | int]:
    return isinstance(value, str | int) and not isinstance(value, bool)


def make_record(line: Line, *, response: Json | None, error: str = "") -> Json:
    """Returns the record for a line of the input. `response` is None if the line was not sent."""
    custom_id = line.fields.get("custom_id")
    error_code = "request_failed" if response else "invalid_request"
    return {
        "id": _record_id(line),
        "custom_id": custom_id if is_custom_id(custom_id) else None,
        "response": response,
        "error": {"code": error_code, "message": error, "line": line.number} if error else None,
    }


class OutputFile:
    """Opens the file, and keeps an earlier run's answers. Its failed requests must run again."""

    def __init__(self, path: Path, input_lines: list[Line]) -> None:
        self.path = path
        # These two are keyed by the line number in the input.
        self.records: dict[int, Json] = {}  # for the lines that are done
        self._outdated: dict[int, Json] = {}  # from an earlier run, for lines that must run again
        self.orphans: list[Json] = []  # answers to requests that the input no longer has

        # /dev/stdout is only appended to, even when it has been redirected to a regular file.
        is_stream = str(path).startswith(("/dev/std", "/dev/fd/"))
        self._is_regular_file = not is_stream and (path.is_file() or not path.exists())
        if self._is_regular_file and path.exists():
            self._resume(input_lines)
        self._rewrite_in_order()
        self._file = _open(path, "a")

    def add(self, line: Line, record: Json) -> None:
        if outdated := self._outdated.get(line.number):
            record = _with_earlier_answer(record, [outdated])
        self.records[line.number] = record
        with writing(self.path):
            _write_record(self._file, record)
            self._file.flush()

    def close(self) -> None:
        with writing(self.path):
            self._file.close()
            self._rewrite_in_order()

    def _resume(self, input_lines: list[Line]) -> None:
        """Divides the records of an earlier run into those that are done, outdated and orphans."""
        records_by_id = _read_records(self.path)
        for line in input_lines:
            if line.error:
                continue
            earlier = records_by_id.pop(repr(line.fields["custom_id"]), [])
            current = [answer for answer in _answers_in(earlier) if _is_answer_to(answer, line)]
            if current:
                self.records[line.number] = current[-1] | {"error": None}
            elif earlier:
                self._outdated[line.number] = _with_earlier_answer(earlier[-1], earlier)
        for unclaimed in records_by_id.values():
            if answers := _answers_in(unclaimed):
                self.orphans.append(answers[-1])

    def _rewrite_in_order(self) -> None:
        """Writes a new file and renames it, so that a crash leaves the old or the new one whole."""
        if not self._is_regular_file:
            return
        path = self.path.resolve()
        new_path = path.with_name(f".{path.name}.partial")
        by_line_number = self._outdated | self.records
        records = [by_line_number[number] for number in sorted(by_line_number)] + self.orphans
        try:
            with _open(new_path, "w") as file:
                for record in records:
                    _write_record(file, record)
                file.flush()
                os.fsync(file.fileno())  # Otherwise a power cut could leave an empty file.
            if path.exists():
                shutil.copymode(path, new_path)
            new_path.replace(path)
        finally:
            new_path.unlink(missing_ok=True)


def _read_records(path: Path) -> dict[str, list[Json]]:
    """Returns the records of each `custom_id`, oldest first. A killed run can leave several.

    The keys are `repr(custom_id)`, since another program's file may hold any JSON value there.
    """
    lines = list(json_lines(path))
    _refuse_other_files(path, lines)
    records_by_id: dict[str, list[Json]] = {}
    for line in lines:
        if "custom_id" in line.fields:
            records_by_id.setdefault(repr(line.fields["custom_id"]), []).append(line.fields)
    return records_by_id


def _refuse_other_files(path: Path, lines: list[Line]) -> None:
    """Raises unless the file is a batch's output, so that no other file is overwritten."""
    wrong_lines = [line for line in lines if not line.error and "response" not in line.fields]
    if all(line.error for line in lines):
        # A crash can cut even the first record short, but what is left begins as a record does.
        first_bytes = path.read_bytes()[: len(_RECORD_START)]
        if not _RECORD_START.startswith(first_bytes):
            wrong_lines = lines
    if wrong_lines:
        raise StartupError(
            f"{path}, line {wrong_lines[0].number}: not a batch's record; "
            "remove the file, or choose another output"
        )


def _record_id(line: Line) -> str:
    if line.error:
        identity = [line.number]
    else:
        identity = [line.fields[name] for name in ("custom_id", "url", "body")]
    digest = blake2b(json.dumps(identity, sort_keys=True).encode(), digest_size=12)
    return f"batch_req_{digest.hexdigest()}"


def _is_answer(record: Any) -> bool:
    match record:
        case {"response": {"status_code": 200}}:
            return True
    return False


def _answers_in(records: list[Json]) -> list[Json]:
    """Returns the records that are answers, and the `earlier_answer` of those that are not."""
    answers = []
    for record in records:
        if _is_answer(record):
            answers.append(record)
        elif _is_answer(record.get("earlier_answer")):
            answers.append(record["earlier_answer"])
    return answers


def _is_answer_to(answer: Json, line: Line) -> bool:
    """Returns whether the request is unchanged. An answer from another program is trusted."""
    record_id = str(answer.get("id"))
    return record_id == _record_id(line) or not _STOKER_RECORD_ID.fullmatch(record_id)


def _with_earlier_answer(record: Json, earlier: list[Json]) -> Json:
    """Stores the last earlier answer inside a failure, so that a `custom_id` has one record."""
    answers = _answers_in(earlier)
    if answers and not _is_answer(record):
        return record | {"earlier_answer": answers[-1]}
    return record


def _open(path: Path, mode: Literal["a", "w"]) -> TextIO:
    # "backslashreplace" writes a lone surrogate as the JSON escape that it came from.
    return path.open(mode, encoding="utf-8", errors="backslashreplace")


def _write_record(file: TextIO, record: Json) -> None:
    file.write(json.dumps(record, ensure_ascii=False) + "\n")
