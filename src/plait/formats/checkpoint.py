"""A model's files, opened but not yet understood."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from plait.errors import FileError, UnsupportedError
from plait.quant.tensor import Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint:
    """`path` is a GGUF file (the first, if it is split) or a Hugging Face folder.

    `metadata` holds the GGUF keys, with arrays as `list[str]` or NumPy arrays, or else the folder's config.json.
    """

    kind: Literal["gguf", "hf"]
    name: str
    path: Path
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Tensor]

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Put the path before any complaint about the contents that lacks it."""
        try:
            yield
        except (FileError, UnsupportedError) as error:
            if str(self.path) in str(error):
                raise
            raise type(error)(f"{self.path}: {error}") from None

    def __repr__(self) -> str:
        return f"Checkpoint({self.kind!r}, {str(self.path)!r})"
