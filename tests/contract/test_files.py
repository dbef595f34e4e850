"""The user's text files, in the encodings that editors and shells save them in."""

import pytest

from stoker.cli.client.jsonl import Line, json_lines
from stoker.contract.errors import StartupError
from stoker.contract.files import read_json, read_text

MARKED = ["utf-8", "utf-16-le", "utf-16-be"]


@pytest.mark.parametrize("mark, encoding", [("", "utf-8"), *(("\ufeff", each) for each in MARKED)])
def test_every_encoding_gives_the_same_text_and_lines(tmp_path, mark, encoding):
    text = '{"a": "é\u2028日本😀\ufffd"}\r\n\r\n{"b": 1}\r\ufeff{"c": 2}\n'
    (path := tmp_path / "file").write_bytes((mark + text).encode(encoding))
    assert read_text(path) == text.replace("\r\n", "\n")
    want = [Line(1, {"a": "é\u2028日本😀\ufffd"}), Line(3, {"b": 1}), Line(4, {"c": 2})]
    assert list(json_lines(path)) == want


@pytest.mark.parametrize(
    "data",
    [
        b'{"a": 1}\n{"b": "caf\xe9"}\n{"c": 3}',
        b'\xef\xbb\xbf{"a": 1}\n{"b": "\xe6\x97\n{"c": 3}',
        '\ufeff{"a": 1}\n{"b": "\ud83d"}\n{"c": 3}'.encode("utf-16-le", "surrogatepass"),
    ],
    ids=["Latin-1", "a torn character", "half a pair"],
)
def test_bytes_that_are_not_text_are_never_guessed_at_and_spoil_one_line(tmp_path, data):
    (path := tmp_path / "file").write_bytes(data)
    with pytest.raises(StartupError, match="line 2: not UTF-8 text"):
        read_text(path)
    want = [Line(1, {"a": 1}), Line(2, {}, "not UTF-8 text"), Line(3, {"c": 3})]
    assert list(json_lines(path)) == want


@pytest.mark.parametrize(
    "content, cause",
    [
        (b'{\r\n\r\n"a": "caf\xe9"}', ", line 3: not UTF-8"),
        (b'\xef\xbb\xbf{\n\n"\xe9"', ", line 3: not UTF-8"),
        ('{\n"\u010a'.encode("utf-16") + b"\x00\xd8", ", line 2: not UTF-8"),
        (b'{\n"a": 1,}', r", line 2: not valid JSON \(.* at column [78]\)"),
        (b"[" * 10**5, ": its JSON is nested too deeply"),
        (b"1" * 5000, ": .* a giant number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_gets_its_line_and_cause(tmp_path, content, cause):
    (path := tmp_path / "config.json").write_bytes(content)
    with pytest.raises(StartupError, match=f"^{path}{cause}"):
        read_json(path)
