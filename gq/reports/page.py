"""Self-contained HTML and SVG. Pages are built as element trees, so all text is escaped."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element, tostring

BLUE, ORANGE, GREY, PALE = "#2563eb", "#d9590a", "#64748b", "#cbd5e1"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #0f172a; background: white;
       max-width: 980px; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.5em; } h2 { font-size: 1.15em; margin: 1.8em 0 0.2em; }
p { margin: 0.3em 0; color: #334155; } svg { width: 100%; height: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: 0.25em 0.6em; border-bottom: 1px solid #e2e8f0; text-align: right; }
td { white-space: nowrap; }
th:first-child, td:first-child { text-align: left; white-space: normal; overflow-wrap: anywhere; }
"""
_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 960, 70, 20, 34, 46
_MAX_TICKS = 8


def printable(text: str) -> str:
    """`text` with each control character spelled out, since a model chooses its own names."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def tag(name: str, text: str = "", children: Iterable[Element] = (), **attrs: object) -> Element:
    values = {
        key.replace("_", "-"): f"{value:.1f}" if isinstance(value, float) else str(value)
        for key, value in attrs.items()
    }
    element = Element(name, values)
    element.text = printable(text)
    element.extend(children)
    return element


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Element:
    head = tag("tr", "", (tag("th", title) for title in header))
    body = (tag("tr", "", (tag("td", cell) for cell in row)) for row in rows)
    return tag("table", "", [head, *body])


def page(title: str, parts: Iterable[Element]) -> str:
    style = Element("style")
    style.text = _STYLE
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        style,
    ]
    body = tag("body", "", [tag("h1", title), *parts])
    html = tag("html", "", [tag("head", "", head), body], lang="en")
    return "<!doctype html>\n" + tostring(html, "unicode", method="html")


@dataclass(frozen=True)
class Axis:
    label: str
    low: float
    high: float
    log: bool = False
    whole: bool = False  # ticks stand only at whole numbers

    def share(self, value: float) -> float:
        """Where `value` lies, from 0 to 1. One outside the axis lies at its end."""
        warp = math.log10 if self.log else float
        span = warp(self.high) - warp(self.low) or 1.0
        return (warp(min(max(self.low, value), self.high)) - warp(self.low)) / span

    def ticks(self) -> list[float]:
        if self.log:
            first, last = math.ceil(math.log10(self.low)), math.floor(math.log10(self.high))
            return [10.0**power for power in range(first, last + 1)]
        rough = max((self.high - self.low) / _MAX_TICKS, 1 if self.whole else 1e-30)
        unit = 10 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        return [step * n for n in range(math.ceil(self.low / step), int(self.high // step) + 1)]


class Plot:
    """An SVG chart. A mark's `note` shows when the pointer rests on it."""

    def __init__(self, x: Axis, y: Axis, legend: Sequence[tuple[str, str]], height: int = 300):
        self._x, self._y, self._height = x, y, height
        self.svg = tag(
            "svg",
            xmlns="http://www.w3.org/2000/svg",
            viewBox=f"0 0 {_WIDTH} {height}",
            font_family="sans-serif",
            font_size=13,
        )
        self.svg.append(tag("rect", width=_WIDTH, height=height, fill="white"))
        self._draw_axes()
        left = _LEFT
        for label, colour in legend:
            self.svg.append(tag("rect", x=left, y=8, width=12, height=12, fill=colour))
            self._text(label, left + 18, 19, "start")
            left += 44 + 7 * len(label)

    def bar(self, x: float, width: float, low: float, high: float, fill: str, note: str) -> None:
        left, top = self._place(x - width / 2, high)
        right, bottom = self._place(x + width / 2, low)
        size = {"width": right - left, "height": bottom - top}
        self.svg.append(tag("rect", "", [tag("title", note)], x=left, y=top, fill=fill, **size))

    def dot(self, x: float, y: float, fill: str, note: str, radius: float = 3.5) -> None:
        cx, cy = self._place(x, y)
        self.svg.append(tag("circle", "", [tag("title", note)], cx=cx, cy=cy, r=radius, fill=fill))

    def line(self, points: Iterable[tuple[float, float]], stroke: str) -> None:
        path = " ".join("{:.1f},{:.1f}".format(*self._place(*point)) for point in points)
        self.svg.append(tag("polyline", points=path, fill="none", stroke=stroke))

    def _place(self, x: float, y: float) -> tuple[float, float]:
        across = _LEFT + self._x.share(x) * (_WIDTH - _LEFT - _RIGHT)
        return across, _TOP + (1 - self._y.share(y)) * (self._height - _TOP - _BOTTOM)

    def _draw_axes(self) -> None:
        x, y = self._x, self._y
        for tick in y.ticks():
            self.line([(x.low, tick), (x.high, tick)], "#e2e8f0")
            self._text(f"{tick:g}", _LEFT - 8, self._place(x.low, tick)[1] + 4, "end")
        for tick in x.ticks():
            self._text(f"{tick:g}", self._place(tick, y.low)[0], self._height - _BOTTOM + 18)
        self.line([(x.low, y.high), (x.low, y.low), (x.high, y.low)], GREY)
        self._text(x.label, (_WIDTH + _LEFT) / 2, self._height - 8)
        middle = (self._height + _TOP - _BOTTOM) / 2
        self._text(y.label, -middle, 16, transform="rotate(-90)")

    def _text(self, text: str, x: float, y: float, anchor: str = "middle", **attrs: str) -> None:
        self.svg.append(tag("text", text, (), x=x, y=y, text_anchor=anchor, fill=GREY, **attrs))
