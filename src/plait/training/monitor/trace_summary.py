"""Adds up each rank's trace by phase and by operator, and formats the sums as a table."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple, get_args

from plait.phases import PREFIX, Phase

_ON_THE_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCHES = ("cuda_runtime", "cuda_driver")
# These stay open while the rank computes, so the waits for them have annotations of their own.
_P2P_SPANS = ("gloo:send", "gloo:recv")
# autograd puts a second span around each of its nodes, whose time belongs in the node's row.
_AROUND_NODE = "autograd::engine::evaluate_function: "


@dataclass
class Durations:
    """Times in microseconds."""

    phases: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    operators: dict[str, float] = field(default_factory=lambda: defaultdict(float))


class TraceSummary(NamedTuple):
    host: Durations
    device: Durations
    calls: Counter[str]


class _Span(NamedTuple):
    start: float
    end: float
    name: str


def summarize_trace(trace: Mapping[str, Any]) -> TraceSummary:
    """Adds up one rank's trace, which is in Chrome's format, as torch writes it."""
    events: dict[str, list[Any]] = defaultdict(list)
    for event in trace["traceEvents"]:
        if event.get("ph") == "X":
            events[event.get("cat")].append(event)
    annotations = _spans(events["user_annotation"])
    phases = list(
        _innermost(
            annotation._replace(name=annotation.name.removeprefix(PREFIX))
            for annotation in annotations
            if annotation.name.startswith(PREFIX)
        )
    )
    operators = [event for event in events["cpu_op"] if not event["name"].startswith("c10d::")]
    collectives = [
        annotation
        for annotation in annotations
        if annotation.name.startswith("gloo:") and not annotation.name.startswith(_P2P_SPANS)
    ]

    times = TraceSummary(Durations(), Durations(), Counter(event["name"] for event in operators))
    for span in phases:
        times.host.phases[span.name] += span.end - span.start
    busy = list(_innermost(_spans(operators)))
    for span in busy:
        times.host.operators[span.name.removeprefix(_AROUND_NODE)] += span.end - span.start
    for span in _overlaps(_overlaps(phases, list(_innermost(collectives))), _gaps(busy)):
        times.host.phases[span.name] -= span.end - span.start
        times.host.phases["waiting"] += span.end - span.start
    _add_kernels(times, events, phases)
    return times


def _add_kernels(times: TraceSummary, events: Mapping[str, list[Any]], phases: list[_Span]) -> None:
    """A kernel runs later than it is launched, and belongs to the phase and the operator that launched it."""
    launched = {_link(event, "correlation"): event["ts"] for kind in _LAUNCHES for event in events[kind]}
    names = {_link(event, "External id"): event["name"] for event in events["cpu_op"]}
    names.pop(None, None)
    starts = [span.start for span in phases]
    for kernel in (event for kind in _ON_THE_DEVICE for event in events[kind]):
        if index := bisect_right(starts, launched.get(_link(kernel, "correlation"), kernel["ts"])):
            phase = "waiting" if kernel["name"].startswith("nccl") else phases[index - 1].name
            times.device.phases[phase] += kernel["dur"]
            if (name := names.get(_link(kernel, "External id"))) is None:
                times.calls[name := kernel["name"]] += 1
            times.device.operators[name.removeprefix(_AROUND_NODE)] += kernel["dur"]


def _link(event: Mapping[str, Any], key: str) -> Any:
    return event.get("args", {}).get(key)


def _spans(events: Iterable[Any]) -> list[_Span]:
    return [_Span(event["ts"], event["ts"] + event["dur"], event["name"]) for event in events]


def _innermost(spans: Iterable[_Span]) -> Iterator[_Span]:
    """Flattens nested spans into ones that don't overlap, each named for the innermost span that covers it."""
    opened: list[_Span] = []
    now, last = float("-inf"), _Span(float("inf"), float("inf"), "")
    for span in [*sorted(spans, key=lambda span: (span.start, -span.end)), last]:
        while opened and now < span.start:
            if (end := min(opened[-1].end, span.start)) > now:
                yield _Span(now, end, opened[-1].name)
                now = end
            if opened[-1].end <= now:
                opened.pop()
        opened.append(span)
        now = span.start


def _gaps(spans: list[_Span]) -> list[_Span]:
    starts, ends = [float("-inf"), *(each.end for each in spans)], [*(each.start for each in spans), float("inf")]
    return [_Span(start, end, "") for start, end in zip(starts, ends, strict=True) if start < end]


def _overlaps(spans: Iterable[_Span], windows: list[_Span]) -> Iterator[_Span]:
    """Yields the parts of `spans` that lie inside `windows`, which are in order and don't overlap."""
    ends = [window.end for window in windows]
    for span in spans:
        index = bisect_right(ends, span.start)
        while index < len(windows) and (window := windows[index]).start < span.end:
            yield _Span(max(span.start, window.start), min(span.end, window.end), span.name)
            index += 1


_MOST_OPERATORS = 10
_NAME_WIDTH = 44
_LABELS = {"loss": "head and loss", "waiting": "waiting for other ranks"}


def format_table(step: int, ranks: Sequence[TraceSummary]) -> str:
    total = fmean(sum(rank.host.phases.values()) for rank in ranks)
    means = f" Times are means over its {len(ranks)} ranks." if len(ranks) > 1 else ""
    heading = f"Step {step} took {total / 1000:,.1f} ms under the profiler.{means}"
    return "\n".join([heading, "", *_phases(ranks, total), "", *_operators(ranks, total)])


def _phases(ranks: Sequence[TraceSummary], total: float) -> Iterator[str]:
    hosts, devices = [rank.host.phases for rank in ranks], [rank.device.phases for rank in ranks]
    extremes = ["least (rank)", "most (rank)"] if len(ranks) > 1 else []
    yield _line("phase", "ms", "share", *(["GPU ms"] if any(devices) else []), *extremes)
    for name in get_args(Phase):
        if (mean := _mean(hosts, name)) or _mean(devices, name):
            ordered = sorted((host.get(name, 0), rank) for rank, host in enumerate(hosts))
            ends = [f"{_ms(time)} ({rank})" for time, rank in (ordered[0], ordered[-1]) if extremes]
            on_device = [_ms(_mean(devices, name))] if any(devices) else []
            yield _line(_LABELS.get(name, name), _ms(mean), f"{mean / total:.1%}", *on_device, *ends)


def _operators(ranks: Sequence[TraceSummary], total: float) -> Iterator[str]:
    on_gpu = any(rank.device.operators for rank in ranks)
    clocks = [(rank.device if on_gpu else rank.host).operators for rank in ranks]
    means = {name: _mean(clocks, name) for name in set().union(*clocks)}
    yield _line("operator", "GPU ms" if on_gpu else "ms", "share", "calls")
    for name in sorted(means, key=lambda name: -means[name])[:_MOST_OPERATORS]:
        calls = _mean([rank.calls for rank in ranks], name)
        yield _line(name, _ms(means[name]), f"{means[name] / total:.1%}", f"{calls:,.0f}")


def _mean(ranks: Sequence[Mapping[str, float]], name: str) -> float:
    return fmean(rank.get(name, 0) for rank in ranks)


def _ms(microseconds: float) -> str:
    return f"{max(0, microseconds) / 1000:,.1f}"


def _line(name: str, time: str, share: str, *more: str) -> str:
    shown = name if len(name) <= _NAME_WIDTH else f"{name[: _NAME_WIDTH - 3]}..."
    return f"{shown:<{_NAME_WIDTH}}{time:>10}{share:>8}" + "".join(f"{cell:>14}" for cell in more)
