"""The ratios of a benchmark run as an SVG bar chart."""

from __future__ import annotations

import itertools
import math
from html import escape
from typing import BinaryIO

from tecore.bench.plot import BLUE, GREEN, GREY, ORANGE, PINK, Axis, Plot
from tecore.bench.report import Record, heading
from tecore.runtime import outputs

BAR = 11
_WIDTH, _LEFT, _TOP, _GAP = 900, 290, 60, 8
_TITLE = "tecore's speed over each peer's; left of 1x it is slower"


def _is_chart(file: BinaryIO) -> bool:
    start = file.read(1 << 16)
    return start.startswith(b"<svg ") and escape(_TITLE).encode() in start


CHART = outputs.Kind("a chart of `tecore bench`", _is_chart)


def svg(run: Record) -> str:
    """Bars start at 1x on a logarithmic axis, so a loss points left as far as a like gain right."""
    colours = dict(zip(run["peers"], itertools.cycle([BLUE, ORANGE, GREEN, PINK])))
    rows = run["results"]
    ratios = [{name: o["ratio"] for name, o in row["peers"].items() if o["ratio"]} for row in rows]
    powers = [math.log2(ratio) for each in ratios for ratio in each.values()]
    ends = math.floor(min([-1, *powers])), math.ceil(max([1, *powers]))
    ticks = [2.0**power for power in range(ends[0], ends[1] + 1)]
    x = Axis(_TITLE, ticks[0] / 1.3, ticks[-1] * 1.3, ticks, "{:g}x".format, math.log)
    # Down the page, a unit is about a pixel.
    tops = list(itertools.accumulate((BAR * max(1, len(r)) + _GAP for r in ratios), initial=_GAP))
    plot = Plot(_WIDTH, tops[-1] + _TOP + 36, x, Axis("", tops[-1], 0, []), _LEFT, _TOP)
    plot.text(16, 24, heading(run), more=' font-size="15"')
    for index, (peer, colour) in enumerate(colours.items()):
        plot.text(16 + 100 * index, 46, f"■ {peer}", more=f' fill="{colour}"')
    plot.line([(1, 0), (1, tops[-1])], "#333")
    for row, each, top in zip(rows, ratios, tops, strict=False):
        plot.label(x.low, top + BAR * max(1, len(each)) / 2, row["name"], "black", lift=-4)
        if not each:
            reason = "no peer" if row["status"] == "ok" else f"tecore: {row['status']}"
            plot.label(1.02, top + BAR / 2, reason, GREY, "start", -4)
        for index, (peer, ratio) in enumerate(each.items()):
            y = top + (index + 0.5) * BAR
            plot.line([(1, y), (ratio, y)], colours[peer], BAR - 1)
            place, anchor = (ratio * 1.02, "start") if ratio >= 1 else (ratio / 1.02, "end")
            plot.label(place, y, f"{ratio:.2f}x", "black", anchor, -4)
    return plot.svg()
