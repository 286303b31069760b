"""How long ranks wait for the one that has a row too long to balance."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

LONG_ROW = {"cpu": 4096, "cuda": 16384}
"""Longer rows are worth sharing among ranks, and a micro-batch of others doesn't make up for one."""


class StepCosts(NamedTuple):
    """Means over steps. A row costs its length, and some multiple of the square of that."""

    longest_row: float
    busiest_rank: float


def step_costs(lengths: Sequence[int], count: int, ranks: int, square: float, lockstep: float | None) -> StepCosts:
    """Each step draws `count` of these lengths for so many data ranks.

    Where they meet in every micro-batch, `lockstep` is the cost of a full one. Beside the longest row, the other ranks
    then run only one of those, or one row.
    """
    tokens = np.sort(np.array(lengths, dtype=np.float64))
    costs, seen = tokens + square * tokens**2, np.arange(1, len(tokens) + 1)
    is_longest = (seen / len(tokens)) ** count - ((seen - 1) / len(tokens)) ** count
    others = np.cumsum(costs) / seen
    beside = costs if lockstep is None else np.minimum(costs, np.maximum(lockstep, others))
    busiest = costs + np.maximum(0, (count - 1) * others - (ranks - 1) * beside) / ranks
    return StepCosts(float(is_longest @ costs), float(is_longest @ busiest))
