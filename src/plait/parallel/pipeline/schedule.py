"""The order in which a rank takes its micro-batches through its stages. Stage s lies on rank s % ranks."""

from enum import Enum
from typing import NamedTuple


class Phase(Enum):
    FORWARD = "forward"
    BACKWARD = "backward"
    WEIGHTS = "weights"
    """The weights' gradients, where backward has put them off."""


class Turn(NamedTuple):
    phase: Phase
    stage: int
    number: int
    """Of the micro-batch."""


def turns(schedule: str, rank: int, ranks: int, stages: int, micro_batches: int) -> list[Turn]:
    """Every schedule runs some forward passes ahead, and then takes one forward and one backward in turns."""
    own = range(rank, stages, ranks)
    rounds = [range(first, first + ranks) for first in range(0, micro_batches, ranks)]
    forward = [Turn(Phase.FORWARD, stage, number) for each in rounds for stage in own for number in each]
    backward = [Turn(Phase.BACKWARD, stage, number) for each in rounds for stage in own[::-1] for number in each]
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
