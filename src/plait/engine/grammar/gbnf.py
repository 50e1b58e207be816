"""llama.cpp's GBNF, rewritten as llguidance's Lark.

llguidance's own converter joins characters into lexemes, which match greedily, so that `[a-z]+ "s"` can never end.
Here every terminal is one character, and the language stays the same.
"""

import re
import sys
from itertools import count

from plait.errors import InputError
from plait.text.tokenizer import Tokenizer

MAX_REPEATS = 100_000

_WORD = re.compile(
    r"""(?P<blank>\s+|\#[^\r\n]*)
    | (?P<head>[\w-]+)[ \t]*::=
    | (?P<name>[\w-]+)
    | "(?P<literal>(?:[^"\\]|\\.)*+)"
    | \[(?P<set>(?:[^\]\\]|\\.)*+)\]
    | (?P<token>!?<[^<>\s]+>)
    | (?P<repeat>[*+?]|\{\s*(?P<least>[0-9]{1,9})\s*(?P<comma>,\s*(?P<most>[0-9]{1,9})?\s*)?\})
    | (?P<sign>.)""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_ESCAPES = dict(zip('nrt\\"[]-', '\n\r\t\\"[]-', strict=True))


def gbnf_to_lark(source: str, tokenizer: Tokenizer) -> str:
    """The tokenizer is for tokens that the grammar names, such as <think>."""
    rules = _Rules(tokenizer)
    for word in _WORD.finditer(source):
        try:
            rules.read(word)
        except InputError as error:
            line = source.count("\n", 0, word.start()) + 1
            raise InputError(f"grammar, line {line}: {error}") from None
    return rules.finish()


class _Rules:
    """Each bracket becomes a rule of its own, so nothing nests, here or in the result."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._numbers = count()
        self._names = {"root": "start"}
        self._bodies: dict[str, str] = {}
        self._current = ""
        self._open: list[list[list[str]]] = []  # the rule and its open brackets, as alternatives of items

    def read(self, word: re.Match[str]) -> None:
        kind, text = word.lastgroup, word[0]
        if kind == "blank":
            return
        if kind == "head":
            self._end_rule()
            self._current, self._open = self._name(word[kind]), [[[]]]
        elif not self._open:
            raise InputError("expected a rule, such as root ::= ...")
        elif text == "|":
            self._open[-1].append([])
        elif text == "(":
            self._open.append([[]])
        elif text == ")" and len(self._open) > 1:
            inner = self._open.pop()
            self._open[-1][-1].append(self._helper(_body(inner)))
        elif kind == "repeat" and (items := self._open[-1][-1]):
            items[-1] = self._helper(_repeated(items[-1], word))
        else:
            self._open[-1][-1].append(self._item(word))

    def finish(self) -> str:
        self._end_rule()
        for name, own in self._names.items():
            if own not in self._bodies:
                raise InputError(f"grammar: the rule {name} is not defined")
        return "\n".join(f"{name}: {body}" for name, body in self._bodies.items())

    def _item(self, word: re.Match[str]) -> str:
        match word.lastgroup:
            case "name":
                return self._name(word[0])
            case "literal":
                characters = re.findall(_CHARACTER, word["literal"], re.DOTALL)
                return self._helper(_body([[f"/{_escaped(character)}/" for character in characters]]))
            case "set":
                return _character_set(word["set"])
            case "token":
                return self._token(word[0])
        if word[0] == ".":
            return "/(?s:.)/"
        raise InputError(f"{word[0]} is never closed" if word[0] in '"[' else f"unexpected {word[0]!r}")

    def _token(self, text: str) -> str:
        name = text.removeprefix("!")
        number = re.fullmatch(r"<\[([0-9]{1,9})\]>", name)
        ids = [int(number[1])] if number else self._tokenizer.encode(name, add_special=False)
        if len(ids) != 1:
            raise InputError(f"{name} is not one token of this model")
        # An end token must not pass as "any other", or the answer could end early.
        return f"<{ids}>" if name == text else f"<[^{','.join(map(str, sorted({*ids, *self._tokenizer.end_tokens})))}]>"

    def _name(self, name: str) -> str:
        return self._names.setdefault(name, f"r{next(self._numbers)}")

    def _helper(self, body: str) -> str:
        name = f"r{next(self._numbers)}"
        self._bodies[name] = body
        return name

    def _end_rule(self) -> None:
        if len(self._open) > 1:
            raise InputError("a ( is never closed")
        if self._open:
            self._bodies[self._current] = _body(self._open[0])


def _body(alternatives: list[list[str]]) -> str:
    return " | ".join(" ".join(items) or '""' for items in alternatives)


def _repeated(item: str, word: re.Match[str]) -> str:
    if word["least"] is None:
        return item + word[0]
    least, most = int(word["least"]), word["most"] if word["comma"] else word["least"]
    if not least <= int(most or MAX_REPEATS) <= MAX_REPEATS:
        raise InputError(f"the counts in {word[0]} must not fall, or pass {MAX_REPEATS}")
    return '""' if most and not int(most) else f"{item}{{{least},{most or ''}}}"


def _character_set(text: str) -> str:
    listed = text.removeprefix("^")
    ranges = re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", listed, re.DOTALL)
    if not ranges:
        raise InputError("a character set is empty")
    members = "".join(_escaped(first) + (last and f"-{_escaped(last)}") for first, last in ranges)
    return f"/[{'' if listed == text else '^'}{members}]/"


def _escaped(character: str) -> str:
    """One character as GBNF writes it, for a regular expression."""
    if len(character) == 2 and character[1] not in _ESCAPES:
        raise InputError(f"{character!r} is not an escape")
    code = int(character[2:], 16) if len(character) > 2 else ord(_ESCAPES.get(character[1:], character))
    if code > sys.maxunicode or 0xD800 <= code <= 0xDFFF:
        raise InputError(f"{character} is not a Unicode character")
    return f"\\x{{{code:x}}}"
