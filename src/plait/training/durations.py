"""Lengths of time as people write them."""

import re

_UNITS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hr": 3600, "hour": 3600}
_UNITS |= {"d": 86400, "day": 86400}
_UNITS |= {f"{word}s": size for word, size in _UNITS.items() if len(word) > 1}
_PART = r"(\d+(?:\.\d+)?)\s*([a-z]+)\s*"


def parse_duration(duration: str | float) -> float:
    """From a number of seconds, from `90s`, `10m` or `1h30m`, or from Slurm's `1-12:00:00`."""
    if not isinstance(duration, str):
        seconds = float(duration)
    elif clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", duration.strip()):
        seconds = sum(int(part or 0) * _UNITS[unit] for part, unit in zip(clock.groups(), "dhms", strict=True))
    elif re.fullmatch(f"(?:{_PART})+", text := duration.strip().lower()):
        seconds = sum(float(count) * _UNITS.get(unit, float("nan")) for count, unit in re.findall(_PART, text))
    else:
        seconds = 0
    if not 0 < seconds < 1e9:
        raise ValueError("input should be a duration above zero, such as 90s, 10m, 1h30m or 1:30:00")
    return seconds


class Interval:
    """Every so many steps, or, given as text, every so often."""

    def __init__(self, every: int | str | None) -> None:
        self._every, self._last = every, 0.0

    def is_due(self, step: int, clock: float) -> bool:
        if not isinstance(self._every, str):
            return self._every is not None and step % self._every == 0
        if is_due := clock - self._last >= parse_duration(self._every):
            self._last = clock
        return is_due
