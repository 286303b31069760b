"""Has moved to `plait.config.values`."""

from plait.config.values import parse_duration

__all__ = ["parse_duration"]
