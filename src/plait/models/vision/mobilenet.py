"""MobileNetV5's four levels, each at half the resolution of the one before. Its blocks follow the file's tensors.

A row is a pixel. Where a convolution has a stride, a row is a square of four pixels instead.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from plait.graph.columns import Affine, Columns, Join
from plait.graph.ops import Activate, Attend, Linear, Node, Norm, Remember, require, require_shape
from plait.graph.spatial import Depthwise
from plait.graph.state import Paged
from plait.models.family import MAX_HEAD_WIDTH, Block
from plait.models.rows import rearranged
from plait.models.vision.stage import Floats, Run, Stage
from plait.models.vision.vit import in_blocks
from plait.models.weights import Weights
from plait.quant.tensor import Tensor

EPS = 1e-6
_LEVELS = 4
# A dense convolution's inputs are gathered for about this many pixels at a time, so that they stay in the cache.
_BAND = 2048

# From an array [side, side, channels] to another.
Pass = Callable[[Floats, Run], Floats]


class Piece(NamedTuple):
    """A block, and the pixels each way in the rows that it takes and gives."""

    block: Block
    takes: int = 1
    gives: int = 1


def chain(*blocks: Block) -> Block:
    return lambda x: reduce(lambda x, block: block(x), blocks, x)


def _each(block: Block, span: int) -> Block:
    """Apply a block to each pixel of rows that hold `span` each way."""

    def apply(x: Node) -> Node:
        width = x.width // span**2
        return reduce(Join, (block(Columns(x, first, width)) for first in range(0, x.width, width)))

    return apply if span > 1 else block


def _gelu(x: Node) -> Node:
    return Activate("gelu_tanh", x)


def _residual(block: Block) -> Block:
    def apply(x: Node) -> Node:
        result = block(x)
        return x + result if result.width == x.width else result

    return apply


def _dense(stage: Stage, size: int, stride: int, *, residual: bool) -> Pass:
    """Run a stage on each window of the picture, with its columns ordered as [size, size, channels]."""

    def apply(image: Floats, run: Run) -> Floats:
        side, spare = len(image) // stride, size - stride
        padded = np.pad(image, [(spare // 2, spare - spare // 2)] * 2 + [(0, 0)])
        windows = sliding_window_view(padded, (size, size), (0, 1))[::stride, ::stride].transpose(0, 1, 3, 4, 2)
        result, lines = np.empty((side, side, stage.width), np.float32), max(_BAND // side, 1)
        for top in range(0, side, lines):
            band = slice(top, top + lines)
            result[band] = run(stage, windows[band].reshape(-1, stage.inputs)).reshape(-1, side, stage.width)
        return result + image if residual else result

    return apply


def _whole(stage: Stage, takes: int, gives: int) -> Pass:
    def apply(image: Floats, run: Run) -> Floats:
        side = len(image) // takes
        rows = run(stage, in_blocks(image.reshape(-1, image.shape[2]), len(image), takes).reshape(side**2, -1))
        return rows.reshape(side, side, gives, gives, -1).swapaxes(1, 2).reshape(side * gives, side * gives, -1)

    return apply


class MobileNet:
    """`size` is the picture's side, and `widths` are the channels that each level ends with."""

    def __init__(self, weights: Weights, size: int) -> None:
        self._weights, self._side, self._width = weights, size, 3
        self._passes: list[Pass] = []
        self._pieces: list[Piece] = []
        self._add_dense("v.conv_stem.conv", "v.conv_stem.bn", stride=2)
        self._levels: list[list[Pass]] = []
        self.widths: list[int] = []
        for level in range(_LEVELS):
            for number, name in enumerate(self._names(level)):
                self._add_block(name, stride=1 if number else 2)
            self._close()
            require(self._side << level + 2 == size, f"level {level} of the encoder does not halve the picture")
            self._levels.append(self._passes)
            self._passes = []
            self.widths.append(self._width)

    def __call__(self, image: Floats, run: Run) -> Iterator[Floats]:
        """Each level's result."""
        for passes in self._levels:
            for apply in passes:
                image = apply(image, run)
            yield image

    def _names(self, level: int) -> Iterator[str]:
        for name in (f"v.blk.{level}.{number}" for number in count()):
            if not any(f"{name}.{part}.weight" in self._weights for part in ("conv_exp", "pw_exp.conv", "norm")):
                return
            yield name

    def _add_block(self, name: str, stride: int) -> None:
        if f"{name}.conv_exp.weight" in self._weights:
            narrow = chain(self._product(f"{name}.conv_pwl"), self.norm(f"{name}.bn2"))
            self._add_dense(f"{name}.conv_exp", f"{name}.bn1", stride, narrow)
        elif f"{name}.norm.weight" in self._weights:
            self._add(self._attention(name))
        elif stride > 1:
            self._add_halving(name)
        else:
            start, middle = self._optional(f"{name}.dw_start"), self._optional(f"{name}.dw_mid", _gelu)
            block = _residual(chain(*start, self.widen(name), *middle, self.narrow(name)))
            # A block that treats each pixel alone takes the rows as they come.
            span = self._pieces[-1].gives if self._pieces and not start and not middle else 1
            self._add(Piece(_each(block, span), span, span))

    def _add_halving(self, name: str) -> None:
        for block in self._optional(f"{name}.dw_start"):
            self._add(Piece(block))
        middle = self._depthwise(f"{name}.dw_mid.conv", f"{name}.dw_mid.bn", stride=2)
        self._add(Piece(chain(_each(self.widen(name), 2), middle, _gelu, self.narrow(name)), takes=2))
        self._side //= 2

    def _add(self, piece: Piece) -> None:
        """Pieces share a stage for as long as their rows need no rearranging."""
        if self._pieces and self._pieces[-1].gives != piece.takes:
            self._close()
        self._pieces.append(piece)

    def _close(self) -> None:
        if pieces := self._pieces:
            takes, gives = pieces[0].takes, pieces[-1].gives
            stage = Stage(self._width * takes**2, chain(*(piece.block for piece in pieces)))
            self._passes.append(_whole(stage, takes, gives))
            self._pieces, self._width = [], stage.width // gives**2

    def _add_dense(self, name: str, norm: str, stride: int, *more: Block) -> None:
        self._close()
        size = self._kernel(name).width
        require(size >= stride, f"{name} is smaller than its stride")
        stage = Stage(size**2 * self._width, chain(self._product(name), self.norm(norm), _gelu, *more))
        self._passes.append(_dense(stage, size, stride, residual=stride == 1 and stage.width == self._width))
        self._side, self._width = self._side // stride, stage.width

    def _kernel(self, name: str) -> Tensor:
        """[outputs, inputs, size, size]"""
        stored = self._weights.stored.get(f"{name}.weight")
        outputs, inputs, size, _ = stored.shape if stored and len(stored.shape) == 4 else (1, 1, 1, 1)
        return self._weights.kernel(f"{name}.weight", outputs, inputs, size, size)

    def _channels(self, name: str) -> Tensor | None:
        """A vector, which files may shape to go with a picture."""
        stored = self._weights.stored.get(name)
        return stored and Tensor.of(name, self._weights.array(name, *stored.shape).floats().ravel())

    def _product(self, name: str) -> Block:
        kernel, bias = self._kernel(name), self._channels(f"{name}.bias")
        outputs, inputs, size, _ = kernel.shape
        matrix = rearranged(
            kernel, (outputs, inputs * size**2), lambda x: x.reshape(-1, inputs, size**2).swapaxes(1, 2)
        )
        return lambda x: Linear(x, matrix, bias)

    def norm(self, name: str, eps: float = EPS) -> Block:
        """Over a pixel's channels."""
        return lambda x: Norm(x, self._weights.vector(f"{name}.weight", x.width), eps)

    def _scale(self, name: str) -> Block:
        gains = self._channels(f"{name}.layer_scale.gamma")

        def scale(x: Node) -> Node:
            require_shape(gains, x.width)
            return Affine(x, gains) if gains else x

        return scale

    def widen(self, name: str) -> Block:
        return chain(self._product(f"{name}.pw_exp.conv"), self.norm(f"{name}.pw_exp.bn"), _gelu)

    def narrow(self, name: str) -> Block:
        return chain(self._product(f"{name}.pw_proj.conv"), self.norm(f"{name}.pw_proj.bn"), self._scale(name))

    def _depthwise(self, name: str, norm: str, stride: int = 1) -> Block:
        kernel, side = self._kernel(name), self._side // stride
        taps = Tensor.of(kernel.name, np.moveaxis(kernel.floats(), 0, -1).ravel())
        return chain(lambda x: Depthwise(x, taps, kernel.width, side, stride), self.norm(norm))

    def _optional(self, name: str, *more: Block) -> list[Block]:
        """A depthwise convolution and what follows it, if the file has one."""
        return [self._depthwise(f"{name}.conv", f"{name}.bn"), *more] if f"{name}.conv.weight" in self._weights else []

    def _attention(self, name: str) -> Piece:
        """One head of keys and values, for each pixel or each square. A square's queries count as more heads."""
        span = 2 if f"{name}.attn.key.down_conv.weight" in self._weights else 1

        def remembered(part: str) -> Block:
            halve = [self._depthwise(f"{part}.down_conv", f"{part}.norm", span)] if span > 1 else []
            return chain(*halve, self._product(f"{part}.proj"))

        norm, query = _each(self.norm(f"{name}.norm"), span), _each(self._product(f"{name}.attn.query.proj"), span)
        key, value = remembered(f"{name}.attn.key"), remembered(f"{name}.attn.value")
        output = _each(chain(self._product(f"{name}.attn.output.proj"), self._scale(name)), span)

        def attend(x: Node) -> Node:
            keys, values = key(x), value(x)
            require(max(keys.width, values.width) <= MAX_HEAD_WIDTH, "the encoder's heads are too wide")
            memory = Remember(keys, values, Paged(0, 1, keys.width, values.width))
            return output(Attend(query(x), memory, keys.width**-0.5))

        return Piece(_residual(chain(norm, attend)), span, span)
