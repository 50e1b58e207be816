"""`plait inspect`: what is in a model's files, and whether plait can run it."""

import json
import math
from argparse import Namespace
from collections import Counter
from typing import Any

import numpy as np

from plait.api import read_tokenizer
from plait.cli.parser import Parser, refuse_words
from plait.cli.terminal import write
from plait.errors import FileError, TemplateError, UnsupportedError
from plait.formats import Checkpoint, open_checkpoint
from plait.models import describe

_SHOWN_ITEMS = 8


def configure(parser: Parser) -> None:
    parser.takes("")
    add = parser.add_argument
    add("--metadata", action="store_true", help="also list the metadata, with long arrays cut short")
    add("--tensors", action="store_true", help="also list the tensors")
    add("--template", action="store_true", help="print only the chat template")
    add("--json", action="store_true", help="print JSON")


def execute(args: Namespace) -> None:
    refuse_words(args.words)
    checkpoint = open_checkpoint(args.model, weights=not args.template)
    if args.template:
        if (template := read_tokenizer(checkpoint).template) is None:
            raise TemplateError(f"{checkpoint.name} has no chat template")
        write(template + "\n")
        return
    facts = _file_facts(checkpoint) | _model_facts(checkpoint) | _tokenizer_facts(checkpoint)
    lists: dict[str, dict[str, Any]] = {}
    if args.metadata:
        lists["metadata"] = {key: _abridged(value) for key, value in checkpoint.metadata.items()}
    if args.tensors:
        tensors = checkpoint.tensors.items()
        lists["tensors"] = {name: {"type": item.layout.name, "shape": list(item.shape)} for name, item in tensors}
    if args.json:
        write(json.dumps(facts | lists, indent=2) + "\n")
    else:
        named = {key.replace("_", " "): value for key, value in facts.items()}
        write("\n".join(map(_table, [named, *lists.values()])))


def _file_facts(checkpoint: Checkpoint) -> dict[str, Any]:
    tensors, metadata = checkpoint.tensors.values(), checkpoint.metadata
    return {
        "name": checkpoint.name,
        "path": str(checkpoint.path),
        "format": "GGUF" if checkpoint.kind == "gguf" else "Hugging Face",
        "architecture": _abridged(metadata.get("general.architecture", metadata.get("model_type"))),
        "parameters": sum(math.prod(tensor.shape) for tensor in tensors),
        "weight_bytes": sum(tensor.nbytes for tensor in tensors),
        "tensor_types": dict(Counter(tensor.layout.name for tensor in tensors).most_common()),
    }


def _model_facts(checkpoint: Checkpoint) -> dict[str, Any]:
    try:
        model = describe(checkpoint)
    except (FileError, UnsupportedError) as error:
        return {"runs": False, "problem": str(error)}
    scoring = "rerank" if model.pooling == "rank" else "embed"
    return {
        "runs": True,
        "use": "generate" if model.generates else "decide" if model.decision else scoring,
        "layers": model.layers,
        "width": model.width,
        "context_length": model.context_length,
        "pooling": model.pooling,
        "sampling_defaults": model.sampling,
    }


def _tokenizer_facts(checkpoint: Checkpoint) -> dict[str, Any]:
    try:
        tokenizer = read_tokenizer(checkpoint)
    except (FileError, UnsupportedError) as error:
        return {"tokenizer_problem": str(error)}
    return {
        "vocabulary": tokenizer.size,
        "adds_bos": bool(tokenizer.frame.before),
        "end_tokens": [tokenizer.vocabulary.piece(token) for token in sorted(tokenizer.end_tokens)],
        "chat_template": tokenizer.template is not None,
    }


def _abridged(value: Any) -> Any:
    """A metadata value in JSON's types."""
    if isinstance(value, list | np.ndarray):
        more = [f"... {len(value)} in all"] if len(value) > _SHOWN_ITEMS else []
        return [*map(_abridged, value[:_SHOWN_ITEMS]), *more]
    plain = value.item() if isinstance(value, np.generic) else value
    return str(plain) if isinstance(plain, float) and not math.isfinite(plain) else plain


def _table(rows: dict[str, Any]) -> str:
    width = min(max(map(len, rows), default=0), 60)
    return "".join(f"{_cell(key):<{width}}  {_cell(value)}\n" for key, value in rows.items())


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, dict):
        return ", ".join(f"{key} {item}" for key, item in value.items()) or "none"
    if isinstance(value, str) and value.isprintable():
        return value
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 200 else text[:200] + "..."
