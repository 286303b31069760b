"""Planning the micro-batches of data ranks that wait for each other in every one, as under ZeRO-3."""

from heapq import heapreplace
from itertools import zip_longest
from typing import Any, NamedTuple

_MICRO_BATCH_OVERHEAD = 1 / 8
"""What one more micro-batch is taken to cost, in its launches and collectives, as a share of the token budget."""


class Item(NamedTuple):
    """Rows that stay together, with their sizes."""

    cost: float
    tokens: int
    group: Any


Plan = list[list[list[Item]]]
"""Each rank's micro-batches."""


def plan_lockstep(items: list[Item], even_totals: list[list[list[Item]]], ranks: int, budget: int) -> Plan:
    """Return the plan whose rounds, in which each rank runs one micro-batch and all wait for the slowest, end first.

    `items` come costliest first. Filling round by round suits skewed rows, while one of the ways in which `even_totals`
    shares them out may save a round.
    """
    plans = [_fill_rounds(items, ranks, budget)]
    plans += ([_first_fit(share, budget) for share in shares] for shares in even_totals)

    def time(plan: Plan) -> float:
        rounds = zip_longest(*(sorted(map(_total_cost, own), reverse=True) for own in plan), fillvalue=0)
        return sum(max(costs) + _MICRO_BATCH_OVERHEAD * budget for costs in rounds)

    return [sorted(own, key=_total_cost, reverse=True) for own in min(plans, key=time)]


def _fill_rounds(waiting: list[Item], ranks: int, budget: int) -> Plan:
    """Only a round's lightest micro-batch grows, by the first item that fits.

    So nothing joins a long row while the others are behind, and all ranks share what those have no room for.
    """
    plan: Plan = [[] for _ in range(ranks)]
    while waiting:
        offered, waiting = waiting, []
        loads, room = [(0.0, rank) for rank in range(ranks)], dict[int, int]()
        for item in offered:
            load, rank = loads[0]
            if rank not in room:
                room[rank] = budget
                plan[rank].append([])
            elif item.tokens > room[rank]:
                waiting.append(item)
                continue
            room[rank] -= item.tokens
            plan[rank][-1].append(item)
            heapreplace(loads, (load + item.cost, rank))
    return plan


def _first_fit(items: list[Item], budget: int) -> list[list[Item]]:
    filled: list[list[Item]] = []
    room: list[int] = []
    for item in items:
        for index, left in enumerate(room):
            if item.tokens <= left:
                filled[index].append(item)
                room[index] -= item.tokens
                break
        else:
            filled.append([item])
            room.append(budget - item.tokens)
    return filled


def _total_cost(items: list[Item]) -> float:
    return sum(item.cost for item in items)
