"""The ratios of a benchmark run as an SVG bar chart."""

from __future__ import annotations

import math
from html import escape

from tecore.bench.report import Record, heading

COLOURS = "#0072b2", "#e69f00", "#009e73", "#cc79a7"  # distinct to colour-blind readers too
WIDTH, LEFT, RIGHT, TOP = 900, 320, 830, 84
BAR, GAP = 12, 7


def svg(run: Record) -> str:
    """Bars start at 1x on a logarithmic axis, so a loss points left as far as a like gain right."""
    colours = {name: COLOURS[i % len(COLOURS)] for i, name in enumerate(run["peers"])}
    rows = [
        (row["name"], {name: o["ratio"] for name, o in row["peers"].items() if o["ratio"]})
        for row in run["results"]
    ]
    powers = [math.log2(ratio) for _, ratios in rows for ratio in ratios.values()]
    low, high = math.floor(min([-1, *powers])), math.ceil(max([1, *powers]))

    def x(ratio: float) -> float:
        return LEFT + (math.log2(ratio) - low) / (high - low) * (RIGHT - LEFT)

    bars, y = [], TOP
    for (name, ratios), row in zip(rows, run["results"], strict=True):
        height = BAR * max(1, len(ratios))
        bars.append(_text(LEFT - 44, y + height / 2 + 4, name, "end"))
        if not ratios:
            reason = "no peer" if row["status"] == "ok" else f"tecore: {row['status']}"
            bars.append(_text(x(1) + 4, y + 10, reason, size=10))
        for i, (peer, ratio) in enumerate(ratios.items()):
            top, (start, end) = y + i * BAR, sorted((x(1), x(ratio)))
            bars.append(_rect(start, top, max(end - start, 1), BAR - 1, colours[peer]))
            place, anchor = (end + 4, "start") if ratio >= 1 else (start - 4, "end")
            bars.append(_text(place, top + 9, f"{ratio:.2f}x", anchor, size=10))
        y += height + GAP

    parts = [
        _rect(0, 0, WIDTH, y + 10, "white"),
        _text(16, 24, heading(run), size=15),
        _text(16, 46, "tecore's speed over each peer's; left of 1x it is slower"),
    ]
    for i, (peer, colour) in enumerate(colours.items()):
        left = RIGHT - 100 * (len(colours) - i)
        parts += [_rect(left, 36, BAR, BAR, colour), _text(left + 16, 46, peer)]
    for ratio in (2.0**power for power in range(low, high + 1)):
        parts.append(_rect(x(ratio), TOP - 6, 1, y - TOP + 6, "#333" if ratio == 1 else "#ddd"))
        parts.append(_text(x(ratio), TOP - 10, f"{ratio:g}x", "middle"))
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 10}" '
        f'viewBox="0 0 {WIDTH} {y + 10}" font-family="sans-serif">'
    )
    return "\n".join([opening, *parts, *bars, "</svg>\n"])


def _rect(x: float, y: float, width: float, height: float, fill: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{fill}"/>'


def _text(x: float, y: float, text: str, anchor: str = "start", size: int = 12) -> str:
    place = f'x="{x:.1f}" y="{y}" text-anchor="{anchor}"'
    return f'<text {place} font-size="{size}">{escape(text)}</text>'
