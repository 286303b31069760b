"""Draws curves as SVG. The page adds titles and legends, since matplotlib would read `$...$` in a user's text."""

import re
from collections.abc import Sequence
from io import StringIO
from typing import NamedTuple

import numpy as np
from markupsafe import Markup
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from plait.training.monitor.report.history import Curve, History

_MOST_POINTS, _MOST_MARKERS = 400, 30
_MOST_CHARTS = 40
_SPAN_FOR_LOGARITHMS = 100
_LEAST_SPAN = 1e-3
"""The smallest span of an axis, as a share of its values. Within less, rounding would fill the chart."""
_ROUNDING = 1e-6
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6f4c9b", "#555555")
_DASHES = ("solid", "dashed", "dotted")
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.edgecolor": "#c5cad1",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceef1",
    **dict.fromkeys(("xtick.color", "ytick.color", "axes.labelcolor"), "#57606a"),
}


class _ChartSpec(NamedTuple):
    title: str
    unit: float = 1
    starts_at_zero: bool = False


_CHART_SPECS = {
    "loss": _ChartSpec("Loss"),
    "eval_loss": _ChartSpec("Evaluation loss"),
    "accuracy": _ChartSpec("Accuracy"),
    "eval_accuracy": _ChartSpec("Evaluation accuracy"),
    "reward": _ChartSpec("Reward"),
    "eval_reward": _ChartSpec("Evaluation reward"),
    "entropy": _ChartSpec("Entropy, nats per token"),
    "eval_entropy": _ChartSpec("Evaluation entropy, nats per token"),
    "completion_length": _ChartSpec("Completion length, tokens", starts_at_zero=True),
    "eval_completion_length": _ChartSpec("Completion length in evaluation, tokens", starts_at_zero=True),
    "truncated_share": _ChartSpec("Share of completions that are truncated", starts_at_zero=True),
    "eval_truncated_share": _ChartSpec("Share that is truncated in evaluation", starts_at_zero=True),
    "no_signal_share": _ChartSpec("Share of groups without signal", starts_at_zero=True),
    "clip_share": _ChartSpec("Share of tokens that are clipped", starts_at_zero=True),
    "grad_norm": _ChartSpec("Gradient norm"),
    "expert_imbalance": _ChartSpec("Expert imbalance, busiest over mean"),
    "lr": _ChartSpec("Learning rate", starts_at_zero=True),
    "tokens_per_second": _ChartSpec("Speed, tokens per second", starts_at_zero=True),
    "mfu": _ChartSpec("Model FLOPs utilization, %", 0.01, starts_at_zero=True),
    "peak_memory": _ChartSpec("Peak memory of a rank, GiB", 2**30, starts_at_zero=True),
}
_IN_THE_SPEED = ("tokens", "seconds")


