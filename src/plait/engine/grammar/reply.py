"""The grammar of a chat reply: free reasoning, then text or the user's constraint, or calls held to their schemas."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from llguidance import regex_to_lark

from plait.engine.grammar.lark import json_rule
from plait.text.tokenizer import Tokenizer
from plait.text.turns.formats import KEY, NAME, Calls, Shape, Tags
from plait.text.turns.messages import Choice
from plait.text.turns.schemas import PYTHON_WORDS, Schema, dumps, kind, options, properties

_ANY = "/(?s:.*)/"
# Bounded, or a model with nothing to say could write white space for ever.
_SPACE = r"/[ \n]{0,8}/"
_GAP = r"/[ \n]{1,8}/?"
_BARE_KEY = r"/[A-Za-z0-9_.-]+/"
# A rule's parameter has a bit for each key that was written.
_MAX_UNORDERED = 64


def closed(parameters: Schema) -> Schema:
    """The schema that a tool's arguments are held to. A tool has no use for an argument that it never declared."""
    required = parameters.get("required") or []
    schema = {**parameters, "type": "object", "required": required}
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
        schema["properties"] = {**properties(schema), **{key: {} for key in required if key not in properties(schema)}}
    return schema


def reply_grammar(shape: Shape, tokenizer: Tokenizer, choice: Choice, answer: str | None) -> str:
    """Lark source. `answer`, the body of a rule, takes the place of free text."""
    rules, layout = _Rules(tokenizer), shape.layout
    runs = _Arguments(rules, shape.calls).runs(shape, choice) if shape.calls and choice.allowed else {}

    def calls(before: str) -> list[str]:
        return [f"{rules.ending(before, trigger)} {rest}" for trigger, rest in runs.items()]

    bodies = calls(_SPACE)
    if not choice.required:
        framed = layout.framed or (shape.start == "mid-text" and bool(layout.text_close))
        free = _without(_ANY, [*shape.triggers, layout.text_close] if framed else shape.triggers)
        text = rules.add(answer) if answer else rules.terminal(free) + "?"
        if framed:
            opens = [rules.pattern(mark) for mark in layout.text_opens[: 1 if answer else None]]
            opening = "" if shape.start == "mid-text" else rules.either(opens)
            close = rules.pattern(layout.text_close) if answer else rules.ending(free, layout.text_close)
            bodies += [f"{opening} {text}", f"{opening} {text} {close}" if answer else f"{opening} {close}"]
            bodies += [] if answer else [f"{opening} {close} {call}" for call in calls(_SPACE)]
        else:
            bodies = [text, *(bodies if answer else calls(free))]
    body = rules.either(bodies)

    if shape.start in ("answer", "mid-text") or not layout.think_close:
        start = f"{_GAP} {body}" if shape.start == "answer" else body
    else:
        thought = f"{rules.ending(_without(_ANY, [layout.think_close]), layout.think_close)} {_GAP} {body}"
        start = f"{rules.ending(_SPACE, layout.think_open)} {thought} | {body}" if shape.start == "turn" else thought
    return "\n".join([f"start: {start}", *rules.lines])


