"""A picture as a caller gave it, known by its content. Nothing here imports pillow until pixels are wanted."""

import binascii
import hashlib
import os
import re
import sys
from base64 import b64decode
from reprlib import repr as short
from typing import TYPE_CHECKING, Self
from urllib.parse import unquote, urlsplit

from plait.errors import FileError, InputError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_FILE_MIB = 256
_DATA_URL = re.compile(r"\s*data:([^,]*),", re.IGNORECASE)
_WEB_URL = re.compile(r"\s*(https?|ftp)://", re.IGNORECASE)


class Picture:
    """A file's bytes, or pixels. Equal content has an equal `digest`."""

    def __init__(self, content: "bytes | Image", name: str = "the image") -> None:
        self._content = content
        self._name = name
        digest = hashlib.sha256(content if isinstance(content, bytes) else content.tobytes()).digest()
        self.digest = digest if isinstance(content, bytes) else digest + str(content.size).encode()

    @classmethod
    def of(cls, source: object, name: str = "the image") -> Self:
        """From a path, a data URL, a file's bytes or a PIL image. Errors call it `name` if it has none of its own."""
        if isinstance(source, cls):
            return source
        if isinstance(source, bytes | bytearray | memoryview):
            return cls(bytes(source), name)
        if _is_pillows(source):
            from plait.media.decode import plain_rgb

            pixels = plain_rgb(source, name)  # type: ignore[arg-type]
            # The caller may go on to draw on its own, or close it.
            return cls(pixels.copy() if pixels is source else pixels, name)
        if isinstance(source, str) and _DATA_URL.match(source):
            return cls.inline(source, name)
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"{name} must be a path, a data URL, a file's bytes or a PIL image, not {short(source)}")
        path = os.fsdecode(source)
        shown = path if 0 < len(path) < 260 and path.isprintable() else short(path)
        return cls(_read(path, shown), shown)

    @classmethod
    def inline(cls, text: object, name: str = "the image") -> Self:
        """From a data URL or bare base64, and nothing else, so it is safe on what strangers send."""
        refusal = InputError(f"{name} must be a base64 data URL or base64 data; URLs and files are never opened")
        if not isinstance(text, str):
            raise refusal
        if header := _DATA_URL.match(text):
            if not header[1].lower().endswith(";base64"):
                raise refusal
            text, refusal = unquote(text[header.end() :]), InputError(f"{name} is a data URL whose base64 is damaged")
        # Encoders differ in their line breaks, their padding and two of their letters.
        letters = text.encode(errors="replace").translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n").rstrip(b"=")
        try:
            return cls(b64decode(letters + b"=" * (-len(letters) % 4), validate=True), name)
        except binascii.Error:
            raise refusal from None

    def stored_size(self) -> tuple[int, int]:
        """Without decoding, so the sides may be the other way round in `pixels`."""
        from plait.media.decode import stored_size

        return stored_size(self._content, self._name) if isinstance(self._content, bytes) else self._content.size

    def pixels(self) -> "Image":
        """Upright 8-bit RGB. A file is decoded each time, as its pixels can take a thousand times its room."""
        from plait.media.decode import decode

        return decode(self._content, self._name) if isinstance(self._content, bytes) else self._content


def is_picture(item: object) -> bool:
    """Whether something in a list can only be a picture. A string is text."""
    return isinstance(item, Picture | bytes | bytearray | memoryview | os.PathLike) or _is_pillows(item)


def _is_pillows(item: object) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return isinstance(item, getattr(pillow, "Image", ()))


def _read(path: str, name: str) -> bytes:
    if _WEB_URL.match(path):
        raise InputError(f"{name} is a URL, and plait fetches nothing: download the picture first")
    try:
        if path.lower().startswith("file://"):
            from urllib.request import url2pathname

            path = url2pathname(urlsplit(path).path)
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read((MAX_FILE_MIB << 20) + 1)
    except (OSError, ValueError) as error:
        raise FileError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from None
    if len(data) > MAX_FILE_MIB << 20:
        raise FileError(f"{name} is larger than {MAX_FILE_MIB} MiB, the limit for a picture")
    return data
