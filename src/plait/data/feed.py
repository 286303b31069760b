"""From the batch that a user passes to one data rank's micro-batches."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from plait.data.batch import Batch, Limits
from plait.data.fields import Fields
from plait.data.micro_batch import MicroBatch, lay_out
from plait.data.packing import Bundle, Packing


@dataclass(frozen=True)
class Share:
    batch: Fields
    count: int
    tokens: int
    targets: int
    micro_batch: Callable[[int, torch.device, Any], Any]
    """By number, device and some rank's `sample`. Those beyond `count` are filler."""
    sample: Any = None
    """What a rank without rows can make filler from, where it can't make any up."""


class Feed(Protocol):
    def share(self, given: Mapping[str, Any], ranks: int, rank: int, has_function: bool) -> Share:
        """A user's function must get each row and group in one piece."""


@dataclass(frozen=True)
class TokenFeed:
    packing: Packing
    limits: Limits

    def share(self, given: Mapping[str, Any], ranks: int, rank: int, has_function: bool) -> Share:
        batch = Batch(given, self.limits)
        packing = self.packing.suited_to(batch)
        bundles = packing.fill(packing.shares(batch, ranks, whole_rows=has_function)[rank])
        rows = [row for bundle in bundles for row in bundle.rows]

        def micro_batch(number: int, device: torch.device, sample: None) -> MicroBatch:
            return lay_out(batch, bundles[number] if number < len(bundles) else Bundle(), packing, device)

        return Share(batch, len(bundles), sum(map(len, rows)), sum(row.targets for row in rows), micro_batch)
