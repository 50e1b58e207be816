"""Rotary positions: their frequencies, scalings and position axes."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from plait.errors import FileError
from plait.formats.settings import Settings
from plait.graph.ops import Angles, Node, Rotate
from plait.models.family import Parts
from plait.quant.tensor import Tensor

Floats = NDArray[np.float64]
AxisLayout = Literal["sectioned", "interleaved"]
ROPE_PATTERN = "attention.rope_pattern"


@dataclass(frozen=True)
class Rope:
    angles: Angles
    head_width: int
    adjacent: bool

    def __call__(self, x: Node) -> Node:
        return Rotate(x, self.angles, self.head_width, self.adjacent)


def base_frequencies(base: float, width: int) -> Floats:
    return base ** -(np.arange(0, width, 2, dtype=np.float64) / width)


def yarn_magnitude(factor: float, slope: float = 1.0) -> float:
    return 1 + 0.1 * slope * math.log(max(factor, 1))


def _yarn_share(settings: Settings, base: float, width: int, trained: int, truncate: bool) -> Floats:
    """How far each frequency is slowed: not at all if it turns often within the trained length, fully if seldom."""

    def index(key: str, default: float) -> float:
        turns = settings.positive(key, default)
        return width * math.log(trained / (turns * 2 * math.pi)) / (2 * math.log(base))

    low, high = index("rope.scaling.yarn_beta_fast", 32), index("rope.scaling.yarn_beta_slow", 1)
    if settings.flag("rope.scaling.yarn_truncate", truncate):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    return np.clip((np.arange(width // 2, dtype=np.float64) - low) / (high - low or 0.001), 0, 1)


def slowed(frequencies: Floats, stored: Tensor) -> Floats:
    """Each frequency over its stored divisor."""
    divisors = stored.floats()
    if not np.all(divisors > 1e-6):
        raise FileError(f"tensor {stored.name} must hold positive numbers")
    return frequencies / divisors[: len(frequencies)]


def _scaled(
    parts: Parts, base: float, width: int, truncate: bool, yarn_slope: float, padded: bool = False
) -> tuple[Floats, float]:
    """The frequencies, and the magnitude of their sines and cosines. If `padded`, a file may have spare divisors."""
    settings, frequencies = parts.settings, base_frequencies(base, width)
    # A factor with no type is linear, and a factor of 0 is unset. Old files have the second key.
    kind = settings.choice("rope.scaling.type", {name: name for name in ("none", "linear", "yarn")}, "linear")
    factor = 1.0
    if kind != "none":
        factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 1)) or 1
    magnitude = settings.positive("rope.scaling.attn_factor", 1)
    if kind == "linear":
        frequencies /= factor
    elif kind == "yarn":
        settings.expect("rope.scaling.yarn_ext_factor", 1)
        trained = settings.integer("rope.scaling.original_context_length", parts.context_length)
        share = _yarn_share(settings, base, width, trained, truncate)
        frequencies *= 1 - share + share / factor
        magnitude *= settings.positive("rope.scaling.yarn_attn_factor", yarn_magnitude(factor, yarn_slope))
    # Llama 3's scaling is stored as a divisor for each frequency.
    if stored := parts.weights.stored.get("rope_freqs.weight"):
        count = max(width // 2, stored.width if padded else 0)
        frequencies = slowed(frequencies, parts.weights.vector("rope_freqs.weight", count))
    if frequencies.max() > 1e6:
        raise FileError("the RoPE scaling settings give absurd frequencies")
    return frequencies, magnitude


def _axes(settings: Settings, count: int, layout: AxisLayout) -> tuple[int, ...]:
    """Which of a position's axes (time, y, x, extra) turns each frequency."""
    key = "rope.dimension_sections"
    sections = settings.items(key, int, count=4)
    if min(sections) < 0 or sum(sections) != count:
        settings.malformed(key, f"four counts that add up to {count}", sections)
    if layout == "sectioned":
        return tuple(axis for axis, size in enumerate(sections) for _ in range(size))
    return tuple(i % 3 if i < 3 * sections[i % 3] else 0 for i in range(count))


def _rotated_width(settings: Settings, key: str, usual: int, head_width: int, times: int = 1) -> int:
    """The file's number is `times` the columns that are rotated."""
    if (width := settings.integer(key, usual, high=times * head_width)) % (2 * times):
        settings.malformed(key, "even" if times == 1 else f"a multiple of {2 * times}", width)
    return width // times


def rotating_layers(parts: Parts, period: int) -> list[int]:
    """A flag for each layer. Unless the file lists them, the last of every `period` has no positions."""
    if ROPE_PATTERN in parts.settings:
        return parts.per_layer(ROPE_PATTERN)
    return [not period or (layer + 1) % period > 0 for layer in range(parts.layers)]


def local_rope(parts: Parts, head_width: int, rotated: int | None = None) -> Rope:
    """For layers with a window that have a base of their own, and that no scaling applies to.

    Unless the file says otherwise, it turns `rotated` columns, or all.
    """
    base = parts.settings.number("rope.freq_base_swa", 10_000, low=1.001)
    width = _rotated_width(parts.settings, "rope.dimension_count_swa", rotated or head_width, head_width)
    frequencies = base_frequencies(base, width)
    return Rope(Angles(tuple(frequencies.tolist()), (0,) * len(frequencies)), head_width, adjacent=False)


def rope(
    parts: Parts,
    *,
    adjacent: bool = False,
    axes: AxisLayout | None = None,
    base_key: str = "rope.freq_base",
    base: float = 10_000,
    truncate: bool = True,
    yarn_slope: float = 1.0,
    halved: bool = False,
) -> Rope:
    """`base` is for files that lack `base_key`, and `truncate` for those that do not say it of YaRN's ramp.

    `yarn_slope` gives YaRN's magnitude, for files that have none.
    With `halved`, half as many columns turn as the file says, and its divisors may be padded.
    """
    settings = parts.settings
    width = _rotated_width(settings, "rope.dimension_count", parts.key_width, parts.key_width, 2 if halved else 1)
    base = settings.number(base_key, base, low=1.001)
    frequencies, magnitude = _scaled(parts, base, width, truncate, yarn_slope, padded=halved)
    turning = _axes(settings, width // 2, axes) if axes else (0,) * (width // 2)
    return Rope(Angles(tuple(frequencies.tolist()), turning, magnitude), parts.key_width, adjacent)
