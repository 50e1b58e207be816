import pytest

from plait.text.turns.formats import CALL_FORMATS, GENERIC, Layout, Shape
from plait.text.turns.parser import ReplyParser
from plait.text.turns.schemas import typed

THINK = Layout("<think>", "</think>")
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
MADE = [("f", '{"a": 1}')]


def parse(text, start="turn", calls=GENERIC, layout=THINK):
    """The result, which is the same whole and a character at a time."""
    results = []
    for pieces in ([text], text):
        parser = ReplyParser(Shape(layout, start, calls, {"f": {}}))
        reasoning, said, made = zip(*map(parser.push, pieces), parser.push("", last=True), strict=True)
        results.append(("".join(reasoning), "".join(said), [call for some in made for call in some]))
    assert results[0] == results[1]
    return results[0]


@pytest.mark.parametrize(
    ("text", "start", "expected"),
    [
        ("<think>a</think>" + CALL, "turn", ("a", "", MADE)),
        ("a</think>Sure." + CALL + "\nDone.", "reasoning", ("a", "Sure.Done.", MADE)),
        ("<think>" + CALL + "</think>b", "turn", (CALL, "b", [])),
        ("<think>cut short </thi", "turn", ("cut short </thi", "", [])),
        (" on </think> b ", "mid-reasoning", (" on", "b ", [])),
        (" Write <think> first.\n", "turn", ("", " Write <think> first.\n", [])),
        ('<tool_call>{"name":"f","arguments":{"a":1}}</tool_call>', "turn", ("", "", MADE)),
        ("Use <tool_call> so: " + CALL, "turn", ("", "Use <tool_call> so:", MADE)),
        (CALL + "\n" + CALL[:-3], "turn", ("", "\n" + CALL[:-3], MADE)),
    ],
)
def test_a_reply_is_split(text, start, expected):
    assert parse(text, start) == expected


@pytest.mark.parametrize(
    "text",
    [
        *(CALL[:cut] for cut in range(1, len(CALL), 6)),
        CALL.replace('"f"', '"unknown"'),
        *(CALL.replace("1", bad) for bad in ("NaN", "1e999", "1,", r'"\ud800"', "9" * 5000, "[" * 5000 + "]" * 5000)),
        CALL.replace('{"a": 1}', "[1]"),
    ],
    ids=lambda text: text[-24:],
)
def test_what_cannot_be_parsed_comes_back_as_text(text):
    assert parse("Well. " + text) == ("", "Well. " + text, [])


def test_text_and_calls_come_as_soon_as_they_are_certain():
    parser = ReplyParser(Shape(THINK, "reasoning", GENERIC, {"f": {}}))
    assert parser.push("so </") == ("so", "", [])
    assert parser.push("think>a <") == ("", "a", [])
    assert parser.push("b") == ("", " <b", [])
    assert parser.push(CALL) == ("", "", MADE)


def test_a_call_may_name_its_tool_after_the_channel():
    calls = next(calls for calls in CALL_FORMATS if "to=functions." in calls.triggers)
    text = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a":1}'
    assert parse(text, calls=calls) == ("", "", MADE)


def test_other_json_stays_text_where_calls_are_bare_json():
    text = '{"name": "Ann", "parameters": {}}'
    assert parse(text, calls=CALL_FORMATS[-1]) == ("", text, [])


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        ("02134", {"type": "string"}, "02134"),
        ("2134", {"type": "string"}, "2134"),
        ("2134", {"type": "integer"}, 2134),
        ("02134", None, "02134"),
        ('"quoted"', {"type": "string"}, '"quoted"'),
        ("True", {"type": "boolean"}, True),
        ("null", {"type": ["string", "null"]}, None),
        ("12", {"anyOf": [{"type": "string"}, {"type": "null"}]}, "12"),
        ("1", {"enum": ["1", "2"]}, "1"),
        ("1", {"$ref": "#/$defs/word"}, "1"),
        ("1", {"$ref": "#/$defs/loop"}, 1),
    ],
)
def test_types_come_from_the_schema(text, schema, value):
    found = typed(text, schema, {"$defs": {"word": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}})
    assert (found, type(found)) == (value, type(value))
