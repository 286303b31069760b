"""Prints what `plait plan` has found."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from plait.config.layout import Layout, format_bytes, format_layout
from plait.errors import first_line, printable
from plait.resolve.memory.peak import MemoryEstimate, TensorBytes
from plait.tools.planner.api import PlanResult
from plait.tools.planner.forecast import Forecast, RemedyForecast
from plait.tools.planner.longest_row import LongestRow
from plait.tools.planner.race import Trial
from plait.tools.planner.search import NothingFits, best_by_mesh, mesh_key

_SHOWN = 5
_STAGES_SHOWN = 8
_LEAST_SHARE_NAMED = 0.02
"""A cost is named only if it takes at least this share of a step's time."""
_RECIPIENTS = {
    "data": "to data ranks",
    "context": "to context ranks",
    "expert": "to expert ranks",
    "tensor": "to tensor ranks",
    "pipeline": "to other stages",
    "host": "to and from the host",
    "optimizer": "for the optimizer",
}


def as_data(answer: PlanResult) -> dict[str, Any]:
    verdict = {key: getattr(answer, key) for key in ("fits", "hardware", "capacity", "warnings", "corrected_by")}
    longest = {
        "longest_row": _row_entry(answer.longest),
        "longest_row_of_any_layout": _row_entry(answer.longest_of_all),
        "max_positions": answer.max_positions,
        "declared_positions": answer.declared_positions,
    }
    tower = {"tower": answer.tower._asdict()} if answer.tower else {}
    layouts = [_entry(each, answer.trials.get(each.layout)) for each in answer.forecasts]
    return {**verdict, "layouts": layouts, "remedies": _remedy_entries(answer.remedies), **longest, **tower}


def refusal_as_data(refusal: NothingFits) -> dict[str, Any]:
    verdict = {"fits": False, "hardware": refusal.hardware, "capacity": refusal.capacity, "warnings": [str(refusal)]}
    longest = {"longest_row": None, "longest_row_of_any_layout": _row_entry(refusal.longest)}
    return {**verdict, "layouts": [], "remedies": _remedy_entries(refusal.remedies), **longest}


def _layout_as_json(layout: Layout) -> dict[str, Any]:
    return asdict(layout) | {"share_prefixes": bool(layout.share_prefixes)}  # unset is off


def _row_entry(row: LongestRow | None) -> dict[str, Any] | None:
    return None if row is None else {"tokens": row.tokens, "limit": row.limit, "layout": _layout_as_json(row.layout)}


def _remedy_entries(found: list[RemedyForecast]) -> list[dict[str, Any]]:
    return [{"settings": remedy.words, **_entry(forecast)} for remedy, forecast in found]


def _entry(forecast: Forecast, trial: Trial | None = None) -> dict[str, Any]:
    return {
        "layout": _layout_as_json(forecast.layout),
        "peak_memory": round(forecast.memory.peak),
        "step_seconds": forecast.step_seconds,
        "correction": forecast.correction,
        "memory": {kind: round(size) for kind, size in _by_kind(forecast.memory).items()},
        "traffic": {axis: round(size) for axis, size in forecast.traffic._asdict().items()},
        "measured_seconds": trial and trial.seconds,
        "measured_peak_memory": trial and trial.peak_memory,
        "measured_rounds": [each.seconds for each in trial.rounds] if trial else [],
        "outcome": trial and trial.outcome,
        "error": first_line(trial.error) if trial and trial.error else None,
    }


def as_lines(answer: PlanResult, was_searched: bool) -> list[str]:
    best, lines = answer.forecasts[0], [*answer.basis, ""]
    for number, forecast in enumerate(answer.forecasts[: len(answer.trials)] or _pick_varied(answer.forecasts), 1):
        figures = _figures(forecast.memory.peak, forecast.step_seconds, answer.tokens)
        if answer.trials:
            figures, reasons = _measured(forecast, answer)
        else:
            reasons = _explain(forecast, best if was_searched else None)
        lines += [
            f"{number}. {figures}" if was_searched else figures,
            *(f"   {line}" for line in (format_layout(forecast.layout), reasons)),
            "",
        ]
    sent = ", ".join(
        f"{format_bytes(size)} {_RECIPIENTS[axis]}" for axis, size in best.traffic._asdict().items() if size
    )
    lines += [
        f"Memory of each rank{' under the first' * was_searched}, at its {'estimated ' * bool(answer.trials)}peak:",
        *_memory_table(answer.stages),
        "",
    ]
    lines += [f"A step has {best.micro.number:,} micro-batch(es) a rank. A rank sends {sent or 'nothing'}."]
    return [printable(line) for line in (*lines, *_longest_rows(answer, was_searched))]


def _figures(peak: float, seconds: float, tokens: float) -> str:
    return f"{format_bytes(peak)} on the fullest rank, {_duration(seconds)} a step, {tokens / seconds:,.0f} tokens/s."


