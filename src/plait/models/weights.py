"""A model's tensors by their GGUF names, each checked as it is taken."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from plait.errors import FileError, UnsupportedError
from plait.formats.gguf_types import I32
from plait.models.rows import widened
from plait.quant.layouts import BF16, FLOATS, LAYOUTS, Layout
from plait.quant.tensor import Tensor

# Gives the matrix to use in place of a stored one.
Recode = Callable[[Tensor], Tensor]


class Weights:
    """Taking a name twice gives the same object, so that a backend stores it once."""

    def __init__(self, stored: Mapping[str, Tensor], recode: Recode | None = None) -> None:
        self.stored = stored
        self.taken: dict[str, Tensor] = {}
        self._recode = recode

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def _find(self, name: str, layouts: tuple[Layout, ...]) -> Tensor:
        if name not in self.stored:
            raise FileError(f"tensor {name} is missing")
        tensor = self.stored[name]
        if tensor.layout not in layouts:
            known = ", ".join(layout.name for layout in layouts)
            raise UnsupportedError(f"tensor {name} has type {tensor.layout}, which is not supported (only {known})")
        return tensor

    @staticmethod
    def _check(tensor: Tensor, *shape: int) -> None:
        if tensor.shape != shape:
            raise FileError(f"tensor {tensor.name} is {list(tensor.shape)}, but the settings call for {list(shape)}")

    def array(self, name: str, *shape: int) -> Tensor:
        """A small tensor of floats, which is never recoded."""
        tensor = self._find(name, FLOATS)
        self._check(tensor, *shape)
        return self.taken.setdefault(name, tensor)

    def integers(self, name: str, *shape: int) -> Tensor:
        tensor = self._find(name, (I32,))
        self._check(tensor, *shape)
        return self.taken.setdefault(name, tensor)

    def vector(self, name: str, width: int) -> Tensor:
        return self.array(name, width)

    def optional_vector(self, name: str, width: int) -> Tensor | None:
        return self.vector(name, width) if name in self else None

    def matrix(self, name: str, rows: int | None, width: int, *, exact: bool = False) -> Tensor:
        """`rows` may be left to the file. An `exact` matrix is too small or too sensitive to be recoded."""
        return self._take(name, (rows or self._find(name, LAYOUTS).rows, width), exact)

    def stack(self, name: str, count: int, rows: int, width: int, *, exact: bool = False) -> Tensor:
        """`count` matrices, such as one for each expert."""
        return self._take(name, (count, rows, width), exact)

    def kernel(self, name: str, *shape: int) -> Tensor:
        """A convolution's weights, which may be recoded."""
        return self._take(name, shape, exact=False)

    def _take(self, name: str, shape: tuple[int, ...], exact: bool) -> Tensor:
        if name not in self.taken:
            tensor = self._find(name, LAYOUTS)
            if (1, *tensor.shape) == shape:
                # GGUF drops a leading axis of one.
                tensor = replace(tensor, shape=shape)
            self._check(tensor, *shape)
            if exact:
                # A backend may round the activations of BF16 weights.
                tensor = widened(tensor) if tensor.layout == BF16 else tensor
            elif self._recode:
                tensor = self._recode(tensor)
            self.taken[name] = tensor
        return self.taken[name]
