"""The vision transformer that every family configures."""

from collections.abc import Callable, Collection, Sequence
from functools import reduce
from itertools import groupby
from types import MappingProxyType

import numpy as np
from PIL.Image import Image

from plait.formats.settings import Settings
from plait.graph.ops import Activate, Angles, Attend, Linear, Node, Norm, Remember, Rotate, require
from plait.graph.state import Paged
from plait.graph.step import Ints
from plait.media.pixels import normalize, patches
from plait.models.blocks.ffn import ACTIVATIONS
from plait.models.blocks.linear import projection, unfused
from plait.models.blocks.norm import pre_norm
from plait.models.blocks.rope import base_frequencies
from plait.models.family import MAX_HEAD_WIDTH, MAX_LAYERS, Block
from plait.models.rows import cut, unpacked
from plait.models.vision.family import Parts
from plait.models.vision.stage import Floats, Run, Stage
from plait.quant.layouts import F32
from plait.quant.tensor import Tensor

MAX_SIDE = 4096
# mmproj files have flags for only two activations, and no key for the filter that resizes.
ACTIVATION, RESAMPLE = "vision.plait.activation", "vision.plait.resample"
_ACTIVATIONS = MappingProxyType({**ACTIVATIONS, "quick_gelu": None})


def activation(settings: Settings, key: str, default: str) -> Block:
    """The function that a setting names as transformers does."""
    if kind := settings.choice(key, _ACTIVATIONS, default):
        return lambda x: Activate(kind, x)
    return lambda x: Activate("silu", x * 1.702) * (1 / 1.702)