class _Rules:
    """Writes rules. A format's marks may be control tokens in one vocabulary and plain text in another."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.lines: list[str] = []
        self._tokenizer = tokenizer
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def add(self, body: str, flags: str = "") -> str:
        if (body, flags) not in self._names:
            name = self._names[body, flags] = self.name()
            self.lines.append(f"{name}{flags}: {body}")
        return self._names[body, flags]

    def either(self, bodies: Iterable[str]) -> str:
        return self.add(" | ".join(body.strip() or '""' for body in bodies))

    def terminal(self, body: str) -> str:
        """One lexeme, which costs far less to follow than a rule."""
        if (body, "terminal") not in self._names:
            name = self._names[body, "terminal"] = self.name().upper()
            self.lines.append(f"{name}: {body}")
        return self._names[body, "terminal"]

    def literal(self, text: str) -> str:
        return self._items(self._tokenizer.split(text))

    def pattern(self, pattern: str, name: str = "") -> str:
        items = []
        for part in re.split(r"(\n|ID)", pattern):
            hole = {"\n": _GAP, "ID": f"/{regex_to_lark(NAME)}{{1,40}}/"}.get(part)
            items.append(hole or self.literal(part.replace("NAME", name)))
        return " ".join(items)

    def ending(self, before: str, mark: str) -> str:
        """What the terminal `before` matches, up to and including the first `mark`."""
        first, *rest = self._tokenizer.split(mark)
        lexeme = self.terminal(f"({before}) {dumps(str(first))}" if first else before)
        if not rest:
            return self.add(lexeme, "[lazy]")
        # A control token ends a lexeme by itself.
        return f"{lexeme} {self._items(rest)}"

    def _items(self, parts: Iterable[str | int]) -> str:
        return " ".join(dumps(part) if isinstance(part, str) else f"<[{part}]>" for part in parts if part != "")


class _Arguments:
    """Rules for calls in one format."""

    def __init__(self, rules: _Rules, calls: Calls) -> None:
        self._rules = rules
        self._calls = calls
        self._root: Schema = {}
        self._values: dict[str, str] = {}

    def runs(self, shape: Shape, choice: Choice) -> dict[str, str]:
        """For each trigger, the rule of what follows it."""
        rules, calls, allowed = self._rules, self._calls, choice.allowed
        rest = {name: f"{self._of(shape.tools[name])} {rules.pattern(calls.tail)}" for name in allowed}
        more = ""
        if choice.parallel and calls.separator is not None:
            call = rules.either(f"{rules.pattern(calls.head, name)} {rest[name]}" for name in allowed)
            more = f"({rules.pattern(calls.separator)} {call})*"
        firsts: dict[str, list[str]] = {}
        for opening in calls.openings:
            trigger = next(filter(opening.startswith, calls.triggers))
            for name in allowed:
                head = rules.pattern(opening.removeprefix(trigger), name)
                firsts.setdefault(trigger.replace("NAME", name), []).append(f"{head} {rest[name]}")
        end = f"{more} {rules.pattern(calls.close)} {_GAP}"
        return {trigger: rules.add(f"{rules.either(bodies)} {end}") for trigger, bodies in firsts.items()}

    def _of(self, schema: Schema) -> str:
        self._root, self._values = schema, {}
        if tags := self._calls.tags:
            keys = _keys(schema, f"/{regex_to_lark(KEY)}+/", self._rules)
            return self._unordered(schema, [self._tagged(tags, key, own) for key, own in keys], "")
        if self._calls.is_json:
            return self._rules.add(json_rule(schema, lenient=True))
        return self._value(schema)

    def _unordered(self, schema: Schema, pairs: list[str], separator: str) -> str:
        """Pairs in any order: each declared key once at most, and the required ones for certain."""
        rules, keys = self._rules, list(properties(schema))
        required = schema.get("required")
        needed = [index for index, key in enumerate(keys) if isinstance(required, list) and key in required]
        first, later = rules.name(), rules.name()
        if len(keys) > _MAX_UNORDERED:
            pair = rules.either(pairs)
            return rules.add(f"({pair} ({separator} {pair})*)?")
        done = "true"
        for index in needed:
            done = f"and(bit_set({index}), {done})"
        for name, lead in ((first, ""), (later, separator)):
            steps = [f'"" %if {done}']
            for index, pair in enumerate(pairs):
                after = f"set_bit({index}) %if bit_clear({index})" if index < len(keys) else "_"
                steps.append(f"{lead} {pair} {later}::{after}")
            rules.lines.append(f"{name}::_: {' | '.join(steps)}")
        return rules.add(f"{first}::0x0") if pairs else ""

    def _tagged(self, tags: Tags, key: str, schema: object) -> str:
        rules, choices = self._rules, options(schema, self._root)
        strings = [_string(choice) for choice in choices if choice.get("type") in ("string", None)]
        others = [choice for choice in choices if choice.get("type") != "string"]
        close = tags.padding + tags.close

        def opening(pattern: str) -> str:
            before, after = pattern.split("KEY")
            return f"{_GAP} {rules.pattern(before)} {key} {rules.pattern(after)} {rules.literal(tags.padding)}"

        if strings and others and tags.open_json is None:
            # Nothing tells the two apart, so one lexeme covers both.
            strings += ['"null" | "None"' if choice.get("type") == "null" else _ANY for choice in others]
            others = []
        bodies = []
        if strings:
            text = _without(" | ".join(f"({string})" for string in dict.fromkeys(strings)), [close])
            bodies.append(f"{opening(tags.open)} {rules.ending(text, close)}")
        if others:
            bodies.append(f"{opening(tags.open_json or tags.open)} {self._json(others)} {rules.literal(close)}")
        return rules.either(bodies)

    def _json(self, choices: list[Schema]) -> str:
        """JSON, or Python's word for the same value."""
        shared = {key: self._root[key] for key in ("$defs", "definitions") if key in self._root}
        some = [{key: value for key, value in choice.items() if key != "type" or value} for choice in choices]
        words = [
            dumps(python)
            for python, word in PYTHON_WORDS
            for value in [json.loads(word)]
            if any(one.get("type") in (kind(value), None) and one.get("const", value) == value for one in choices)
        ]
        return self._rules.either([self._rules.add(json_rule({"anyOf": some, **shared}, lenient=True)), *words])

    def _value(self, schema: object) -> str:
        """A value in the notation that has bare keys and a quote of its own."""
        rules, quote, known = self._rules, self._calls.quote, json.dumps(schema)
        if known in self._values:
            return self._values[known]
        name = self._values[known] = rules.name()
        bodies, scalars = [], []
        choices = options(schema, self._root)
        if any(choice.get("type") is None for choice in choices):
            choices = [{"type": one} for one in ("string", "number", "boolean", "null", "array", "object")]
        for choice in choices:
            if choice["type"] == "string":
                bodies.append(f"{rules.literal(quote)} {rules.ending(_without(_string(choice), [quote]), quote)}")
            elif choice["type"] == "array":
                item, (least, most) = self._value(choice.get("items")), _bounds(choice, "Items")
                counts = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
                items = item if most == 1 else f'{item} ("," {item}){counts}'
                bodies += ['"[" "]"'] * (least == 0) + [f'"[" {items} "]"'] * (most != 0)
            elif choice["type"] == "object":
                pairs = [f'{key} ":" {self._value(own)}' for key, own in _keys(choice, _BARE_KEY, rules)]
                bodies.append('"{" ' + self._unordered(choice, pairs, '","') + ' "}"')
            else:
                scalars.append(choice)
        rules.lines.append(f"{name}: {rules.either([*bodies, self._json(scalars)] if scalars else bodies)}")
        return name


