"""What a JSON Schema says about values, for formats that do not write them as JSON."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

Schema = Mapping[str, Any]

_KINDS = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
# Templates print these with Python's `str`.
PYTHON_WORDS = (("True", "true"), ("False", "false"), ("None", "null"))


def options(schema: object, root: Schema) -> list[Schema]:
    """The schema as alternatives, each with one `type`, or with none if it allows anything."""
    found: list[Schema] = []
    pending, followed = [schema], set()
    while pending:
        item = pending.pop()
        if not isinstance(item, Mapping):
            found += [] if item is False else [{}]
        elif isinstance(reference := item.get("$ref"), str):
            pending += [] if reference in followed else [_target(reference, root)]
            followed.add(reference)
        elif "type" not in item and isinstance(
            some := item.get("anyOf") or item.get("oneOf") or item.get("allOf"), list
        ):
            pending += some
        elif isinstance(values := [item["const"]] if "const" in item else item.get("enum"), list):
            found += [{"type": kind(value), "const": value} for value in values]
        else:
            types = item.get("type", "object" if "properties" in item else None)
            found += [{**item, "type": one} for one in (types if isinstance(types, list) else [types])]
    return found


def properties(schema: Schema) -> Schema:
    declared = schema.get("properties")
    return declared if isinstance(declared, Mapping) else {}


def kind(value: object) -> str:
    return _KINDS.get(type(value), "null")


def typed(text: str, schema: object, root: Schema) -> object:
    """A value that was written without quotes. It is a string unless it reads as something else that fits."""
    kinds = {str(option.get("type")).replace("integer", "number") for option in options(schema, root)}
    with suppress(ValueError):
        value = loads(dict(PYTHON_WORDS).get(text.strip(), text))
        if "string" not in kinds or (kind(value) != "string" and kind(value) in kinds):
            return value
    return text


def loads(text: str) -> Any:
    """As `json.loads`, but raises ValueError for all that could not be sent on as JSON, such as NaN."""
    try:
        value = json.loads(text, strict=False)
        dumps(value).encode()
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return value


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _target(reference: str, root: Any) -> object:
    for step in reference.split("/")[1:]:
        root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, Mapping) else None
    return root
