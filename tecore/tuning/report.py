"""Searches and a roofline as one HTML page, which needs no script and no network."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from html import escape

from tecore.bench.plot import BLUE, GREEN, GREY, ORANGE, PINK, RED, Axis, Plot, round_ticks
from tecore.runtime import outputs
from tecore.tuning import table
from tecore.tuning.log import Outcome

_START = '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><title>tecore tune</title>'
REPORT = outputs.Kind("a report of `tecore tune`", outputs.starting_with(_START.encode()))
_STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; color: #1c1e21; background: white;
       max-width: 1080px; margin: 24px auto; padding: 0 16px }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 2px 14px; text-align: right } th:first-child, td:first-child { text-align: left }
tbody { border-top: 1px solid #ddd }
.searches { display: grid; grid-template-columns: repeat(auto-fill, minmax(320px, 1fr)); gap: 18px }
figure { margin: 0; display: flex; flex-direction: column; justify-content: space-between }
figcaption span { display: block; color: #555; font-size: 12px }
svg { max-width: 100%; height: auto }
"""


def _search(outcome: Outcome) -> str:
    trials = outcome.trials
    speeds = [1.0, outcome.speedup, *(trial.speedup for trial in trials if trial.speedup)]
    low, high, end = min(speeds) - 0.02, max(speeds) + 0.02, max(len(trials) + 1, 5)
    x = Axis("trial", 0, end, round_ticks(0, end))
    y = Axis("speed over the default", low, high, round_ticks(low, high), "{:.2f}×".format)
    plot = Plot(340, 210, x, y)
    plot.line([(0, 1), (end, 1)], "#444")
    best = trials[0].speedup if trials and trials[0].accepted and trials[0].speedup < 1 else 1.0
    steps = [(0.0, best)]
    for number, trial in enumerate(trials, 1):
        if trial.accepted:
            steps += [(number, best), (number, best := trial.speedup)]
    plot.line([*steps, (end, best)], BLUE, 2)
    for number, trial in enumerate(trials, 1):
        knobs = " ".join(f"{name}={value}" for name, value in trial.changes.items())
        colour = RED if trial.error else BLUE if trial.accepted else GREY
        plot.dot(number, trial.speedup, colour, f"{knobs} {trial.error}".strip(), 2.2)
    if outcome.config is not None:
        plot.dot(end, outcome.speedup, GREEN, "confirmed", 4.5)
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
    x = Axis.logarithmic("operations a byte", [*ridges, *(r.flops / r.bytes for _, r in points)])
    speeds = [r.flops / r.default_seconds / 1e9 for _, r in points]
    y = Axis.logarithmic("GFLOP/s or GOP/s", [*speeds, *peaks.values(), x.low * bandwidth * 1.6])
    plot = Plot(900, 400, x, y)
    for peak, ridge in zip(peaks.values(), ridges, strict=True):
        plot.line([(x.low, x.low * bandwidth), (ridge, peak), (x.high, peak)], "#444", 1.5)
    roofs = ", ".join(f"{dtype} {peak:.0f}" for dtype, peak in peaks.items())
    plot.label(x.high, max(peaks.values()) * 1.05, f"peak: {roofs}", "#444")
    middle = math.sqrt(x.low * min(ridges))
    plot.label(middle, middle * bandwidth, f"memory, {bandwidth:.0f} GB/s", "#444")
    kinds = dict.fromkeys(_kind(each) for each, _ in points)
    colours = dict(zip(kinds, itertools.cycle([BLUE, ORANGE, GREEN, PINK, RED, GREY])))
    for each, result in points:
        colour = colours[_kind(each)]
        intensity, title = result.flops / result.bytes, f"{each.label}, {result.tokens} tokens"
        before, after = (
            result.flops / t / 1e9 for t in (result.default_seconds, result.tuned_seconds)
        )
        plot.line([(intensity, before), (intensity, after)], colour)
        plot.dot(intensity, before, colour, f"{title}: default {before:.1f}", 4, filled=False)
        plot.dot(intensity, after, colour, f"{title}: tuned {after:.1f}")
    legend = _legend(colours)
    return f"<h3>Roofline</h3><p>{legend} ○ default &ensp; ● tuned</p>{plot.svg()}"


def _kind(outcome: Outcome) -> str:
    spec = outcome.spec
    return " ".join([spec.op, spec.dtype, *dict(spec.variant).values()])


def _legend(colours: dict[str, str]) -> str:
    return "".join(
        f'<span style="color:{c}">●</span> {escape(name)} &ensp; ' for name, c in colours.items()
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
        {"a trial": GREY, "best so far": BLUE, "failed": RED, "kept, timed again": GREEN}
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
    body = "\n".join(parts)
    return f"{_START}<style>{_STYLE}</style></head><body>\n{body}\n</body></html>\n"
