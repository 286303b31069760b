"""Reads `metrics.jsonl` back, and picks the numbers in it that make curves."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

_LARGEST = 1e38
"""The largest number that can be drawn, since TensorBoard keeps 32 bits."""
_PERFORMANCE = ("tokens", "seconds", "tokens_per_second", "peak_memory", "mfu")
_ALWAYS_NUMBERS = ("loss", "grad_norm", "lr", *_PERFORMANCE)


def read_metrics(file: Path, on_damage: Callable[[int], object] = lambda number: None) -> Iterator[dict[str, Any]]:
    """Yields each step's line. `on_damage` gets the numbers of damaged lines, except an unfinished last one."""
    if not file.exists():
        return
    with file.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            if (metrics := _parse_line(line)) is not None:
                yield metrics
            elif line.strip() and (line.endswith("\n") or not line.startswith("{")):
                on_damage(number)


def curve_values(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Returns a step's numbers with its speed. It leaves out the loss of a step without rows, which is written as 0."""
    numbers = {name: value for name, value in metrics.items() if name != "step" and _is_drawable(value)}
    if metrics.get("skipped") in ("empty", "train.skip_steps", "failed"):
        numbers = {name: value for name, value in numbers.items() if name not in ("loss", "grad_norm")}
    if "tokens" in numbers and numbers.get("seconds", 0) > 1e-9:
        numbers["tokens_per_second"] = numbers["tokens"] / numbers["seconds"]
    return numbers


def curve_name(metric: str) -> str:
    """Returns a metric's name on a dashboard, which groups curves by what comes before a slash."""
    if metric.startswith("eval_"):
        return f"eval/{metric.removeprefix('eval_')}"
    return f"{'performance' if metric in _PERFORMANCE else 'train'}/{metric}"


def _parse_line(line: str) -> dict[str, Any] | None:
    try:
        metrics = json.loads(line)
    except (ValueError, RecursionError):
        return None
    step: Any = metrics.get("step") if isinstance(metrics, dict) else None
    if not (type(step) in (int, float) and 0 < step < 2**53 and step % 1 == 0):
        return None
    metrics["step"] = int(step)  # pandas writes 1.0
    return None if any(isinstance(metrics.get(name), str) for name in _ALWAYS_NUMBERS) else metrics


def _is_drawable(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < _LARGEST