class LineStyle(NamedTuple):
    colour: str
    dashes: str
    """A line style that CSS and matplotlib both know."""

    @classmethod
    def of(cls, run: int) -> "LineStyle":
        return cls(_COLOURS[run % len(_COLOURS)], _DASHES[run // len(_COLOURS) % len(_DASHES)])


class Chart(NamedTuple):
    title: str
    notes: list[str]
    svg: Markup


def draw_charts(runs: Sequence[History]) -> list[Chart]:
    """Draws one chart for each metric: the usual ones first, and then those of the objective."""
    present = dict.fromkeys(metric for run in runs for metric in run.curves if metric not in _IN_THE_SPEED)
    # Each single reward follows the sum that it is part of.
    usual = [metric for known in _CHART_SPECS for metric in sorted(present) if metric.partition("/")[0] == known]
    metrics = list(dict.fromkeys([*usual, *present]))[:_MOST_CHARTS]
    with style.context(["default", _STYLE]):  # whatever the user's own matplotlibrc says
        return [_chart(runs, metric, number) for number, metric in enumerate(metrics)]


def _chart(runs: Sequence[History], metric: str, number: int) -> Chart:
    spec = _CHART_SPECS.get(metric, _ChartSpec(metric))
    curves = [(LineStyle.of(index), run.curves[metric]) for index, run in enumerate(runs) if metric in run.curves]
    figure = Figure(figsize=(4.6, 2.6))
    axes = figure.add_axes((0.14, 0.16, 0.82, 0.8), xlabel="step")
    for line, curve in curves:
        _draw(axes, Curve(curve.steps, curve.values / spec.unit), line)
    notes = ["mean and range"] if any(len(curve.steps) > _MOST_POINTS for _, curve in curves) else []
    notes += _mark_best(axes, runs, metric, spec.unit)
    values = np.concatenate([curve.values for _, curve in curves])
    if spec.starts_at_zero:
        top = max(values.max(), 0) / spec.unit * 1.08 or 1
        axes.set_ylim(-0.03 * top, top)  # the axis would hide a curve of zeros
    elif metric == "loss" and abs(values).max() < _ROUNDING:  # as GRPO's is with one update for each batch
        axes.set_ylim(-1, 1)
    elif values.min() > 0 and values.max() > _SPAN_FOR_LOGARITHMS * np.median(values):  # a spike would flatten the rest
        axes.set_yscale("log")
        axes.yaxis.set_minor_locator(NullLocator())
        notes.append("log scale")
    elif 0 < np.ptp(values) < (margin := _LEAST_SPAN * abs(values[0])):
        axes.set_ylim(values.min() - margin, values.max() + margin)
    last = max(1, *(run.step for run in runs))
    axes.set_xlim(-0.02 * last, 1.03 * last)  # with room for the markers of the first and the last evaluation
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: _tick(value)))
    return Chart(spec.title, notes, _svg(figure, f"chart{number}-"))


def _draw(axes: Axes, curve: Curve, line: LineStyle) -> None:
    steps, values = curve
    if len(steps) > _MOST_POINTS:  # the band keeps a single step's spike in sight
        edges = np.linspace(0, len(steps), _MOST_POINTS + 1).astype(int)
        least, most = (extreme.reduceat(values, edges[:-1]) for extreme in (np.minimum, np.maximum))
        steps, values = (np.add.reduceat(column, edges[:-1]) / np.diff(edges) for column in curve)
        axes.fill_between(steps, least, most, color=line.colour, alpha=0.2, linewidth=0.5)
    marker = "o" if len(steps) <= _MOST_MARKERS else ""
    axes.plot(steps, values, color=line.colour, linestyle=line.dashes, linewidth=1.3, marker=marker, markersize=3)


def _mark_best(axes: Axes, runs: Sequence[History], metric: str, unit: float) -> list[str]:
    """Rings the evaluation that each run's `best/` is from. Returns a note for the metric that has chosen it."""
    marked = []
    for index, run in enumerate(runs):
        if run.best and metric.startswith("eval_") and (curve := run.curves.get(metric)):
            for value in curve.values[curve.steps == run.best.step]:
                colour = LineStyle.of(index).colour
                axes.plot(
                    run.best.step, value / unit, "o", color=colour, fillstyle="none", markersize=10, clip_on=False
                )
                marked += [f"{run.best.step:,}"] * (metric == run.best.metric)
    return [f"\N{WHITE CIRCLE} best model, step {', '.join(marked)}"] if marked else []


def _tick(value: float) -> str:
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:.5g}{letter}"
    return re.sub(r"\.?0*e-0?", "e-", f"{value:.2e}") if 0 < abs(value) < 1e-2 else f"{value:.5g}"


def _svg(figure: Figure, prefix: str) -> Markup:
    figure.savefig(file := StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    text = file.getvalue()
    for reference in (' id="', 'href="#', "url(#"):  # one page holds many charts, whose ids must differ
        text = text.replace(reference, reference + prefix)
    return Markup(text[text.index("<svg") :])