def _measured(forecast: Forecast, answer: PlanResult) -> tuple[str, str]:
    """Returns what a layout that was tried took, and how that compares with the winner and with its estimate."""
    trial, winner = answer.trials[forecast.layout], answer.trials[answer.forecasts[0].layout]
    estimate = f"The estimate was {format_bytes(forecast.memory.peak)} and {_duration(forecast.step_seconds)}."
    if trial.error:
        return f"{trial.outcome.capitalize()}: {first_line(trial.error)}", estimate
    assert trial.seconds and trial.peak_memory is not None and winner.seconds
    place = "The fastest that was tried" if trial is winner else f"{trial.seconds / winner.seconds - 1:.0%} slower"
    place = place if trial.fits else f"Over the limit of {format_bytes(trial.capacity)}"
    rounds = ", ".join(_duration(each.seconds) for each in trial.rounds)
    figures = _figures(trial.peak_memory, trial.seconds, answer.tokens)
    return f"Measured: {figures}", f"{place}. By round: {rounds}. {estimate}"


def _longest_rows(answer: PlanResult, was_searched: bool) -> Iterator[str]:
    own, of_all = answer.longest, answer.longest_of_all
    if of_all is None:
        return
    which = "the first" if was_searched else "this"
    yield f"The longest row that fits {which} layout has {own}." if own else "No row fits this layout."
    if not own or of_all.tokens > own.tokens:
        yield f"The longest that fits any layout of these ranks has {of_all}:"
        yield f"   {format_layout(of_all.layout)}"
    if answer.max_positions and answer.max_positions < of_all.tokens:
        yield f"The model's positions end at {answer.max_positions:,}, so it takes no longer row than that."
    elif answer.declared_positions and answer.declared_positions < of_all.tokens:
        yield f"The model's config declares {answer.declared_positions:,} positions. Longer rows are new to it."


def _explain(forecast: Forecast, best: Forecast | None) -> str:
    """Says what a layout spends its time on besides the model's own work, and how it compares with the best."""
    layout, seconds, total = forecast.layout, forecast.seconds, forecast.step_seconds
    costs = {
        "sampling": seconds.sampling,
        "the vision tower": seconds.encoding,
        "recompute": seconds.recomputing,
        "traffic" if any(forecast.traffic) else "ZeRO's copies": seconds.sending,
        "the experts' all-to-alls": seconds.dispatching,
        "exchanges between context ranks": seconds.exchanging,
        "waiting for the rank with the longest row": seconds.waiting,
        "an idle pipeline": seconds.idling,
        "the update" if layout.offload == "none" else "the update on the host": seconds.updating,
    }
    named = sorted((name for name in costs if costs[name] >= _LEAST_SHARE_NAMED * total), key=lambda name: -costs[name])
    spent = "".join(f", {costs[name] / total:.0%} {name}" for name in named)
    sentence = f"{seconds.computing / total:.0%} of the step is forward and backward{spent}."
    if best is None or forecast is best:
        return sentence if best is None else f"The fastest that fits. {sentence}"
    slower, leaner = total / best.step_seconds - 1, 1 - forecast.memory.peak / best.memory.peak
    pace = f"{slower:.0%} slower" if slower > 0.005 else "As fast"
    saving = f", in {leaner:.0%} less memory" if leaner >= 0.05 else ""
    return f"{pace}{saving}. {sentence}"


def _pick_varied(forecasts: list[Forecast]) -> list[Forecast]:
    """Picks the best layout of each mesh shape. Where those are few, it adds their variants that take less memory."""
    leaders = best_by_mesh(forecasts)
    leaner = [each for each in forecasts if each.memory.peak < leaders[mesh_key(each.layout)].memory.peak]
    shown = [*sorted(leaders.values(), key=forecasts.index), *leaner][:_SHOWN]
    return [each for each in forecasts if each in shown]


def _by_kind(memory: MemoryEstimate) -> dict[str, float]:
    return memory.tensors._asdict() | {"process": memory.process, "host": memory.host}


def _memory_table(stages: list[MemoryEstimate]) -> Iterator[str]:
    kinds = [
        kind
        for kind in _by_kind(stages[0])
        if kind in TensorBytes._fields or any(_by_kind(stage)[kind] for stage in stages)
    ]
    last, fullest = len(stages) - 1, max(range(len(stages)), key=lambda index: stages[index].peak)
    indices = range(len(stages)) if len(stages) <= _STAGES_SHOWN else sorted({0, 1, fullest, last // 2, last - 1, last})
    rows = [["stage", *kinds, "peak"]]
    for index in indices:
        sizes = _by_kind(stages[index])
        rows.append([str(index + 1), *(format_bytes(sizes[kind]) for kind in kinds), format_bytes(stages[index].peak)])
    return _aligned(rows if last else [row[1:] for row in rows])


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("   " + "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)


def _duration(seconds: float) -> str:
    return f"{1000 * seconds:.0f} ms" if seconds < 1 else f"{seconds:,.{2 if seconds < 10 else 1}f} s"
