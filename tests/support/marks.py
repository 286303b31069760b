"""Naming a test's parameters, and dividing them between `make test`, `make test-slow` and `make sweep`."""

from dataclasses import fields

import pytest


def layout_id(layout):
    """A short name for a test's parameter, with only the fields that are set."""
    changed = [field.name for field in fields(layout) if getattr(layout, field.name) != field.default]
    return "-".join(f"{name}:{getattr(layout, name)}" for name in changed) or "one-rank"


def sweep_except(values, first, *others):
    """`make test` runs the values that are named after `values`, and only `make sweep` runs the rest."""
    kept = [first, *others]
    return [pytest.param(value, marks=() if value in kept else pytest.mark.sweep) for value in values]


def slow_except(values, first, *others):
    """`make test` runs the values that are named after `values`, and `make test-slow` the rest."""
    kept = [first, *others]
    return [pytest.param(value, marks=() if value in kept else pytest.mark.slow) for value in values]


def sweep_only(values):
    """Only `make sweep` runs these values."""
    return [pytest.param(value, marks=pytest.mark.sweep) for value in values]
