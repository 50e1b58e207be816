"""Pictures named on the command line, or in a chat."""

import os
import shlex
from collections.abc import Iterable
from contextlib import suppress

from plait.media.picture import Picture


def open_images(arguments: Iterable[str]) -> list[Picture]:
    """As in llama.cpp, one argument may list several files with commas."""
    return [Picture.of(path) for argument in arguments for path in _existing(argument, argument.split(","))]


def typed_images(text: str) -> list[Picture]:
    """One path as it is typed, or some as a terminal writes dragged files: quoted, escaped, or as file:// URLs."""
    words = []
    with suppress(ValueError):
        lexer = shlex.shlex(text, posix=True)
        lexer.whitespace_split, lexer.commenters = True, ""
        if os.name == "nt":
            lexer.escape = ""
        words = list(lexer)
    return [Picture.of(path) for path in _existing(text, words)]


def _existing(whole: str, pieces: list[str]) -> list[str]:
    """The pieces, unless the whole is a file's name or is likelier to be meant as one."""
    if not _exists(whole) and (len(pieces) == 1 or any(map(_exists, pieces))):
        return pieces
    return [whole]


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path)) or (path.lower().startswith("file://") and " " not in path)
