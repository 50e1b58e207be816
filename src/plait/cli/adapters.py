"""The flags for LoRAs and control vectors."""

import csv
import math
import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import TYPE_CHECKING

from plait.cli.parser import UsageError

if TYPE_CHECKING:
    from plait.adapter import Adapter
    from plait.api import Model


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("adapters", "Repeat a flag, or put commas between its values.").add_argument
    for kind, what in (("lora", "a GGUF file, a PEFT folder or a hub name"), ("control-vector", "a GGUF file")):
        dest, scaled = kind.replace("-", "_"), "the same, with a scale other than 1"
        add(f"--{kind}", type=_plain, action="extend", dest=dest, default=[], metavar="PATH", help=what)
        add(f"--{kind}-scaled", type=_scaled, action="extend", dest=dest, metavar="PATH:SCALE", help=scaled)
    add("--control-vector-layer-range", type=int, nargs=2, metavar=("FIRST", "LAST"), help="steer only these layers")


def load(model: "Model", args: Namespace) -> dict["Adapter", float]:
    return loras(model, args) | control_vectors(model, args)


def loras(model: "Model", args: Namespace) -> dict["Adapter", float]:
    """In the order given."""
    found = {model.load_adapter(source): scale for source, scale in args.lora}
    if wrong := [adapter for adapter in found if _steers(adapter)]:
        raise UsageError(f"{wrong[0].name} is a control vector: give it with --control-vector")
    return found


def control_vectors(model: "Model", args: Namespace) -> dict["Adapter", float]:
    span = args.control_vector_layer_range
    if span and not args.control_vector:
        raise UsageError("--control-vector-layer-range needs a --control-vector")
    # In llama.cpp's flag, 0 or less asks for the default.
    layers = span and range(span[0], span[1] + 1 if span[1] > 0 else model.description.layers)
    found = {model.load_adapter(source, layers=layers): scale for source, scale in args.control_vector}
    if wrong := [adapter for adapter in found if not _steers(adapter)]:
        raise UsageError(f"{wrong[0].name} is a LoRA: give it with --lora")
    return found


def _steers(adapter: "Adapter") -> bool:
    return bool(adapter.changes and adapter.changes.directions)


def _items(text: str, path: str) -> list[str]:
    """A comma in the name of a file that exists parts nothing."""
    if os.path.exists(os.path.expanduser(path)):
        return [text]
    try:
        return next(csv.reader([text], skipinitialspace=True)) or [text]
    except csv.Error:
        return [text]


def _plain(text: str) -> list[tuple[str, float]]:
    return [(item, 1.0) for item in _items(text, text)]


def _scaled(text: str) -> list[tuple[str, float]]:
    found = []
    for item in _items(text, text.rpartition(":")[0]):
        source, _, number = item.rpartition(":")
        try:
            scale = float(number)
        except ValueError:
            scale = math.nan
        if not source or not math.isfinite(scale):
            raise ArgumentTypeError(f"this takes PATH:SCALE, such as adapter.gguf:0.5, not {item!r}")
        found.append((source, scale))
    return found
