"""A request's body is parsed in slices, and its values are counted before they are made."""

import json

import hypothesis
import hypothesis.strategies as st
import pytest

from stoker.api.web import json_parser
from stoker.contract.errors import RequestError

VALUES = st.recursive(
    st.none() | st.integers(-5, 10**6) | st.floats(allow_nan=False) | st.text('a"\\[]{},:\n字'),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.lists(st.lists(st.integers(0, 999)), max_size=3)
        | st.dictionaries(st.text('k"', max_size=3), inner, max_size=3)
    ),
    max_leaves=12,
)


@hypothesis.given(VALUES, st.sampled_from([None, 1]), st.integers(1, 9))
def test_a_body_parsed_in_slices_equals_one_parsed_whole(value, indent, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_parser, "_SLICE_BYTES", size)
        text = json.dumps({"field": [value], "other": {"inner": value}}, indent=indent)
        assert json_parser.parse_object(bytearray(text.encode())) == json.loads(text)


@pytest.mark.parametrize("ids", ["[1,2,,3]", "[1,2,3,]", "[1 2,3,4]", "[[1,2],[3,4],]", "[1,2,-]"])
def test_a_bad_list_of_ids_is_not_json(monkeypatch, ids):
    monkeypatch.setattr(json_parser, "_SLICE_BYTES", 2)
    with pytest.raises(RequestError, match="not valid JSON"):
        json_parser.parse_object(bytearray(b'{"prompt": %s}' % ids.encode()))


def test_a_body_s_values_are_counted_before_they_are_made(monkeypatch):
    def parse(value):
        return json_parser.parse_object(bytearray(json.dumps({"field": value}).encode()))["field"]

    for name, limit in (("_SLICE_BYTES", 16), ("MAX_NODES", 50), ("MAX_VALUES", 100)):
        monkeypatch.setattr(json_parser, name, limit)
    for value in ([[]] * 51 + ["a"], ["a"] * 51, dict.fromkeys(range(60), 1), [1.5] * 102):
        with pytest.raises(RequestError, match="which is the limit") as refusal:
            parse(value)
        assert refusal.value.status == 413
    assert parse('[{",:' * 500) == '[{",:' * 500
    ids = parse([1000] * 500)
    assert ids == [1000] * 500 and len(set(map(id, ids))) == 1
