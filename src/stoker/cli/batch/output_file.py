"""A batch's output file, from which an interrupted run goes on.

A record is appended as each request ends, and the file is put in the input's order at the end.
A record's id is a hash of its request, so one that has been edited runs again. Its earlier answer
stays in the file until there is a new one: in its own place, or inside the record of a failure.
"""

import json
import os
import re
import shutil
from hashlib import blake2b
from pathlib import Path
from typing import Any, Literal, TextIO

from stoker.cli.client.http import Json
from stoker.cli.client.jsonl import Line, json_lines
from stoker.contract.errors import StartupError
from stoker.contract.files import writing

_OWN_ID = re.compile(r"batch_req_[0-9a-f]{24}")


def make_record(line: Line, response: Json | None, fault: str) -> Json:
    code = "request_failed" if response else "invalid_request"
    name = line.fields.get("custom_id")
    return {
        "id": _record_id(line),
        "custom_id": name if type(name) in (str, int) else None,
        "response": response,
        "error": {"code": code, "message": fault, "line": line.number} if fault else None,
    }


def _record_id(line: Line) -> str:
    request = (
        [line.number] if line.fault else [line.fields[n] for n in ("custom_id", "url", "body")]
    )
    digest = blake2b(json.dumps(request, sort_keys=True).encode(), digest_size=12)
    return f"batch_req_{digest.hexdigest()}"


def _is_answer(record: Any) -> bool:
    match record:
        case {"response": {"status_code": 200}}:
            return True
    return False


def _answers(records: list[Json]) -> list[Json]:
    """Returns those that are answers, and the answers that the others hold."""
    unwrapped = (each if _is_answer(each) else each.get("earlier_answer", {}) for each in records)
    return list(filter(_is_answer, unwrapped))


def _is_current(answer: Json, line: Line) -> bool:
    """Another program's id says nothing of the request, so its answer is taken on trust."""
    name = str(answer.get("id"))
    return name == _record_id(line) or not _OWN_ID.fullmatch(name)


def _with_last_answer(record: Json, earlier: list[Json]) -> Json:
    """A failure holds the answer that it displaces, so that a `custom_id` has only one record."""
    answers = _answers(earlier)
    return (
        record | {"earlier_answer": answers[-1]} if answers and not _is_answer(record) else record
    )


class Journal:
    """Of an earlier run, only answers count as done, so a failed request is tried again."""

    def __init__(self, path: Path, lines: list[Line]) -> None:
        self._path = path
        self.records: dict[int, Json] = {}  # by the input's line number, as is the next
        self._outdated: dict[int, Json] = {}  # an earlier run's, for requests that must run again
        is_stream = str(path).startswith(("/dev/std", "/dev/fd/"))  # whatever that leads to
        self._is_file = not is_stream and (path.is_file() or not path.exists())
        earlier = self._read() if self._is_file and path.exists() else {}
        for line in lines:
            found = [] if line.fault else earlier.pop(repr(line.fields["custom_id"]), [])
            if current := [each for each in _answers(found) if _is_current(each, line)]:
                self.records[line.number] = current[-1] | {"error": None}
            elif found:
                self._outdated[line.number] = _with_last_answer(found[-1], found)
        # These answer requests that the input no longer has.
        self.others = [answer for found in earlier.values() for answer in _answers(found)[-1:]]
        self._rewrite()
        self._file = self._open(path, "a")

    def add(self, line: Line, record: Json) -> None:
        if outdated := self._outdated.get(line.number):
            record = _with_last_answer(record, [outdated])
        self.records[line.number] = record
        with writing(self._path):
            self._file.write(json.dumps(record, ensure_ascii=False) + "\n")
            self._file.flush()

    def close(self) -> None:
        with writing(self._path):
            self._file.close()
            self._rewrite()

    def _read(self) -> dict[str, list[Json]]:
        """Returns each `custom_id`'s records, oldest first. A killed run can leave several."""
        found = list(json_lines(self._path))
        torn = [line for line in found if line.fault]
        alien = [line for line in found if not line.fault and "response" not in line.fields]
        # A crash can tear a record, even the first. Anything else is not ours to overwrite.
        if alien or (
            torn == found != [] and not b'{"id": '.startswith(self._path.read_bytes()[:7])
        ):
            raise StartupError(
                f"{self._path}, line {(alien or torn)[0].number}: not a batch's record; "
                "remove the file, or choose another output"
            )
        by_name: dict[str, list[Json]] = {}
        for line in found:
            if "custom_id" in line.fields:
                by_name.setdefault(repr(line.fields["custom_id"]), []).append(line.fields)
        return by_name

    def _rewrite(self) -> None:
        """Through a second file, so that a crash leaves one or the other whole."""
        if not self._is_file:
            return
        path = self._path.resolve()
        draft = path.with_name(f".{path.name}.partial")
        placed = self._outdated | self.records
        records = [placed[number] for number in sorted(placed)] + self.others
        try:
            with self._open(draft, "w") as file:
                file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
                file.flush()
                os.fsync(file.fileno())  # or a power cut could leave the name on an empty file
            if path.exists():
                shutil.copymode(path, draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    @staticmethod
    def _open(path: Path, mode: Literal["a", "w"]) -> TextIO:
        # Half a surrogate pair is written as the JSON escape that it came from.
        return path.open(mode, encoding="utf-8", errors="backslashreplace")
