"""Searches and a roofline as one HTML page, which needs no script and no network."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from html import escape

from tecore.tuning import table
from tecore.tuning.log import Outcome

_BLUE, _ORANGE, _GREEN, _RED, _GREY = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#8a8f98"
_STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; color: #1c1e21; background: white;
       max-width: 1080px; margin: 24px auto; padding: 0 16px }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 2px 14px; text-align: right } th:first-child, td:first-child { text-align: left }
tbody { border-top: 1px solid #ddd }
.searches { display: grid; grid-template-columns: repeat(auto-fill, minmax(320px, 1fr)); gap: 18px }
figure { margin: 0; display: flex; flex-direction: column; justify-content: space-between }
figcaption span { display: block; color: #555; font-size: 12px }
svg { max-width: 100%; height: auto; font-size: 11px }
"""
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 12, 10, 36


@dataclass(frozen=True)
class _Axis:
    title: str
    low: float
    high: float
    ticks: Sequence[float]
    label: Callable[[float], str] = "{:g}".format
    scale: Callable[[float], float] = float

    @classmethod
    def logarithmic(cls, title: str, values: Sequence[float]) -> _Axis:
        low, high = min(values) / 1.6, max(values) * 1.6
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
        ticks = (step * 10.0**power for power in powers for step in (1, 2, 5))
        return cls(title, low, high, [t for t in ticks if low <= t <= high], scale=math.log)

    def fraction(self, value: float) -> float:
        low, high = self.scale(self.low), self.scale(self.high)
        return min(max((self.scale(value) - low) / (high - low), 0), 1)


class _Plot:
    def __init__(self, width: int, height: int, x: _Axis, y: _Axis) -> None:
        self._width, self._height, self._x, self._y = width, height, x, y
        self._parts: list[str] = []
        for tick in x.ticks:
            self.line([(tick, y.low), (tick, y.high)], "#eee")
            self._text(self._at(tick, y.low)[0], height - _BOTTOM + 14, x.label(tick), "middle")
        for tick in y.ticks:
            self.line([(x.low, tick), (x.high, tick)], "#eee")
            self._text(_LEFT - 5, self._at(x.low, tick)[1] + 4, y.label(tick), "end")
        self._text((_LEFT + width) / 2, height - 6, x.title, "middle")
        self._text((_BOTTOM - height) / 2, 10, y.title, "middle", ' transform="rotate(-90)"')

    def _at(self, x: float, y: float) -> tuple[float, float]:
        across = _LEFT + self._x.fraction(x) * (self._width - _LEFT - _RIGHT)
        down = _TOP + (1 - self._y.fraction(y)) * (self._height - _TOP - _BOTTOM)
        return round(across, 1), round(down, 1)

    def _text(self, x: float, y: float, text: str, anchor: str, more: str = "") -> None:
        self._parts.append(
            f'<text x="{x}" y="{y}" text-anchor="{anchor}"{more}>{escape(text)}</text>'
        )

    def label(self, x: float, y: float, text: str, colour: str) -> None:
        across, down = self._at(x, y)
        self._text(across, down - 5, text, "end", f' fill="{colour}"')

    def line(self, points: Sequence[tuple[float, float]], colour: str, width: float = 1) -> None:
        path = " ".join("{},{}".format(*self._at(*point)) for point in points)
        self._parts.append(
            f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="{width}"/>'
        )

    def dot(
        self, x: float, y: float, colour: str, title: str, size: float = 3, filled: bool = True
    ) -> None:
        across, down = self._at(x, y)
        self._parts.append(
            f'<circle cx="{across}" cy="{down}" r="{size}" stroke="{colour}" '
            f'fill="{colour if filled else "white"}"><title>{escape(title)}</title></circle>'
        )

    def svg(self) -> str:
        size = f'width="{self._width}" height="{self._height}"'
        box = f'viewBox="0 0 {self._width} {self._height}"'
        return f'<svg role="img" {size} {box}>{"".join(self._parts)}</svg>'


def _round_ticks(low: float, high: float) -> list[float]:
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(each * unit for each in (1, 2, 5, 10) if (high - low) / (each * unit) <= 6)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _search(outcome: Outcome) -> str:
    trials = outcome.trials
    speeds = [1.0, outcome.speedup, *(trial.speedup for trial in trials if trial.speedup)]
    low, high, end = min(speeds) - 0.02, max(speeds) + 0.02, max(len(trials) + 1, 5)
    x = _Axis("trial", 0, end, _round_ticks(0, end))
    y = _Axis("speed over the default", low, high, _round_ticks(low, high), "{:.2f}×".format)
    plot = _Plot(340, 210, x, y)
    plot.line([(0, 1), (end, 1)], "#444")
    best = trials[0].speedup if trials and trials[0].accepted and trials[0].speedup < 1 else 1.0
    steps = [(0.0, best)]
    for number, trial in enumerate(trials, 1):
        if trial.accepted:
            steps += [(number, best), (number, best := trial.speedup)]
    plot.line([*steps, (end, best)], _BLUE, 2)
    for number, trial in enumerate(trials, 1):
        knobs = " ".join(f"{name}={value}" for name, value in trial.changes.items())
        colour = _RED if trial.error else _BLUE if trial.accepted else _GREY
        plot.dot(number, trial.speedup, colour, f"{knobs} {trial.error}".strip(), 2.2)
    if outcome.config is not None:
        plot.dot(end, outcome.speedup, _GREEN, "confirmed", 4.5)
    caption = f"<b>{escape(outcome.label)}</b><span>{escape(table.summary(outcome))}</span>"
    return f"<figure><figcaption>{caption}</figcaption>{plot.svg()}</figure>"


