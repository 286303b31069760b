"""`plait cache`: what the token cache holds, and clearing it."""

import json
import time

from plait.data.cache_folder import DAYS_KEPT, Entry, entries, home
from plait.errors import printable
from plait.layout import in_units


def listing(as_json: bool) -> list[str]:
    found = [(entry, entry.size) for entry in entries()]
    if as_json:
        rows = [{"source": entry.source, "bytes": size, "last_use": entry.last_use} for entry, size in found]
        return [json.dumps({"folder": str(home()), "entries": rows})]
    lines = [f"{in_units(size):>10}  {_when(entry)}  {_name(entry)}" for entry, size in found]
    total = f"{in_units(sum(size for _, size in found))} in {home()}. What is unused for {DAYS_KEPT} days is removed."
    return [f"{'size':>10}  {'last use':16}  source", *lines, "", total] if found else [f"{home()} is empty."]


def clear() -> list[str]:
    found = [(entry, entry.size, entry.remove()) for entry in entries()]
    kept = [f"Kept, since it is in use: {_name(entry)}" for entry, _, is_gone in found if not is_gone]
    return [f"Removed {in_units(sum(size for _, size, is_gone in found if is_gone))} from {home()}.", *kept]


def _when(entry: Entry) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_use))


def _name(entry: Entry) -> str:
    return printable(entry.source or "(unknown)")
