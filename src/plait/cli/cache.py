"""`plait cache` lists what the caches of tokens, probe results and measured layouts hold, and clears them."""

import json
import time

from plait.config.layout import format_bytes
from plait.data.cache_folder import DAYS_KEPT, CacheEntry, list_entries, token_cache_dir
from plait.errors import printable
from plait.resolve.probe.cache import clear_probe_cache, count_probe_results, probe_cache_dir
from plait.tools.planner.measurements import Measurement, clear_measurements, measurements_dir, read_measurements

_LISTED = {"model", "hardware", "layout", "measured_seconds", "estimated_seconds", "date"}


def listing(as_json: bool) -> list[str]:
    found = [(entry, entry.size) for entry in list_entries()]
    measured = read_measurements()
    if as_json:
        rows = [
            {"source": entry.source, "bytes": size, "last_use": entry.last_use, "unfinished": entry.is_unfinished}
            for entry, size in found
        ]
        measurements = [each.model_dump(include=_LISTED) for each in measured]
        others = {"probe_results": count_probe_results(), "measurements": measurements}
        return [json.dumps({"folder": str(token_cache_dir()), "entries": rows, **others})]
    lines = [f"{format_bytes(size):>10}  {_when(entry.last_use)}  {_name(entry)}" for entry, size in found]
    total = (
        f"{format_bytes(sum(size for _, size in found))} in {token_cache_dir()}. What is unused "
        f"for {DAYS_KEPT} days is removed."
    )
    table = [f"{'size':>10}  {'last use':16}  source", *lines, "", total]
    tokens = table if found else [f"{token_cache_dir()} is empty."]
    return [
        *tokens,
        f"Probe results in {probe_cache_dir()}: {count_probe_results()}.",
        f"Measurements of `plait plan --try` in {measurements_dir()}: {len(measured)}.",
        *map(_measurement_line, measured),
    ]


def clear() -> list[str]:
    probe_results, measurements = count_probe_results(), len(read_measurements())
    clear_probe_cache()
    clear_measurements()
    found = [(entry, entry.size, entry.remove()) for entry in list_entries()]
    kept = [f"Kept, since it is in use: {_name(entry)}" for entry, _, is_gone in found if not is_gone]
    return [
        f"Removed {format_bytes(sum(size for _, size, is_gone in found if is_gone))} from {token_cache_dir()}.",
        *kept,
        f"Probe results removed: {probe_results}.",
        f"Measurements removed: {measurements}.",
    ]


def _measurement_line(each: Measurement) -> str:
    result = f"{each.measured_seconds:.3g} s a step" if each.measured_seconds else "out of memory"
    return printable(f"  {_when(each.date)}  {each.model} on {each.hardware}: {result} with {each.layout}")


def _when(date: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(date))


def _name(entry: CacheEntry) -> str:
    return printable(entry.source or "(unknown)") + " (unfinished)" * entry.is_unfinished
