"""After a difference, the collectives themselves on numbers whose outcome is known."""

from collections.abc import Mapping

import torch

from plait.distributed.collectives import all_gather_call
from plait.distributed.group import Group

_NUMBERS = 4096


def wrong_collective(groups: Mapping[str, Group], device: torch.device) -> str | None:
    """`groups` are by what their ranks are called. The numbers are whole, so their sums are exact."""
    wrong = []
    for name, group in groups.items():
        ranks = torch.arange(group.size)
        pattern = (1 + (ranks[:, None] + torch.arange(_NUMBERS)) % 7).float()
        own, total = ((1 + group.rank) * pattern).to(device), (1 + ranks).sum() * pattern
        outcomes = {
            "all-reduce": (group.sum(own), total),
            "reduce-scatter": (group.reduce_scatter(own), total[group.rank]),
            "all-gather": (group.gather(own[0]), (1 + ranks[:, None]) * pattern[0]),
        }
        wrong += [
            f"the {kind} of the {name}" for kind, (got, right) in outcomes.items() if not torch.equal(got.cpu(), right)
        ]
    return next((found for own in all_gather_call("check", lambda: wrong) for found in own), None)