def _roofline(outcomes: Sequence[Outcome]) -> str:
    points = [(each, result) for each in outcomes for result in each.results if result.flops]
    if not points:
        return ""
    bandwidth = max(each.bytes_per_second for each, _ in points) / 1e9
    peaks: dict[str, float] = {}
    for each, _ in points:
        peaks[each.spec.dtype] = max(peaks.get(each.spec.dtype, 0), each.ops_per_second / 1e9)
    ridges = [peak / bandwidth for peak in peaks.values()]
    x = _Axis.logarithmic("operations a byte", [*ridges, *(r.flops / r.bytes for _, r in points)])
    speeds = [r.flops / r.default_seconds / 1e9 for _, r in points]
    y = _Axis.logarithmic("GFLOP/s or GOP/s", [*speeds, *peaks.values(), x.low * bandwidth * 1.6])
    plot = _Plot(900, 400, x, y)
    for peak, ridge in zip(peaks.values(), ridges, strict=True):
        plot.line([(x.low, x.low * bandwidth), (ridge, peak), (x.high, peak)], "#444", 1.5)
    roofs = ", ".join(f"{dtype} {peak:.0f}" for dtype, peak in peaks.items())
    plot.label(x.high, max(peaks.values()) * 1.05, f"peak: {roofs}", "#444")
    middle = math.sqrt(x.low * min(ridges))
    plot.label(middle, middle * bandwidth, f"memory, {bandwidth:.0f} GB/s", "#444")
    for each, result in points:
        colour = (
            _ORANGE
            if each.spec.op == "attention"
            else _GREEN
            if each.spec.dtype == "int8"
            else _BLUE
        )
        intensity, title = result.flops / result.bytes, f"{each.label}, {result.tokens} tokens"
        before, after = (
            result.flops / t / 1e9 for t in (result.default_seconds, result.tuned_seconds)
        )
        plot.line([(intensity, before), (intensity, after)], colour)
        plot.dot(intensity, before, colour, f"{title}: default {before:.1f}", 4, filled=False)
        plot.dot(intensity, after, colour, f"{title}: tuned {after:.1f}")
    legend = _legend({"float matmul": _BLUE, "int8 matmul": _GREEN, "attention": _ORANGE})
    return f"<h3>Roofline</h3><p>{legend} ○ default &ensp; ● tuned</p>{plot.svg()}"


def _legend(colours: dict[str, str]) -> str:
    return "".join(
        f'<span style="color:{c}">●</span> {name} &ensp; ' for name, c in colours.items()
    )


def _table(outcomes: Sequence[Outcome]) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    bodies = (
        "".join(
            row(["" if i else name, *rest], "td")
            for i, (name, *rest) in enumerate(table.rows(each))
        )
        for each in outcomes
    )
    body = "".join(f"<tbody>{each}</tbody>" for each in bodies)
    return f"<table><thead>{row(table.HEADER, 'th')}</thead>{body}</table>"


def _joined(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """A search that was resumed is one search, with its latest confirmed result."""
    searches: dict[object, Outcome] = {}
    for each in outcomes:
        key = each.spec, tuple(each.tokens)
        if earlier := searches.get(key):
            latest = each if each.config is not None else earlier
            searches[key] = replace(latest, trials=[*earlier.trials, *each.trials])
        else:
            searches[key] = each
    return list(searches.values())


def html(outcomes: Sequence[Outcome]) -> str:
    legend = _legend(
        {"a trial": _GREY, "best so far": _BLUE, "failed": _RED, "kept, timed again": _GREEN}
    )
    parts = []
    for machine in dict.fromkeys(each.machine for each in outcomes):
        own = _joined([each for each in outcomes if each.machine == machine])
        parts += [
            f"<h2>{escape(table.heading(own[0]))}</h2>",
            _roofline(own),
            f"<h3>Searches</h3><p>{legend}Point at a trial to see its knobs.</p>",
            f'<div class="searches">{"".join(map(_search, own))}</div>',
            f"<h3>Results</h3>{_table(own)}",
        ]
    head = f'<meta charset="utf-8"><title>tecore tune</title><style>{_STYLE}</style>'
    body = "\n".join(parts)
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{body}\n</body></html>\n'
