"""Hiding from a template the characters that control markers are made of, so that only its own text can form one."""

import os
import re
from collections.abc import Collection

# Markers have these, but so do the keys, roles and switches that templates look for.
_ORDINARY = frozenset(" \n_-./:\u2581")
_ROLES = frozenset(("system", "developer", "user", "assistant", "tool"))
_NAME = re.compile(r"""(?<=['"])\w+(?=['"])|(?<=\.)\w+""")
_TAG = re.compile(r"<[^<>\s'\"]+>")


def new_stamp() -> str:
    """Digits that nobody can guess."""
    return f"{int.from_bytes(os.urandom(8)):020d}"


class Mask:
    """Swaps brackets and bars for runs of digits, which survive tojson, repr, escaping and changes of case.

    Hiding whole markers would not do: a template can join, trim or edit harmless strings into one.
    """

    def __init__(self, markers: Collection[str], source: str) -> None:
        signs = {sign for sign in set("".join(markers)) - _ORDINARY if not sign.isalnum()}
        bare = [marker for marker in markers if signs.isdisjoint(marker) and not marker.isspace()]
        # The template may look for tags that are ordinary text, such as </think>, so those stay as they are.
        spelled = "\n".join(markers)
        self._tags = {
            tag
            for tag in set(_TAG.findall(source))
            if tag not in spelled and not any(marker in tag for marker in markers)
        }
        # A template that writes a schema's keys as XML would make <s> of "s". Names that it reads itself must stay.
        self._cores = {marker[1:-1] for marker in markers if len(marker) > 2} - _ROLES - set(_NAME.findall(source))
        self._hidden = re.compile("|".join(map(re.escape, [*self._tags, *bare, *signs])) or "(?!)")
        self._key = new_stamp()
        self._stand_in = re.compile(self._key + r"(\d{7})")

    def hide(self, text: str) -> str:
        if text in self._cores:
            return "".join(map(self._digits, text))
        return self._hidden.sub(self._swap, text)

    def reveal(self, text: str) -> str:
        return self._stand_in.sub(lambda match: chr(min(int(match[1]), 0x10FFFF)), text)

    def _swap(self, match: re.Match[str]) -> str:
        found = match[0]
        return found if found in self._tags else self._digits(found[0]) + found[1:]

    def _digits(self, character: str) -> str:
        return f"{self._key}{ord(character):07d}"
