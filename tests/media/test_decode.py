from base64 import b64encode, encodebytes, urlsafe_b64encode
from io import BytesIO

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from plait.errors import FileError, InputError, PlaitError
from plait.media.decode import decode, plain_rgb
from plait.media.picture import Picture
from plait.media.pixels import normalize, resize_and_crop
from tests.media.files import png_header, saved

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 2, 3), np.uint8).repeat(16, 0).repeat(16, 1)
BLOCKS = Image.fromarray(PIXELS)
FORMATS = {
    "JPEG": {"quality": 100, "subsampling": 0},
    "PNG": {},
    "WEBP": {"lossless": True},
    "GIF": {},
    "BMP": {},
    "TIFF": {},
}


def distance(image, expected):
    assert image.mode == "RGB" and np.shape(image) == np.shape(expected)
    return np.abs(np.asarray(image, int) - np.asarray(expected, int)).max()


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_is_read(kind):
    assert distance(decode(saved(BLOCKS, kind, **FORMATS[kind])), PIXELS) <= 2 * (kind == "JPEG")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientations_give_the_upright_picture(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)
    stored = Image.fromarray(np.asarray(ImageOps.exif_transpose(Image.open(BytesIO(saved(BLOCKS, exif=exif))))))
    exif[0x0112] = orientation
    file = saved(stored, kind, exif=exif, **FORMATS[kind])
    for image in (decode(file), Picture.of(Image.open(BytesIO(file))).pixels()):
        assert distance(image, PIXELS) <= 2 * (kind == "JPEG")


def test_broken_exif_is_ignored():
    assert distance(decode(saved(BLOCKS, exif=b"Exif\0\0nonsense")), PIXELS) == 0


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "options", "expected"),
    [
        ("RGBA", (0, 0, 200, 0), "PNG", {}, (255, 255, 255)),
        ("RGBA", (0, 0, 0, 51), "WEBP", {"lossless": True}, (204, 204, 204)),
        ("LA", (0, 51), "PNG", {}, (204, 204, 204)),
        ("RGB", (1, 2, 3), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("P", (9, 8, 7), "GIF", {"transparency": 0}, (255, 255, 255)),
        ("P", (9, 8, 7), "PNG", {}, (9, 8, 7)),
        ("L", 77, "JPEG", {}, (77, 77, 77)),
        ("1", 1, "TIFF", {"compression": "group4"}, (255, 255, 255)),
        ("CMYK", (255, 0, 0, 0), "JPEG", {}, (0, 255, 255)),
        ("CMYK", (0, 0, 0, 255), "TIFF", {}, (0, 0, 0)),
        ("I;16", 100 * 257, "PNG", {}, (100, 100, 100)),
        ("I;16", 1000, "PNG", {"transparency": 1000}, (255, 255, 255)),
        ("I;16B", 100 * 257, "TIFF", {}, (100, 100, 100)),
        ("I", 100 * 257, "TIFF", {}, (100, 100, 100)),
        ("F", 0.2, "TIFF", {}, (51, 51, 51)),
    ],
)
def test_every_kind_of_pixel_becomes_rgb_on_white(mode, colour, kind, options, expected):
    assert decode(saved(Image.new(mode, (1, 9), colour), kind, **options)).getpixel((0, 0)) == expected


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "TIFF", "MPO"])
def test_the_first_frame_is_taken(kind):
    red, blue = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    assert distance(decode(saved(red, kind, save_all=True, append_images=[blue])), red) <= 3


@pytest.mark.parametrize("kind", ["ICO", "PPM", "EPS", "TGA"])
def test_other_formats_are_refused(kind):
    with pytest.raises(FileError, match="not a JPEG, PNG"):
        decode(saved(BLOCKS, kind))


@pytest.mark.parametrize("size", [(9000, 9000), (100_000, 100_000), (70_000, 1)])
def test_a_size_past_the_limit_is_refused_from_the_header(size):
    with pytest.raises(InputError, match=f"{size[0]} by {size[1]} pixels"):
        decode(png_header(*size))


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_that_is_cut_short_is_named(kind):
    file = saved(BLOCKS, kind)
    with pytest.raises(FileError, match=r"^x\.y is damaged or cut short"):
        decode(file[: len(file) // 2], "x.y")


@pytest.mark.filterwarnings("ignore")
@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sampled_from(list(FORMATS)), st.dictionaries(st.integers(0, 150), st.integers(0, 255), max_size=4))
def test_damage_gives_a_picture_or_one_line(kind, changes):
    file = bytearray(saved(BLOCKS, kind))
    for place, byte in changes.items():
        file[place % len(file)] = byte
    try:
        assert decode(bytes(file)).mode == "RGB"
    except PlaitError as error:
        assert "\n" not in str(error)


def test_a_file_has_one_digest_however_it_comes(tmp_path):
    file, path = saved(BLOCKS), tmp_path / "my phötö.JPG"
    path.write_bytes(file)
    encodings = b64encode(file), encodebytes(file), urlsafe_b64encode(file).rstrip(b"=")
    urls = [f"DATA:image/jpeg;charset=utf-8;base64,{text.decode()}" for text in encodings]
    sources = [file, bytearray(file), path, str(path), path.as_uri(), *urls]
    assert {Picture.of(source).digest for source in sources} == {Picture.inline(encodings[0].decode()).digest}


def test_pixels_are_copied_and_known_by_their_shape_too():
    image = Image.new("RGB", (2, 3))
    picture = Picture.of(image)
    image.putpixel((0, 0), (9, 9, 9))
    assert picture.pixels().getpixel((0, 0)) == (0, 0, 0)
    assert len({picture.digest, Picture.of(image).digest, Picture.of(Image.new("RGB", (3, 2))).digest}) == 3
    with pytest.raises(InputError, match="0 by 0"):
        plain_rgb(Image.new("RGB", (0, 0)))


def test_an_inline_picture_is_never_a_file(tmp_path):
    (path := tmp_path / "a.png").write_bytes(saved(BLOCKS))
    for text in (str(path), path.as_uri(), path):
        with pytest.raises(InputError, match="never opened"):
            Picture.inline(text)


@pytest.mark.parametrize("size", [(50, 31), (31, 97), (5, 5)])
def test_pixels_equal_clips_processor(size):
    from transformers import CLIPImageProcessorPil

    image, theirs = BLOCKS.resize(size), CLIPImageProcessorPil(size=37, crop_size=32)
    ours = normalize(resize_and_crop(image, 37, 32, 3), theirs.image_mean, theirs.image_std)
    assert np.array_equal(ours, theirs(image)["pixel_values"][0])