def _keys(schema: Schema, any_key: str, rules: _Rules) -> list[tuple[str, object]]:
    """Each declared key's lexeme and schema; then those of all other keys, if there may be any."""
    keys = [(dumps(key), own) for key, own in properties(schema).items()]
    if (extra := schema.get("additionalProperties")) is not False:
        keys.append((rules.terminal(" & ".join([any_key, *(f"~{key}" for key, _ in keys)])), extra))
    return keys


def _string(schema: Schema) -> str:
    """The terminal of a string that is written without escapes."""
    if "const" in schema:
        return dumps(schema["const"])
    least, most = _bounds(schema, "Length")
    terminal = _ANY if (least, most) == (0, None) else f"/(?s:.{{{least},{'' if most is None else most}}})/"
    if isinstance(pattern := schema.get("pattern"), str):
        before = "" if pattern.startswith("^") else "(?s:.*)"
        after = "" if pattern.endswith("$") and not pattern.endswith("\\$") else "(?s:.*)"
        inner = pattern.removeprefix("^") if after else pattern.removeprefix("^").removesuffix("$")
        terminal += f" & /{before}(?:{regex_to_lark(inner, 'dw')}){after}/"
    return terminal


def _bounds(schema: Schema, of: str) -> tuple[int, int | None]:
    least, most = schema.get(f"min{of}"), schema.get(f"max{of}")
    return least if isinstance(least, int) else 0, most if isinstance(most, int) else None


def _without(terminal: str, marks: Iterable[str]) -> str:
    banned = " | ".join(map(dumps, marks))
    return f"({terminal}) & ~({_ANY} ({banned}) {_ANY})" if banned else terminal


def without_patterns(schema: Any, unwanted: str) -> Any:
    """The schema without the patterns in which the regular expression `unwanted` is found."""
    if isinstance(schema, list):
        return [without_patterns(item, unwanted) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    return {
        key: without_patterns(value, unwanted)
        for key, value in schema.items()
        if not (key == "pattern" and isinstance(value, str) and re.search(unwanted, value))
    }
