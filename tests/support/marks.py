"""Marks that divide a test's parameters between `make test` and `make sweep`."""

import pytest


def sweep_except(values, *kept):
    """`make test` runs the values that are `kept`, and only `make sweep` runs the others."""
    return [pytest.param(value, marks=() if value in kept else pytest.mark.sweep) for value in values]


def sweep_only(values):
    """Only `make sweep` runs these values."""
    return [pytest.param(value, marks=pytest.mark.sweep) for value in values]
