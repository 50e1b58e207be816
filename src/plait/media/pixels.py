"""Resizing and normalising, to the same bits as transformers' PIL image processors."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

# Past this, enlarging the whole of a very thin picture to keep only its middle would take gigabytes.
_MOST_ENLARGED_PIXELS = 1 << 24


def resize(image: Image.Image, width: int, height: int, resample: int) -> Image.Image:
    """`resample` is pillow's number, as in preprocessor_config.json: 1 Lanczos, 2 bilinear, 3 bicubic."""
    return image if image.size == (width, height) else image.resize((width, height), resample)


def resize_and_crop(image: Image.Image, shortest: int, side: int, resample: int) -> Image.Image:
    """Bring the shorter edge to `shortest`, then keep the middle square of `side` pixels, as CLIP does."""
    width, height = (int(shortest * edge / min(image.size)) for edge in image.size)
    left, top = (width - side) // 2, (height - side) // 2
    if width * height <= _MOST_ENLARGED_PIXELS or side > shortest:
        return resize(image, width, height, resample).crop((left, top, left + side, top + side))
    across, down = image.width / width, image.height / height
    box = (left * across, top * down, min((left + side) * across, image.width), min((top + side) * down, image.height))
    return image.resize((side, side), resample, box)


def pad_to_square(image: Image.Image, colour: tuple[int, int, int]) -> Image.Image:
    """The picture in the middle of a square. A very long one is first made smaller."""
    if max(image.size) ** 2 > _MOST_ENLARGED_PIXELS:
        image = image.reduce(int(max(image.size) / _MOST_ENLARGED_PIXELS**0.5) + 1)
    side = max(image.size)
    square = Image.new("RGB", (side, side), colour)
    square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return square


def normalize(
    image: Image.Image, mean: Sequence[float], std: Sequence[float], scale: float = 1 / 255
) -> NDArray[np.float32]:
    """[3, height, width]: (pixel * scale - mean) / std."""
    levels = (np.arange(256) * scale).astype(np.float32)
    tables = (levels - np.array(mean, np.float32)[:, None]) / np.array(std, np.float32)[:, None]
    return np.stack([table.take(np.asarray(band)) for table, band in zip(tables, image.split(), strict=True)])


def patches(pixels: NDArray[np.float32], size: int) -> NDArray[np.float32]:
    """[rows, columns, 3 * size * size], each patch ordered as a convolution's weights are. A ragged edge is dropped."""
    channels, rows, columns = len(pixels), pixels.shape[1] // size, pixels.shape[2] // size
    grid = pixels[:, : rows * size, : columns * size].reshape(channels, rows, size, columns, size)
    return grid.transpose(1, 3, 0, 2, 4).reshape(rows, columns, -1)
