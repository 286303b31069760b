"""The order in which a rank takes its micro-batches through its stages. Stage s lies on rank s % ranks."""

from collections import deque
from enum import Enum
from functools import lru_cache
from typing import NamedTuple


class Phase(Enum):
    FORWARD = "forward"
    BACKWARD = "backward"
    WEIGHTS = "weights"
    """The weights' gradients, where backward has put them off."""


class Action(NamedTuple):
    phase: Phase
    stage: int
    number: int
    """Of the micro-batch."""


class Transfer(NamedTuple):
    """Activations or their gradients, from the stage `source` to the turn that needs them."""

    source: int
    target: Action


def compute_order(schedule: str, rank: int, ranks: int, stages: int, micro_batches: int) -> list[Action]:
    """Every schedule runs some forward passes ahead, and then takes one forward and one backward in turns."""
    own = range(rank, stages, ranks)
    rounds = [range(first, first + ranks) for first in range(0, micro_batches, ranks)]
    forward = [Action(Phase.FORWARD, stage, number) for each in rounds for stage in own for number in each]
    backward = [Action(Phase.BACKWARD, stage, number) for each in rounds for stage in own[::-1] for number in each]
    later_ranks = ranks - 1 - rank
    if len(own) > 1:
        ahead = 2 * later_ranks + (len(own) - 1) * ranks
    else:
        # The last stage never runs ahead: nobody would gain time, and each pass would keep a gradient of the head.
        ahead = len(forward) if schedule == "gpipe" and later_ranks else later_ranks
    order = forward[:ahead]
    for place, turn in enumerate(backward):
        order += [*forward[ahead + place : ahead + place + 1], turn]
        if schedule == "zero-bubble" and place >= rank:
            order.append(backward[place - rank]._replace(phase=Phase.WEIGHTS))
    if schedule == "zero-bubble":
        order += [turn._replace(phase=Phase.WEIGHTS) for turn in backward[len(backward) - rank :]]
    # Leaving turns out of a whole last round makes nobody wait for longer, so no filler is needed.
    return [turn for turn in order if turn.number < micro_batches]


@lru_cache(32)
def actions(schedule: str, rank: int, ranks: int, stages: int, micro_batches: int) -> tuple[Action | Transfer, ...]:
    """A rank's turns, with the places between them at which it sends and receives.

    A send holds a GPU until it is received, and the sender's next kernel may have to wait for that. So all ranks take
    their transfers in one order, that of the times at which the data would be ready, and none can wait in a cycle.
    """
    timed: list[tuple[int, bool, Action | Transfer]] = []
    for turn, (start, end) in _timeline(schedule, ranks, stages, micro_batches).items():
        if turn.stage % ranks == rank:
            timed.append((start, True, turn))
        if (target := _next_after(turn, stages)) and rank in (turn.stage % ranks, target.stage % ranks):
            timed.append((end, False, Transfer(turn.stage, target)))
    return tuple(action for _, _, action in sorted(timed, key=lambda each: each[:2]))


def _next_after(turn: Action, stages: int) -> Action | None:
    stage = turn.stage + (1 if turn.phase is Phase.FORWARD else -1)
    return turn._replace(stage=stage) if turn.phase is not Phase.WEIGHTS and 0 <= stage < stages else None


def _timeline(schedule: str, ranks: int, stages: int, micro_batches: int) -> dict[Action, tuple[int, int]]:
    """When each turn starts and ends, if a forward pass takes 1 and each of backward's two products as long."""
    waiting = [deque(compute_order(schedule, rank, ranks, stages, micro_batches)) for rank in range(ranks)]
    inputs = {_next_after(turn, stages) for own in waiting for turn in own}
    clocks, arrivals, timeline = [0] * ranks, dict[Action | None, int](), {}
    while any(waiting):
        for rank, own in enumerate(waiting):
            while own and (own[0] in arrivals or own[0] not in inputs):
                turn = own.popleft()
                start = max(clocks[rank], arrivals.get(turn, 0))
                clocks[rank] = start + (2 if turn.phase is Phase.BACKWARD and schedule != "zero-bubble" else 1)
                arrivals[_next_after(turn, stages)] = clocks[rank]
                timeline[turn] = start, clocks[rank]
    return timeline
