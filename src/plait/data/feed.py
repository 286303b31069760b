"""What the trainer takes its batches from: a token store's rows in their order, or a stream."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from plait.data.dataset import Dataset


class Feed(Protocol):
    """The batches of a run's steps, which count from 1. All ranks make the same calls, except for `position`."""

    def batches(self, done: int) -> Iterator[dict[str, Any]]:
        """Yield the batches of the steps after `done`, without end."""

    def locations(self, step: int) -> list[str]:
        """Return the file and line of each item in a recent step's batch."""

    def position(self, step: int) -> str | None:
        """Return what a checkpoint of a recent step must keep, if the step's number doesn't tell. Rank 0 has it."""

    def random_batch(self, seed: int) -> dict[str, Any]:
        """Return a batch that follows from `seed`, and leave those of the steps as they are."""

    def fingerprint(self) -> str: ...

    def steps_per_epoch(self) -> int: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class StoredFeed:
    rows: Dataset
    batch_size: int
    shuffle: bool
    seed: int

    def batches(self, done: int) -> Iterator[dict[str, Any]]:
        return self.rows.iter_batches(self.batch_size, self.shuffle, self.seed, skipped=done)

    def locations(self, step: int) -> list[str]:
        return self.rows.batch_locations(self.batch_size, self.shuffle, self.seed, step)

    def position(self, step: int) -> None:
        return None

    def random_batch(self, seed: int) -> dict[str, Any]:
        return next(self.rows.iter_batches(self.batch_size, True, seed))

    def fingerprint(self) -> str:
        return self.rows.fingerprint()

    def steps_per_epoch(self) -> int:
        return self.rows.steps_per_epoch(self.batch_size)

    def close(self) -> None:
        pass
