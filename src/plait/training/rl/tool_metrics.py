"""What a batch of rollouts tells of its episodes' use of tools. It imports no torch, as the objectives need it."""

from collections.abc import Mapping
from typing import Any

COUNTS = ("turns", "tool_calls", "tool_failures", "tool_overflow")
"""The fields of an episode that a batch has in a run with tools."""
FAILURES = "tools/failure_frequency"
"""This metric is a share of the calls, and the others are means over episodes."""


def tool_metrics(rollout: Mapping[str, Any]) -> dict[str, float]:
    """The names of the frequencies of calls and failures are TRL's."""
    if not all(key in rollout for key in COUNTS):
        return {}
    turns, calls, failures, overflows = (int(rollout[key].sum()) for key in COUNTS)
    rows = len(rollout["turns"])
    return {
        "turns": turns / rows,
        "tools/call_frequency": calls / rows,
        FAILURES: failures / max(calls, 1),
        "tools/overflow_frequency": overflows / rows,
    }
