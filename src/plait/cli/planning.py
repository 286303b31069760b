"""Printing what `plait plan` has found."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from plait.config.layout import format_bytes, format_layout
from plait.errors import printable
from plait.resolve.memory.peak import MemoryEstimate, TensorBytes
from plait.tools.planner.api import PlanResult
from plait.tools.planner.forecast import Forecast
from plait.tools.planner.search import mesh_key

_SHOWN = 5
_STAGES_SHOWN = 8
_WORTH_A_WORD = 0.02
"""Of a step's time."""
_RECIPIENTS = {
    "data": "to data ranks",
    "tensor": "to tensor ranks",
    "pipeline": "to other stages",
    "host": "to and from the host",
}


def as_data(answer: PlanResult) -> dict[str, Any]:
    def entry(forecast: Forecast) -> dict[str, Any]:
        return {
            "layout": asdict(forecast.layout),
            "peak_memory": round(forecast.memory.peak),
            "step_seconds": forecast.step_seconds,
            "memory": {kind: round(size) for kind, size in _by_kind(forecast.memory).items()},
            "traffic": {axis: round(size) for axis, size in forecast.traffic._asdict().items()},
        }

    verdict = {key: getattr(answer, key) for key in ("fits", "hardware", "capacity", "warnings")}
    return {**verdict, "layouts": [entry(forecast) for forecast in answer.forecasts]}


def as_lines(answer: PlanResult, was_searched: bool) -> list[str]:
    best, lines = answer.forecasts[0], [*answer.basis, ""]
    for number, forecast in enumerate(_varied(answer.forecasts), 1):
        speed = f"{_duration(forecast.step_seconds)} a step, {answer.tokens / forecast.step_seconds:,.0f} tokens/s"
        figures = f"{format_bytes(forecast.memory.peak)} on the fullest rank, {speed}."
        reasons = _why(forecast, best if was_searched else None)
        lines += [
            f"{number}. " * was_searched + figures,
            *(f"   {line}" for line in (format_layout(forecast.layout), reasons)),
            "",
        ]
    sent = ", ".join(
        f"{format_bytes(size)} {_RECIPIENTS[axis]}" for axis, size in best.traffic._asdict().items() if size
    )
    lines += [
        f"Memory of each rank{' under the first' * was_searched}, at its peak:",
        *_memory_table(answer.stages),
        "",
    ]
    lines += [f"A step has {best.micro.number:,} micro-batch(es) a rank. A rank sends {sent or 'nothing'}."]
    return [printable(line) for line in lines]


def _why(forecast: Forecast, best: Forecast | None) -> str:
    """What a layout spends its time on besides the model's own work, and how it compares with a search's best."""
    layout, seconds, whole = forecast.layout, forecast.seconds, forecast.step_seconds
    costs = {
        "recompute": seconds.recomputing,
        "traffic" if any(forecast.traffic) else "ZeRO's copies": seconds.sending,
        "an idle pipeline": seconds.idling,
        "the update" + " on the host" * (layout.offload != "none"): seconds.updating,
    }
    named = sorted((name for name in costs if costs[name] >= _WORTH_A_WORD * whole), key=lambda name: -costs[name])
    spent = "".join(f", {costs[name] / whole:.0%} {name}" for name in named)
    sentence = f"{seconds.computing / whole:.0%} of the step is forward and backward{spent}."
    if best is None or forecast is best:
        return "The fastest that fits. " * (best is not None) + sentence
    slower, leaner = whole / best.step_seconds - 1, 1 - forecast.memory.peak / best.memory.peak
    pace = f"{slower:.0%} slower" if slower > 0.005 else "As fast"
    return pace + f", in {leaner:.0%} less memory" * (leaner >= 0.05) + f". {sentence}"


def _varied(forecasts: list[Forecast]) -> list[Forecast]:
    """The best of each arrangement, and their variants only where those are few."""
    leaders = {mesh_key(each.layout): each for each in reversed(forecasts)}.values()
    shown = sorted(forecasts, key=lambda each: each not in leaders)[:_SHOWN]
    return [each for each in forecasts if each in shown]


def _by_kind(memory: MemoryEstimate) -> dict[str, float]:
    return memory.tensors._asdict() | {"process": memory.process, "host": memory.host}


def _memory_table(stages: list[MemoryEstimate]) -> Iterator[str]:
    kinds = [
        kind
        for kind in _by_kind(stages[0])
        if kind in TensorBytes._fields or any(_by_kind(own)[kind] for own in stages)
    ]
    last, fullest = len(stages) - 1, max(range(len(stages)), key=lambda place: stages[place].peak)
    places = range(len(stages)) if len(stages) <= _STAGES_SHOWN else sorted({0, 1, fullest, last // 2, last - 1, last})
    rows = [["stage", *kinds, "peak"]]
    for place in places:
        sizes = _by_kind(stages[place])
        rows.append([str(place + 1), *(format_bytes(sizes[kind]) for kind in kinds), format_bytes(stages[place].peak)])
    return _aligned([row[not last :] for row in rows])


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("   " + "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)


def _duration(seconds: float) -> str:
    return f"{1000 * seconds:.0f} ms" if seconds < 1 else f"{seconds:,.{2 if seconds < 10 else 1}f} s"
