"""From the batch that a user passes to one data rank's micro-batches."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from plait.data.batch import Batch, InputLimits
from plait.data.fields import BaseBatch
from plait.data.micro_batch import MicroBatch, collate
from plait.data.packing import Packing, SampleGroup


@dataclass(frozen=True)
class LocalBatch:
    batch: BaseBatch
    count: int
    tokens: int
    targets: int
    micro_batch: Callable[[int, torch.device, Any], Any]
    """By number, device and some rank's `sample`. Those beyond `count` are filler."""
    sample: Any = None
    """What a rank without rows can make filler from, where it can't make any up."""


class MicroBatcher(Protocol):
    def share(self, given: Mapping[str, Any], ranks: int, rank: int, has_function: bool) -> LocalBatch:
        """A user's function must get each row and group in one piece."""


@dataclass(frozen=True)
class TokenMicroBatcher:
    packing: Packing
    limits: InputLimits

    def share(self, given: Mapping[str, Any], ranks: int, rank: int, has_function: bool) -> LocalBatch:
        batch = Batch(given, self.limits)
        packing = self.packing.suited_to(batch)
        bundles = packing.fill(packing.shares(batch, ranks, whole_rows=has_function)[rank])
        rows = [row for bundle in bundles for row in bundle.rows]

        def micro_batch(number: int, device: torch.device, sample: None) -> MicroBatch:
            return collate(batch, bundles[number] if number < len(bundles) else SampleGroup(), packing, device)

        return LocalBatch(batch, len(bundles), sum(map(len, rows)), sum(row.targets for row in rows), micro_batch)
