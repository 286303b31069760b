"""Has moved to `plait.config.recipe`."""

from plait.config.recipe import Recipe

__all__ = ["Recipe"]
