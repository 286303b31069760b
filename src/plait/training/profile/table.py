"""The table of where a step's time goes."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import get_args

from plait.phases import Phase
from plait.training.profile.times import TraceSummary

_MOST_OPERATORS = 10
_NAME_WIDTH = 44
_LABELS = {"loss": "head and loss", "waiting": "waiting for other ranks"}


def format_table(step: int, ranks: Sequence[TraceSummary]) -> str:
    whole = fmean(sum(rank.host.phases.values()) for rank in ranks)
    means = f" Times are means over its {len(ranks)} ranks." if len(ranks) > 1 else ""
    heading = f"Step {step} took {whole / 1000:,.1f} ms under the profiler.{means}"
    return "\n".join([heading, "", *_phases(ranks, whole), "", *_operators(ranks, whole)])


def _phases(ranks: Sequence[TraceSummary], whole: float) -> Iterator[str]:
    hosts, devices = [rank.host.phases for rank in ranks], [rank.device.phases for rank in ranks]
    extremes = ["least (rank)", "most (rank)"] if len(ranks) > 1 else []
    yield _line("phase", "ms", "share", *["GPU ms"] * any(devices), *extremes)
    for name in get_args(Phase):
        if (mean := _mean(hosts, name)) or _mean(devices, name):
            ordered = sorted((host.get(name, 0), rank) for rank, host in enumerate(hosts))
            ends = [f"{_ms(time)} ({rank})" for time, rank in (ordered[0], ordered[-1]) if extremes]
            on_device = [_ms(_mean(devices, name))] * any(devices)
            yield _line(_LABELS.get(name, name), _ms(mean), f"{mean / whole:.1%}", *on_device, *ends)


def _operators(ranks: Sequence[TraceSummary], whole: float) -> Iterator[str]:
    on_gpu = any(rank.device.operators for rank in ranks)
    clocks = [(rank.device if on_gpu else rank.host).operators for rank in ranks]
    means = {name: _mean(clocks, name) for name in set().union(*clocks)}
    yield _line("operator", "GPU ms" if on_gpu else "ms", "share", "calls")
    for name in sorted(means, key=lambda name: -means[name])[:_MOST_OPERATORS]:
        calls = _mean([rank.calls for rank in ranks], name)
        label = name.removeprefix("autograd::engine::evaluate_function: ")
        yield _line(label, _ms(means[name]), f"{means[name] / whole:.1%}", f"{calls:,.0f}")


def _mean(ranks: Sequence[Mapping[str, float]], name: str) -> float:
    return fmean(rank.get(name, 0) for rank in ranks)


def _ms(microseconds: float) -> str:
    return f"{max(0, microseconds) / 1000:,.1f}"


def _line(name: str, time: str, share: str, *more: str) -> str:
    shown = name if len(name) <= _NAME_WIDTH else f"{name[: _NAME_WIDTH - 3]}..."
    return f"{shown:<{_NAME_WIDTH}}{time:>10}{share:>8}" + "".join(f"{cell:>14}" for cell in more)
