"""One streaming parser that splits a reply into reasoning, text and tool calls, whatever its format."""

import re

from plait.text.turns.cursor import SPACE, Cursor, Reading
from plait.text.turns.formats import Calls, Shape, Tags
from plait.text.turns.schemas import PYTHON_WORDS, Schema, dumps, loads, properties, typed

_BARE_KEY = re.compile(r"(?<=[{,])([^{}\[\],:]+):")


class _Part:
    """Reasoning or text on its way out. White space next to a mark belongs to the mark."""

    def __init__(self) -> None:
        self._ready: list[str] = []
        self._space: list[str] = []

    def add(self, text: str) -> None:
        if body := text.rstrip():
            self._ready += *self._space, body
            self._space.clear()
        self._space.append(text[len(body) :])

    def end(self, *, at_mark: bool) -> None:
        self._ready += () if at_mark else self._space
        self._space.clear()

    def take(self) -> str:
        text = "".join(self._ready)
        self._ready.clear()
        return text


class ReplyParser:
    """A call is given out once it is whole. What looks like one but cannot be parsed comes out as text."""

    def __init__(self, shape: Shape) -> None:
        self.thinking = shape.start in ("reasoning", "mid-reasoning")
        self._shape = shape
        self._cursor = Cursor()
        self._reasoning, self._text = _Part(), _Part()
        self._calls: list[tuple[str, str]] = []
        self._steps = self._reply()

    def push(self, text: str, *, last: bool = False) -> tuple[str, str, list[tuple[str, str]]]:
        """The reasoning, the text and the calls (a name, and arguments as JSON) that are now certain."""
        self._cursor.feed(text, last=last)
        next(self._steps, None)
        calls, self._calls = self._calls, []
        return self._reasoning.take(), self._text.take(), calls

    def _reply(self) -> Reading[None]:
        cursor, layout, start = self._cursor, self._shape.layout, self._shape.start
        if start == "turn" and layout.think_open:
            self.thinking = (yield from cursor.match("\n" + layout.think_open)) is not None
        if self.thinking:
            if start != "mid-reasoning":
                yield from cursor.span(SPACE)
            closed = yield from cursor.until((layout.think_close,), self._reasoning.add)
            self._reasoning.end(at_mark=bool(closed))
            yield from cursor.skip(closed)
            self.thinking = not closed
            yield from cursor.span(SPACE)
        elif start == "answer":
            yield from cursor.span(SPACE)
        yield from self._answer(framed=start == "mid-text")
        self._text.end(at_mark=False)

    def _answer(self, *, framed: bool) -> Reading[None]:
        cursor, layout, triggers = self._cursor, self._shape.layout, self._shape.triggers
        while True:
            for opening in layout.text_opens:
                framed = framed or (yield from cursor.match("\n" + opening)) is not None
            closes = (layout.text_close,) if framed and layout.text_close else ()
            mark = yield from cursor.until((*closes, *triggers), self._text.add)
            if not mark:
                return
            if mark in closes:
                framed = False
                yield from cursor.skip(mark)
            else:
                yield from self._run(mark)

    def _run(self, trigger: str) -> Reading[None]:
        """Calls, one after another."""
        cursor, calls = self._cursor, self._shape.calls
        assert calls is not None
        cursor.taken()
        head = None
        for opening in calls.openings:
            head = head or (yield from cursor.match(opening))
        if head is None:
            self._text.add((yield from cursor.take(len(trigger))))
            return
        while head is not None:
            name = head["NAME"]
            arguments = (yield from self._arguments(calls, name)) if name in self._shape.tools else None
            if arguments is None or (yield from cursor.match(calls.tail and "\n" + calls.tail)) is None:
                self._text.add(cursor.taken())
                return
            cursor.taken()
            self._text.end(at_mark=True)
            self._calls.append((name, dumps(arguments)))
            head = None if calls.separator is None else (yield from cursor.match(f"\n{calls.separator}{calls.head}"))
        yield from cursor.match(calls.close)
        yield from cursor.span(SPACE)

    def _arguments(self, calls: Calls, name: str) -> Reading[object]:
        if calls.tags:
            return (yield from self._tagged(calls.tags, self._shape.tools[name]))
        yield from self._cursor.span(SPACE)
        return (yield from self._object(calls.quote)) if (yield from self._cursor.sees("{")) else None

    def _tagged(self, tags: Tags, schema: Schema) -> Reading[object]:
        cursor, close = self._cursor, tags.padding + tags.close
        arguments: dict[str, object] = {}
        while True:
            pair = yield from cursor.match("\n" + tags.open)
            is_string = pair is not None and tags.open_json is not None
            if pair is None and tags.open_json:
                pair = yield from cursor.match("\n" + tags.open_json)
            if pair is None:
                return arguments
            parts: list[str] = []
            yield from cursor.skip(tags.padding)
            if not (yield from cursor.until((close,), parts.append)):
                return None
            yield from cursor.skip(close)
            key, text = pair["KEY"], "".join(parts)
            own = properties(schema).get(key, schema.get("additionalProperties")) if tags.open_json is None else None
            arguments[key] = text if is_string else typed(text, own, schema)

    def _object(self, quote: str) -> Reading[object]:
        """JSON, or its like with another quote, up to the brace that closes it."""
        cursor, depth = self._cursor, 0
        outside: list[str] = []
        source: list[str] = []
        while mark := (yield from cursor.until((quote, "{", "}"), outside.append)):
            yield from cursor.skip(mark)
            if mark != quote:
                outside.append(mark)
                depth += 1 if mark == "{" else -1
            if mark == quote or depth == 0:
                source.append("".join(outside) if quote == '"' else _as_json("".join(outside)))
                outside.clear()
            if mark == quote:
                source.append((yield from self._string(quote)))
            if depth == 0:
                try:
                    return loads("".join(source))
                except ValueError:
                    break
        return None

    def _string(self, quote: str) -> Reading[str]:
        """The rest of a string, as JSON."""
        cursor = self._cursor
        parts: list[str] = []
        while (yield from cursor.until((quote, "\\") if quote == '"' else (quote,), parts.append)) == "\\":
            parts.append((yield from cursor.take(2)))
        yield from cursor.skip(quote)
        return f'"{"".join(parts)}"' if quote == '"' else dumps("".join(parts))


def _as_json(text: str) -> str:
    """Text from between strings, with its bare keys quoted and Python's words replaced."""
    parts = _BARE_KEY.split(text)
    for python, word in PYTHON_WORDS:
        parts[::2] = [part.replace(python, word) for part in parts[::2]]
    parts[1::2] = [dumps(key.strip()) + ":" for key in parts[1::2]]
    return "".join(parts)
