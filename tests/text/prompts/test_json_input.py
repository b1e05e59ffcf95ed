import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokend.errors import InvalidInput, OverLimit
from tokend.text.prompts.json_input import ArgumentsParser, parse_json
from tokend.text.prompts.request_limits import RequestLimits

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(), values, max_size=3),
    max_leaves=10,
)


def depth(value):
    if isinstance(value, dict | list):
        return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)
    return 0


@given(VALUES, st.booleans())
def test_values_survive_up_to_exactly_their_depth(value, ensure_ascii):
    data = json.dumps(value, ensure_ascii=ensure_ascii).encode()
    assert repr(parse_json(data, "the body", depth(value))) == repr(value)
    if depth(value):
        with pytest.raises(OverLimit, match="--max-json-depth"):
            parse_json(data, "the body", depth(value) - 1)


def test_key_order_big_integers_and_a_bom():
    parsed = parse_json(b'\xef\xbb\xbf{"z": 123456789012345678901234567890,\r\n"a": 1.0}\r\n', "tools", 1)
    assert repr(parsed) == "{'z': 123456789012345678901234567890, 'a': 1.0}"


def test_nesting_beyond_the_parser_is_over_the_limit():
    with pytest.raises(OverLimit, match="--max-json-depth"):
        parse_json(b"[" * 100_000, "the body", 64)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "not valid JSON"),
        (b'{"a": }', "not valid JSON"),
        (b"[NaN]", "not valid JSON"),
        (b"1e999", "not valid JSON"),
        (rb'["\\ud800", "\ud83d\ude42",]', "not valid JSON"),
        (b'"ab\xff"', "not valid UTF-8 at byte 3"),
        (b'"\xed\xa0\x80"', "not valid UTF-8 at byte 1"),
        (rb'"\ud800"', r"lone surrogate \\ud800 at byte 1"),
        (rb'{"\uDC00x": 1}', r"lone surrogate \\uDC00 at byte 2"),
    ],
)
def test_bad_input_is_named(data, reason):
    with pytest.raises(InvalidInput, match=f"^the body .*{reason}"):
        parse_json(data, "the body", 64)


def test_long_json_is_parsed_in_pieces_to_the_same_value():
    long = "é" * 600_000
    value = [{"z": [long, 10**30, {"k": long}], "": None, "a": {"b": [[], long]}}, 1.5, long]
    data = b"\xef\xbb\xbf " + json.dumps(value, indent=1).encode()
    parsed = parse_json(data, "the body", 5)
    assert json.dumps(parsed) == json.dumps(value) and {type(key) for key in parsed[0]} == {str}
    for too_shallow in (2, 4):
        with pytest.raises(InvalidInput, match="--max-json-depth"):
            parse_json(data, "the body", too_shallow)
    with pytest.raises(InvalidInput, match="not valid JSON"):
        parse_json(data[:-1], "the body", 5)


def test_an_object_too_large_to_copy_in_one_step_is_refused():
    text = json.dumps(dict.fromkeys(range(140_000)))
    with pytest.raises(InvalidInput, match="over 131072 keys"):
        parse_json(text.encode(), "the body", 5)
    with pytest.raises(InvalidInput, match="over 131072 JSON values"):
        ArgumentsParser(RequestLimits()).parse(text)
