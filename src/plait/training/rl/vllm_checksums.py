"""Tells from a server's checksums whether each tensor that was sent has reached one of its parameters.

vLLM renames, fuses and shards parameters, so plait can't compute their checksums. It can tell which must change.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import takewhile

Place = tuple[str, ...]


def _split(name: str) -> tuple[Place, Place]:
    """Returns a tensor's list of blocks, and its place from the block's number on.

    Outside the blocks the first is empty, and the place has the module and the tensor after an empty number.
    """
    parts = name.split(".")
    start = next((index for index, part in enumerate(parts) if part.isdigit()), None)
    return ((), ("", *parts[-2:])) if start is None else (tuple(parts[:start]), tuple(parts[start:]))


def _shared(one: Place, other: Place) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))))


def _changed(before: Mapping[str, str], after: Mapping[str, str]) -> set[str]:
    return {name for name, checksum in after.items() if before.get(name) != checksum}


def _name(worker_and_name: str) -> str:
    """The server's keys are like `dp0:pp0:pcp0:tp1:model.norm.weight`."""
    return worker_and_name.rpartition(":")[2]


class Arrivals:
    """It is made from the first transfer, which has all the model's keys."""

    def __init__(self, keys: Collection[str], before: Mapping[str, str], after: Mapping[str, str]) -> None:
        # A tower that gets no weights may have the same places as the language model.
        in_use = {(), *(_split(_name(own))[0] for own in _changed(before, after))}
        blocks = defaultdict[str, set[Place]](set)
        for stack, place in (_split(_name(own)) for own in after):
            if stack in in_use:
                blocks[place[0]].add(place)
        ours = {_split(key)[1] for key in keys}
        self._places: dict[str, set[Place]] = {}
        """For each key, the server's parameters that may hold it."""
        for key in keys:
            place = _split(key)[1]
            block = blocks[place[0]]
            if place in block:
                self._places[key] = {place}
            elif place[0] and (fused_or_renamed := block - ours):
                most = max(_shared(place, own) for own in fused_or_renamed)
                self._places[key] = {own for own in fused_or_renamed if _shared(place, own) == most}
            else:
                self._places[key] = block

    def missing(self, keys: Collection[str], before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
        """Returns those of `keys` that have changed no parameter, or all if one of the server's replicas has none."""
        changed = _changed(before, after)
        if {own.partition(":")[0] for own in changed} != {own.partition(":")[0] for own in after}:
            return list(keys)
        places = {_split(_name(own))[1] for own in changed}
        return [key for key in keys if places.isdisjoint(self._places[key])]
