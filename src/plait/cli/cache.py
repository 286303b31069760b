"""`plait cache` lists what the caches of tokens and of probe results hold, and clears them."""

import json
import time

from plait.config.layout import format_bytes
from plait.data.cache_folder import DAYS_KEPT, CacheEntry, list_entries, token_cache_dir
from plait.errors import printable
from plait.resolve.probe.cache import clear_probe_cache, count_probe_results, probe_cache_dir


def listing(as_json: bool) -> list[str]:
    found = [(entry, entry.size) for entry in list_entries()]
    if as_json:
        rows = [
            {"source": entry.source, "bytes": size, "last_use": entry.last_use, "unfinished": entry.is_unfinished}
            for entry, size in found
        ]
        return [json.dumps({"folder": str(token_cache_dir()), "entries": rows, "probe_results": count_probe_results()})]
    lines = [f"{format_bytes(size):>10}  {_when(entry)}  {_name(entry)}" for entry, size in found]
    total = (
        f"{format_bytes(sum(size for _, size in found))} in {token_cache_dir()}. What is unused "
        f"for {DAYS_KEPT} days is removed."
    )
    table = [f"{'size':>10}  {'last use':16}  source", *lines, "", total]
    tokens = table if found else [f"{token_cache_dir()} is empty."]
    return [*tokens, f"Probe results in {probe_cache_dir()}: {count_probe_results()}."]


def clear() -> list[str]:
    probe_results = count_probe_results()
    clear_probe_cache()
    found = [(entry, entry.size, entry.remove()) for entry in list_entries()]
    kept = [f"Kept, since it is in use: {_name(entry)}" for entry, _, is_gone in found if not is_gone]
    return [
        f"Removed {format_bytes(sum(size for _, size, is_gone in found if is_gone))} from {token_cache_dir()}.",
        *kept,
        f"Probe results removed: {probe_results}.",
    ]


def _when(entry: CacheEntry) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_use))


def _name(entry: CacheEntry) -> str:
    return printable(entry.source or "(unknown)") + " (unfinished)" * entry.is_unfinished
