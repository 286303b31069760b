import pytest


def sweep_except(values, *kept):
    """Parameters of which `make test` runs those that are `kept`, and `make sweep` the others."""
    return [pytest.param(value, marks=() if value in kept else pytest.mark.sweep) for value in values]