def in_blocks(rows: np.ndarray, columns: int, side: int) -> np.ndarray:
    """Reorder a grid's rows, given in reading order, so that each square of `side` cells is consecutive."""
    return rows.reshape(-1, side, columns // side, side, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


def flattened(*kernels: Tensor) -> Tensor:
    """A convolution whose stride is its size, as a matrix. Several that see the same input are summed."""
    first = kernels[0]
    count, each = first.shape[0], first.rows // first.shape[0]

    def read(start: int, stop: int) -> np.ndarray:
        total = reduce(np.add, (cut(kernel, start * each, (stop - start) * each).floats() for kernel in kernels))
        return total.reshape(stop - start, each * first.width).view(np.uint8)

    return Tensor(first.name, F32, (count, each * first.width), read)


class Vit:
    """Biases, a gate in the feed-forward network, fused projections and the first and last norms follow the file.

    rms: the layers' norms are RMS norms.
    rope: the base of a RoPE that turns half of its frequencies by position axis 0, and half by axis 1.
    windowed: whether a layer attends within windows, by its number.
    depth: how many of the file's layers are run, if not all.
    first_norm, last_norm: the tensors of the norms before and after the layers, where the family applies them here.
    resample: Pillow's number for the filter that resizes, for files that do not say.
    named: likewise, the activation.
    channels_last: the patch kernel is a matrix, whose columns keep each pixel's colours together.
    """

    def __init__(
        self,
        parts: Parts,
        *,
        rms: bool = False,
        rope: float | None = None,
        windowed: Callable[[int], bool] = lambda layer: False,
        depth: int | None = None,
        first_norm: str | None = "v.pre_ln",
        last_norm: str | None = "v.post_ln",
        resample: int = 3,
        named: str = "quick_gelu",
        channels_last: bool = False,
    ) -> None:
        settings, self._weights = parts
        self.width = settings.integer("vision.embedding_length")
        self.image_size = settings.integer("vision.image_size", high=MAX_SIDE)
        self.patch = settings.integer("vision.patch_size", high=self.image_size)
        self.eps = settings.number("vision.attention.layer_norm_epsilon")
        self.resample = settings.integer(RESAMPLE, resample, low=0, high=5)
        self.mean, self.deviation = colours(settings)
        self._heads = settings.integer("vision.attention.head_count", high=self.width)
        self._head = self.width // self._heads
        require(self.width % self._heads == 0 and self._head <= MAX_HEAD_WIDTH, "the encoder's heads do not fit")
        gelu, silu = settings.flag("use_gelu", False), settings.flag("use_silu", False)
        named = "gelu_pytorch_tanh" if gelu else "silu" if silu else named
        self.activate, self._rms, self._windowed = activation(settings, ACTIVATION, named), rms, windowed
        self._angles = None
        if rope:
            half = tuple(base_frequencies(rope, self._head // 2).tolist())
            self._angles = Angles(half * 2, (0,) * len(half) + (1,) * len(half))

        stored = settings.integer("vision.block_count", high=MAX_LAYERS)
        self.depth = stored if depth is None else depth
        self._layers = [self._layer(f"v.blk.{layer}") for layer in range(max(stored, self.depth))][: self.depth]
        self._first, self._last = (
            self.norm(name) if f"{name}.weight" in self._weights else None for name in (first_norm, last_norm)
        )
        # A kernel for video has a second frame, where a still picture is repeated.
        names = ["v.patch_embd.weight", *{"v.patch_embd.weight.1"}.intersection(self._weights.stored)]
        shape = (3 * self.patch**2,) if channels_last else (3, self.patch, self.patch)
        kernel = flattened(*(self._weights.array(name, self.width, *shape) for name in names))
        self._channels_last = channels_last
        bias = self._weights.optional_vector("v.patch_embd.bias", self.width)
        self._embed = Stage(kernel.width, lambda x: Linear(x, kernel, bias))
        self._stages: dict[tuple[int, ...], Stage] = {}

    def norm(self, name: str | None, width: int | None = None, *, rms: bool | None = None, eps: float = 0) -> Block:
        """A norm like the layers', unless told otherwise."""
        weight = self._weights.vector(f"{name}.weight", width or self.width)
        bias = self._weights.optional_vector(f"{name}.bias", weight.width)
        return lambda x: Norm(x, weight, eps or self.eps, bias, center=not (self._rms if rms is None else rms))

    def position_table(self, rows: int | None = None) -> Tensor:
        """The learned positions, which `floats` can read."""
        return unpacked(self._weights.matrix("v.position_embd.weight", rows, self.width, exact=True))

    def _layer(self, name: str) -> Block:
        mix = pre_norm(self.norm(f"{name}.ln1"), self.attention(f"{name}.attn"))
        feed = pre_norm(self.norm(f"{name}.ln2"), self._feed_forward(f"{name}.ffn"))
        return lambda x: feed(mix(x))

    def attention(self, name: str) -> Block:
        weights, width = self._weights, self.width
        if f"{name}_qkv.weight" in weights:
            query, key, value = unfused(weights, f"{name}_qkv", width, [width] * 3)
        else:
            query, key, value = (projection(weights, f"{name}_{part}", width, width) for part in "qkv")
        output = projection(weights, f"{name}_out", width, width)
        # Nothing is kept from one layer to the next, so they take turns at the same pages.
        memory = Paged(0, self._heads, self._head, self._head)

        def turned(x: Node) -> Node:
            return Rotate(x, self._angles, self._head, adjacent=False) if self._angles else x

        return lambda x: output(Attend(turned(query(x)), Remember(turned(key(x)), value(x), memory), self._head**-0.5))

    def _feed_forward(self, name: str) -> Block:
        weights, first, second = self._weights, f"{name}_up", f"{name}_down"
        # Older converters swapped the two names.
        if (stored := weights.stored.get(f"{second}.weight")) and stored.width == self.width != stored.rows:
            first, second = second, first
        up = projection(weights, first, self.width, None)
        down = projection(weights, second, up.weight.rows, self.width)
        if f"{name}_gate.weight" not in weights:
            return lambda x: down(self.activate(up(x)))
        gate = projection(weights, f"{name}_gate", self.width, up.weight.rows)
        return lambda x: down(self.activate(gate(x)) * up(x))

    def embed(self, tile: Image, run: Run) -> Floats:
        """A row for each patch of the normalised tile, in reading order. Positions are the family's to add."""
        grid = patches(normalize(tile, self.mean, self.deviation), self.patch)
        if self._channels_last:
            grid = grid.reshape(-1, 3, self.patch**2).swapaxes(1, 2)
        return run(self._embed, grid.reshape(-1, self._embed.inputs))

    def layers(
        self,
        rows: Floats,
        run: Run,
        positions: Ints | None = None,
        windows: Sequence[int] | None = None,
        taps: Collection[int] = (),
        only: range | None = None,
    ) -> list[Floats]:
        """The outputs of the tapped layers, then the last one's. `windows` are lengths of runs of the rows.

        The last layer's output has had the last norm. `only` runs some of the layers.
        """
        together = max(self._stage((0,)).rows_in_a_step(len(rows)) // len(rows), 1) if self.depth else 1

        def group(layer: int) -> tuple[int, ...]:
            return layer // together, self._windowed(layer), sum(tap < layer for tap in taps)

        tapped = []
        for _, members in groupby(only or range(self.depth), group):
            layers = tuple(members)
            rows = run(self._stage(layers), rows, positions, windows if self._windowed(layers[0]) else None)
            if layers[-1] in taps:
                tapped.append(rows)
        return [*tapped, rows]

    def _stage(self, layers: tuple[int, ...]) -> Stage:
        if layers not in self._stages:
            first, last = self._first if layers[0] == 0 else None, self._last if layers[-1] == self.depth - 1 else None
            blocks = list(filter(None, [first, *(self._layers[layer] for layer in layers), last]))
            self._stages[layers] = Stage(self.width, lambda x: reduce(lambda x, block: block(x), blocks, x))
        return self._stages[layers]


def colours(settings: Settings) -> tuple[list[float], list[float]]:
    """The means and deviations that normalise pixels."""
    mean, deviation = (_channels(settings, f"vision.image_{name}") for name in ("mean", "std"))
    require(min(deviation) > 0, "image_std must be positive")
    return mean, deviation


def _channels(settings: Settings, key: str) -> list[float]:
    values = settings.items(key, float, count=3)
    if not np.isfinite(values).all():
        settings.malformed(key, "three finite numbers", values)
    return values
