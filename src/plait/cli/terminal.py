"""The standard streams. Answers go to stdout, and everything else to stderr."""

import io
import os
import re
import sys
from contextlib import suppress
from typing import TextIO

from plait.errors import FileError

# A model's answer or a file's metadata must not be able to send the terminal commands.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def use_utf8() -> None:
    """Files and pipes get UTF-8 on every system, and no character can make a write fail."""
    if sys.stdout is None:  # the caller closed it
        sys.stdout = io.StringIO()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors="replace")


def write(text: str) -> None:
    """Part of an answer, at once."""
    _send(sys.stdout, text)


def note(line: str) -> None:
    if sys.stderr is not None:
        with suppress(OSError):
            _send(sys.stderr, line + "\n")


def aside(text: str) -> None:
    """Part of the model's reasoning, at once: dimmed, if stderr is a terminal that shows styles."""
    if sys.stderr is not None:
        styled = os.name != "nt" and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        with suppress(OSError):
            _send(sys.stderr, text, dim=styled)


def discard_output() -> None:
    """After a failed write, keeps Python from trying it again, and complaining, as it exits."""
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def stdin_is_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def read_input(path: str | None = None, *, verbatim: bool = False) -> str:
    """A file's text, or standard input's. Unless `verbatim`, a BOM is dropped and CRLF or CR is a newline."""
    name = "standard input" if path in (None, "-") else path or '""'
    try:
        if path is not None and path != "-":
            with open(os.path.expanduser(path), "rb") as file:
                data = file.read()
        else:
            data = b"" if sys.stdin is None else sys.stdin.buffer.read()
        return data.decode() if verbatim else io.StringIO(data.decode("utf-8-sig"), newline=None).read()
    except OSError as error:
        raise FileError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise FileError(f"{name} is not UTF-8 text (see byte {error.start}); save it as UTF-8") from None


def _send(stream: TextIO, text: str, *, dim: bool = False) -> None:
    if stream.isatty():
        text = _CONTROLS.sub(lambda control: "" if control[0] == "\r" else repr(control[0])[1:-1], text)
        text = f"\x1b[2m{text}\x1b[22m" if dim else text
    stream.write(text)
    stream.flush()
