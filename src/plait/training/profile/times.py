"""Adding up one rank's trace by phase and by operator."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from plait.phases import PREFIX

_ON_THE_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCHES = ("cuda_runtime", "cuda_driver")
# These stay open while the rank computes, so the waits for them have marks of their own.
_LETTERS = ("gloo:send", "gloo:recv")


@dataclass
class Durations:
    """Microseconds."""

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
    """`trace` is in Chrome's format, as torch writes it."""
    events: dict[str, list[Any]] = defaultdict(list)
    for event in trace["traceEvents"]:
        if event.get("ph") == "X":
            events[event.get("cat")].append(event)
    notes = _spans(events["user_annotation"])
    phases = list(
        _innermost(note._replace(name=note.name.removeprefix(PREFIX)) for note in notes if note.name.startswith(PREFIX))
    )
    operators = [event for event in events["cpu_op"] if not event["name"].startswith("c10d::")]
    collectives = [note for note in notes if note.name.startswith("gloo:") and not note.name.startswith(_LETTERS)]

    times = TraceSummary(Durations(), Durations(), Counter(event["name"] for event in operators))
    for span in phases:
        times.host.phases[span.name] += span.end - span.start
    busy = list(_innermost(_spans(operators)))
    for span in busy:
        times.host.operators[span.name] += span.end - span.start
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
        if place := bisect_right(starts, launched.get(_link(kernel, "correlation"), kernel["ts"])):
            phase = "waiting" if kernel["name"].startswith("nccl") else phases[place - 1].name
            times.device.phases[phase] += kernel["dur"]
            if (name := names.get(_link(kernel, "External id"))) is None:
                times.calls[name := kernel["name"]] += 1
            times.device.operators[name] += kernel["dur"]


def _link(event: Mapping[str, Any], key: str) -> Any:
    return event.get("args", {}).get(key)


def _spans(events: Iterable[Any]) -> list[_Span]:
    return [_Span(event["ts"], event["ts"] + event["dur"], event["name"]) for event in events]


def _innermost(spans: Iterable[_Span]) -> Iterator[_Span]:
    """Pieces in order that don't overlap, each named for the span that began last of those that cover it."""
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


def _gaps(pieces: list[_Span]) -> list[_Span]:
    starts, ends = [float("-inf"), *(each.end for each in pieces)], [*(each.start for each in pieces), float("inf")]
    return [_Span(start, end, "") for start, end in zip(starts, ends, strict=True) if start < end]


def _overlaps(pieces: Iterable[_Span], windows: list[_Span]) -> Iterator[_Span]:
    """What lies inside `windows`, which are in order and don't overlap."""
    ends = [window.end for window in windows]
    for piece in pieces:
        place = bisect_right(ends, piece.start)
        while place < len(windows) and (window := windows[place]).start < piece.end:
            yield _Span(max(piece.start, window.start), min(piece.end, window.end), piece.name)
            place += 1
