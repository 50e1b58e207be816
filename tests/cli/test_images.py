import os
import shlex

import pytest

import plait
from plait.cli.chat import Chat
from plait.cli.images import typed_images
from plait.media.picture import Picture
from tests.models.vision.seeing import picture


@pytest.fixture
def photos(tmp_path):
    paths = tmp_path / "Ann's Photo, #1.PNG", tmp_path / "b.jpg"
    for seed, path in enumerate(paths):
        picture(90, 60, seed).save(path)
    return paths


def test_images_come_before_the_prompt_in_order(command, tiny, photos):
    file = tiny("idefics3").gguf
    with plait.load(file) as model:
        expected = model.chat([{"role": "user", "content": [*photos, "Hi"]}], max_tokens=8, temperature=0)
    flags = "--image", photos[0], "--image", photos[1], "--mmproj", file.with_name(f"mmproj-{file.name}")
    status, out, err = command("run", file, "Hi", *flags, "-n", 8, "--temp", 0)
    assert (status, out.strip()) == (0, expected.text.strip()) and "(224 of images)" in err
    assert "(224 of images)" in command("run", file, "Hi", "--raw", "--image", f"{photos[1]},{photos[1]}", "-n", 1).err


def test_mistakes_take_one_line(command, tiny, llama, photos):
    seeing = tiny("idefics3").gguf
    photos[1].write_bytes(photos[1].read_bytes()[:700])
    assert command("run", llama, "Hi", "--image", photos[0]).refused("reads no images")
    assert command("run", seeing, "Hi", "--image", photos[1]).refused("b.jpg is damaged")
    assert command("run", seeing, "Hi", "--image", "no such.png").refused("cannot read no such.png")
    assert command("run", seeing, "Hi", "--mmproj", "none.gguf").refused("none.gguf")
    assert command("run", seeing, "Hi", "--image-max-tokens", 64).refused("image_max_tokens is not supported")


def test_paths_as_people_type_or_drag_them(photos):
    first, second = map(str, photos)
    ways = [first, f'"{first}"', photos[0].as_uri()]
    if os.name != "nt":
        ways += shlex.quote(first), "".join(f"\\{sign}" if sign in " '#" else sign for sign in first)
    expected = [Picture.of(path).digest for path in photos]
    for typed in ways:
        assert [found.digest for found in typed_images(typed)] == expected[:1]
    for typed in ways[1:]:
        assert [found.digest for found in typed_images(f'{typed} "{second}"')] == expected


def test_a_chat_sends_a_picture_with_the_next_message_and_encodes_it_once(tiny, photos, capsys):
    with plait.load(tiny("idefics3").folder) as model:
        chat = Chat(model, [], {"max_tokens": 4, "temperature": 0, "logit_bias": {70: 100}}, quiet=False)
        for line in ("/image missing.png", f"/IMAGE  {photos[0]} ", "Hi", "And?"):
            assert chat.handle(line)
        err = capsys.readouterr().err
        assert "cannot read missing.png" in err and err.count("112 of images") == 2
        assert model.engine.counters.images == 1
