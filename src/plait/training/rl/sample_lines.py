"""The lines of `samples.jsonl`."""

import json
from collections.abc import Mapping
from typing import Any

_OWN_KEYS = ("step", "images", "reward", "rewards")
"""These are plait's even in a line that lacks them."""


def with_columns(line: Mapping[str, Any], columns: Mapping[str, Any]) -> dict[str, Any]:
    """Adds a row's columns. One that has the name of a key of plait's becomes `column/NAME`, unless it is the same."""
    whole = dict(line)
    for name, value in columns.items():
        if name in line or name in _OWN_KEYS:
            if value is None or (name in line and value == line[name]):
                continue
            name = f"column/{name}"
            while name in whole or name in columns:
                name = f"column/{name}"
        whole[name] = value
    return json.loads(json.dumps(whole, default=str), parse_constant=lambda _: None)  # JSON has no NaN or infinity
