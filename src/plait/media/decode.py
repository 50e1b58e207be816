"""From a picture's file to upright 8-bit RGB pixels."""

import struct
from contextlib import suppress
from io import BytesIO

import numpy as np
from PIL import ExifTags, Image
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from plait.errors import FileError, InputError

MAX_PIXELS = 80_000_000
MAX_SIDE = 65_535

# Named one by one, so that none of pillow's other readers, some of which start programs, ever sees a file.
_READERS = (
    (b"\xff\xd8\xff", JpegImageFile),
    (b"\x89PNG", PngImageFile),
    (b"RIFF", WebPImageFile),
    (b"GIF8", GifImageFile),
    (b"BM", BmpImageFile),
    ((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), TiffImageFile),
)
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(data: bytes, name: str = "the image") -> Image.Image:
    """The file's picture, or an animation's first frame, as `plain_rgb` leaves it."""
    return plain_rgb(_opened(data, name), name)


def stored_size(data: bytes, name: str) -> tuple[int, int]:
    """From the header alone, so EXIF may yet swap the sides."""
    return _checked_size(_opened(data, name), name)


def _opened(data: bytes, name: str) -> Image.Image:
    reader = next((reader for magic, reader in _READERS if data.startswith(magic)), None)
    if reader is None:
        raise FileError(f"{name} is {'not a JPEG, PNG, WebP, GIF, BMP or TIFF picture' if data else 'empty'}")
    try:
        return reader(BytesIO(data))
    except Exception as error:
        raise _unreadable(name, error) from None


def _checked_size(image: Image.Image, name: str) -> tuple[int, int]:
    width, height = image.size
    if not 0 < width * height <= MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise InputError(
            f"{name} is {width} by {height} pixels; a picture may have 1 to {MAX_PIXELS:,}, and {MAX_SIDE:,} on a side"
        )
    return width, height


def plain_rgb(image: Image.Image, name: str = "the image") -> Image.Image:
    """Turned as its EXIF says, in 8-bit RGB, and on white where it was transparent. This may be `image` itself."""
    _checked_size(image, name)
    # Decoders raise errors of a dozen types.
    try:
        image.load()
        turn = _turn(image)
        image = _on_white(_eight_bit(image))
    except Exception as error:
        raise _unreadable(name, error) from None
    return image if turn is None else image.transpose(turn)


def _unreadable(name: str, error: Exception) -> Exception:
    if isinstance(error, Image.DecompressionBombError):
        return InputError(f"{name} has more than {MAX_PIXELS:,} pixels")
    return FileError(f"{name} is damaged or cut short: {' '.join(str(error).split())[:120] or type(error).__name__}")


def _turn(image: Image.Image) -> Image.Transpose | None:
    # Viewers show a picture whose EXIF is broken as it is stored.
    with suppress(SyntaxError, ValueError, TypeError, OSError, struct.error):
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greys at 255, which turns a 16-bit scan white."""
    if image.mode[0] not in "IF":
        return image
    deep = np.asarray(image)
    values = np.nan_to_num(deep.astype(np.float32), copy=False)
    # 32-bit pixels have no agreed white.
    whites = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    top = float(values.max())
    values *= 255 / next((white for white in whites if top <= white), top)
    if (transparent := image.info.get("transparency")) is not None:
        values[deep == transparent] = 255
    return Image.fromarray(values.clip(0, 255).round().astype(np.uint8))


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    if image.mode != "RGBA":
        image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page
