"""A batch's output file, from which an interrupted run goes on.

A record is appended as each request ends, and the file is put in the input's order at the end.
A record's id is a hash of its request, so one that has been edited runs again.
"""

import json
import re
import shutil
from collections.abc import Iterator
from hashlib import blake2b
from pathlib import Path
from typing import Literal, TextIO

from stoker.cli.client import Json
from stoker.cli.lines import Line, json_lines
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


class Journal:
    """Only answers are kept from an earlier run, so a failed request is tried again."""

    def __init__(self, path: Path, lines: list[Line]) -> None:
        self._path = path
        self.records: dict[int, Json] = {}  # by the input's line number
        is_stream = str(path).startswith(("/dev/std", "/dev/fd/"))  # whatever that leads to
        self._is_file = not is_stream and (path.is_file() or not path.exists())
        earlier = dict(self._answers()) if self._is_file and path.exists() else {}
        for line in lines:
            record = None if line.fault else earlier.pop(repr(line.fields["custom_id"]), None)
            name = str(record and record.get("id"))
            if record and (name == _record_id(line) or not _OWN_ID.fullmatch(name)):
                self.records[line.number] = record | {"error": None}
        self.others = list(earlier.values())  # answers to requests that the input no longer has
        self._rewrite()
        self._file = self._open(path, "a")

    def add(self, line: Line, record: Json) -> None:
        with writing(self._path):
            self._file.write(json.dumps(record, ensure_ascii=False) + "\n")
            self._file.flush()
        self.records[line.number] = record

    def close(self) -> None:
        with writing(self._path):
            self._file.close()
            self._rewrite()

    def _answers(self) -> Iterator[tuple[str, Json]]:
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
        for line in found:
            match line.fields:
                case {"custom_id": name, "response": {"status_code": 200}}:
                    yield repr(name), line.fields

    def _rewrite(self) -> None:
        """Through a second file, so that a crash leaves one or the other whole."""
        if not self._is_file:
            return
        path = self._path.resolve()
        draft = path.with_name(f".{path.name}.partial")
        records = [record for _, record in sorted(self.records.items())] + self.others
        with self._open(draft, "w") as file:
            file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)

    @staticmethod
    def _open(path: Path, mode: Literal["a", "w"]) -> TextIO:
        # Half a surrogate pair is written as the JSON escape that it came from.
        return path.open(mode, encoding="utf-8", errors="backslashreplace")
