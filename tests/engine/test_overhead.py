"""The fixed cost of a step, counted in Python calls. `python -m benchmarks.overhead` times the same steps."""

import sys

from benchmarks import overhead
from tests.support.parity import on_ranks


def python_calls(step):
    step()  # the first one sets things up
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        step()
    finally:
        sys.setprofile(None)
    return events.count("call")


def test_a_step_makes_at_most_two_thirds_more_python_calls_than_a_plain_loop():
    calls = on_ranks(1, lambda: {name: python_calls(step) for name, step in overhead.steps(4, 32).items()})
    assert calls["plait"] <= 5 / 3 * calls["plain loop"], calls
