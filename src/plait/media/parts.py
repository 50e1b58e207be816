"""Finding the pictures in messages, in any of the shapes that chat APIs give them."""

from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

from plait.errors import InputError
from plait.media.picture import is_picture

_TYPES = ("image", "image_url", "input_image")
# Where OpenAI, Anthropic and transformers keep the picture in such a part, or in an object inside it.
_KEYS = ("image", "image_url", "source", "url", "path")

Opener = Callable[[object, str], object]


def image_part(source: object) -> dict[str, Any]:
    return {"type": "image", "image": source}


def is_image_part(item: object) -> bool:
    return item.get("type") in _TYPES if isinstance(item, Mapping) else is_picture(item)


def source_of(item: Any, name: str) -> object:
    """The path, URL, bytes or pixels that a part holds."""
    for _ in range(2):
        if isinstance(item, Mapping):
            if item.get("base64") is not None:
                return f"data:;base64,{item['base64']}"
            if item.get("type") == "base64":
                return f"data:;base64,{item.get('data', '')}"
            item = next((item[key] for key in _KEYS if item.get(key) is not None), None)
    if item is None:
        raise InputError(f'{name} holds no picture; write {{"type": "image_url", "image_url": {{"url": ...}}}}')
    return item


def with_images(messages: Any, opener: Opener) -> Any:
    """The messages with each picture as `image_part(opener(source, name))`. Whatever else is wrong is left as it is."""
    if not isinstance(messages, list | tuple):
        return messages
    numbers = count(1)

    def opened(part: object) -> object:
        if not is_image_part(part):
            return part
        name = f"image {next(numbers)}"
        return image_part(opener(source_of(part, name), name))

    def rewritten(message: Any) -> object:
        parts = _parts(message) if isinstance(message, Mapping) else []
        if not any(map(is_image_part, parts)):
            return message
        return {**message, "images": None, "content": [opened(part) for part in parts]}

    return [rewritten(message) for message in messages]


def _parts(message: Mapping[str, Any]) -> list[Any]:
    """Ollama's clients list a message's pictures beside its content."""
    beside = _listed(message.get("images"))
    return [*(item if is_image_part(item) else image_part(item) for item in beside), *_listed(message.get("content"))]


def _listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
