"""Pipeline schedules: the order of a rank's forward and backward passes. Stage s lies on rank s % ranks."""

from collections import deque
from enum import Enum
from functools import lru_cache
from typing import NamedTuple


class Phase(Enum):
    """The values are part of dropout's seeds, so a resumed run depends on them."""

    FORWARD = "forward"
    BACKWARD = "backward"
    WEIGHTS = "weights"
    """The weight gradients that the zero-bubble schedule has deferred."""


class Action(NamedTuple):
    phase: Phase
    stage: int
    micro_batch: int
    """The micro-batch's index."""


class Transfer(NamedTuple):
    """Activations or their gradients, from the stage `source` to the action that needs them."""

    source: int
    target: Action


def compute_order(schedule: str, rank: int, ranks: int, stages: int, micro_batches: int) -> list[Action]:
    """Every schedule runs some warm-up forward passes, and then alternates one forward with one backward."""
    own = range(rank, stages, ranks)
    rounds = [range(first, first + ranks) for first in range(0, micro_batches, ranks)]
    forward = [Action(Phase.FORWARD, stage, number) for each in rounds for stage in own for number in each]
    backward = [Action(Phase.BACKWARD, stage, number) for each in rounds for stage in own[::-1] for number in each]
    later_ranks = ranks - 1 - rank
    if len(own) > 1:
        num_warmup = 2 * later_ranks + (len(own) - 1) * ranks
    else:
        # The last stage has no warm-up: nobody would gain time, and each pass would keep a gradient of the head.
        num_warmup = len(forward) if schedule == "gpipe" and later_ranks else later_ranks
    order = forward[:num_warmup]
    for index, action in enumerate(backward):
        order += [*forward[num_warmup + index : num_warmup + index + 1], action]
        if schedule == "zero-bubble" and index >= rank:
            order.append(backward[index - rank]._replace(phase=Phase.WEIGHTS))
    if schedule == "zero-bubble":
        order += [action._replace(phase=Phase.WEIGHTS) for action in backward[len(backward) - rank :]]
    # Leaving actions out of the last round makes nobody wait for longer, so it needs no dummy micro-batches.
    return [action for action in order if action.micro_batch < micro_batches]


@lru_cache(32)
def actions(schedule: str, rank: int, ranks: int, stages: int, micro_batches: int) -> tuple[Action | Transfer, ...]:
    """Return a rank's passes, with its sends and receives between them.

    A send holds a GPU until it is received, and the sender's next kernel may have to wait for that. So all ranks take
    their transfers in one order, that of the times at which the data would be ready, and none can wait in a cycle.
    """
    timed: list[tuple[int, bool, Action | Transfer]] = []
    for action, (start, end) in _timeline(schedule, ranks, stages, micro_batches).items():
        if action.stage % ranks == rank:
            timed.append((start, True, action))
        if (target := _consumer(action, stages)) and rank in (action.stage % ranks, target.stage % ranks):
            timed.append((end, False, Transfer(action.stage, target)))
    return tuple(action for _, _, action in sorted(timed, key=lambda each: each[:2]))


def _consumer(action: Action, stages: int) -> Action | None:
    stage = action.stage + (1 if action.phase is Phase.FORWARD else -1)
    return action._replace(stage=stage) if action.phase is not Phase.WEIGHTS and 0 <= stage < stages else None


def _timeline(schedule: str, ranks: int, stages: int, micro_batches: int) -> dict[Action, tuple[int, int]]:
    """Return when each action starts and ends, if forward, the input gradients and the weight gradients each take 1."""
    waiting = [deque(compute_order(schedule, rank, ranks, stages, micro_batches)) for rank in range(ranks)]
    has_input = {_consumer(action, stages) for own in waiting for action in own}
    clocks, arrivals, timeline = [0] * ranks, dict[Action | None, int](), {}
    while any(waiting):
        for rank, own in enumerate(waiting):
            while own and (own[0] in arrivals or own[0] not in has_input):
                action = own.popleft()
                start = max(clocks[rank], arrivals.get(action, 0))
                clocks[rank] = start + (2 if action.phase is Phase.BACKWARD and schedule != "zero-bubble" else 1)
                arrivals[_consumer(action, stages)] = clocks[rank]
                timeline[action] = start, clocks[rank]
    return timeline
