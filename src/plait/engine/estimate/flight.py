"""How many micro-batches a rank holds at once under a schedule."""

from functools import lru_cache
from typing import NamedTuple

from plait.parallel.pipeline.schedule import Phase, compute_order


class InFlight(NamedTuple):
    """As a backward pass begins."""

    held: tuple[int, ...]
    """For each of the rank's stages, the micro-batches whose activations it keeps."""
    stage: int
    """The one of them that backward runs through."""
    owed: int
    """The earlier passes whose weights' gradients are still put off."""
    has_sums: bool
    """Whether an earlier pass has left gradients."""
    is_last: bool


def peak_in_flight(schedule: str, rank: int, ranks: int, own_stages: int, micro_batches: int) -> list[InFlight]:
    # Only gpipe never settles into a pattern.
    return _simulate_schedule(
        schedule, rank, ranks, own_stages, min(micro_batches, 2**12 if schedule == "gpipe" else 2 * ranks + 1)
    )


@lru_cache(2**14)
def _simulate_schedule(schedule: str, rank: int, ranks: int, own_stages: int, micro_batches: int) -> list[InFlight]:
    held, owed, has_sums = [0] * own_stages, 0, False
    fullest: dict[tuple[int, bool, bool], InFlight] = {}
    for turn in compute_order(schedule, rank, ranks, own_stages * ranks, micro_batches):
        stage = turn.stage // ranks
        if turn.phase is Phase.FORWARD:
            held[stage] += 1
        elif turn.phase is Phase.WEIGHTS:
            owed, has_sums = owed - 1, True
        else:
            now = InFlight(tuple(held), stage, owed, has_sums, turn.number == micro_batches - 1)
            kind = stage, has_sums, now.is_last
            fullest[kind] = max(fullest.get(kind, now), now, key=lambda flight: sum(flight.held) + flight.owed)
            held[stage] -= 1
            owed, has_sums = owed + (schedule == "zero-bubble"), has_sums or schedule != "zero-bubble"
    return list(fullest.values())
