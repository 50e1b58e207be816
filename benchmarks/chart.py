"""table.py's chart, as SVG: a panel for each phase, and a group of bars for each workload."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from html import escape

COLOURS = ("#1f6feb", "#8c959f", "#d4a72c")
MARGIN, TITLES, PANEL, LONGEST = 16, 170, 290, 230
TOP, BAR, GAP = 68, 13, 14


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{escape(text)}</text>'


def _bar(x: float, y: float, length: float, colour: str, label: str) -> str:
    shape = f'<rect x="{x}" y="{y}" width="{length:.1f}" height="{BAR - 2}" rx="2" fill="{colour}"/>'
    return shape + _text(x + length + 5, y + BAR - 4, label, ' font-size="11"')


def _group(y: int, title: str, rates: Mapping[str, Sequence[float]], colours: dict, show: Callable) -> Iterator[str]:
    for line, part in enumerate(title.split(", ", 1)):
        yield _text(MARGIN, y + 14 + 15 * line, part, ' fill="#59636e"' * line)
    for panel, values in enumerate(zip(*rates.values(), strict=True)):
        for place, (engine, value) in enumerate(zip(rates, values, strict=True)):
            x = MARGIN + TITLES + panel * PANEL
            yield _bar(x, y + place * BAR, LONGEST * value / max(values), colours[engine], show(value))


def bars(
    rows: Mapping[str, Mapping[str, Sequence[float]]],
    engines: Sequence[str],
    phases: Sequence[str],
    show: Callable[[float], str],
) -> str:
    """`rows[workload][engine]` has a rate for each phase. They span a hundredfold, so each group has its own scale."""
    colours, left, y = dict(zip(engines, COLOURS, strict=True)), MARGIN + TITLES, TOP
    parts = [_bar(left + 100 * place, MARGIN, BAR - 2, colours[engine], engine) for place, engine in enumerate(engines)]
    for panel, phase in enumerate(phases):
        parts.append(_text(left + panel * PANEL, TOP - 12, f"{phase}, tokens a second", ' font-weight="bold"'))
    for title, rates in rows.items():
        parts += _group(y, title, rates, colours, show)
        y += len(engines) * BAR + GAP
    parts.append(_text(left, y + 6, "Each group is scaled to its fastest engine.", ' font-size="11" fill="#59636e"'))
    width, height = left + len(phases) * PANEL, y + 6 + MARGIN
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#1f2328">'
    # A background of its own keeps it legible on a dark page.
    return "\n".join([start, '<rect width="100%" height="100%" rx="6" fill="#fff"/>', *parts, "</svg>\n"])
