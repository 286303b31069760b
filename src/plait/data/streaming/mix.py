"""Draws batches of items from the streams of several sources."""

from collections.abc import Sequence
from fractions import Fraction
from math import lcm
from typing import NamedTuple

from plait.data.store import DataStats
from plait.data.streaming.items import Item
from plait.data.streaming.shards import Unreadable
from plait.data.streaming.source import SourceConfig, SourceStream, Tokenize
from plait.data.streaming.survey import Survey
from plait.data.streaming.windows import Position
from plait.errors import Refusal


class MixConfig(NamedTuple):
    sources: list[SourceConfig]
    rates: list[float]
    """How many items each source gives, relative to the others."""

    @property
    def is_weighted(self) -> bool:
        """Such a mix has no epochs: a source that has ended begins again at once."""
        return len(self.sources) > 1 and any(own.weight is not None for own in self.sources)

    @classmethod
    def of(cls, sources: list[SourceConfig], surveys: Sequence[Survey]) -> "MixConfig":
        """Without weights, sources are mixed by their sizes, so that they end an epoch at about the same time."""
        if (config := cls(sources, [1] * len(sources))).is_weighted:  # whole numbers tie where an ordinary run's do
            weights = [Fraction(str(1 if own.weight is None else own.weight)) for own in sources]
            return cls(sources, [int(own * lcm(*(each.denominator for each in weights))) for own in weights])
        if len(sources) == 1 or not sources[0].key:
            return config
        for own, survey in zip(sources, surveys, strict=True):
            if survey.total_items is None:
                raise Refusal(
                    f"{own.source.place} doesn't say how many rows it has, so it can't be mixed by its size while it "
                    "is streamed. Give each source a `weight`."
                )
        return cls(sources, [max(1.0, own.total_items or 0) for own in surveys])


class Drawn(NamedTuple):
    """A batch's items, with the position after them and what each source has met on the way."""

    items: list[Item]
    position: Position
    stats: list[DataStats]
    skipped: list[list[str]]


class Mix:
    """Interleaves the sources as `Dataset` does, so that unshuffled batches are the same."""

    def __init__(self, config: MixConfig, streams: list[SourceStream], start: Position | None = None) -> None:
        self.config, self.streams = config, streams
        self._taken: list[int | None] = [*start["taken"]] if start else [0] * len(streams)
        """How many items each source has given. It is `None` for one that has ended this epoch."""

    @classmethod
    def at(cls, config: MixConfig, start: Position, tokenizers: Sequence[Tokenize | None] = ()) -> "Mix":
        each = zip(config.sources, start["sources"], tokenizers or [None] * len(config.sources), strict=True)
        return cls(config, [SourceStream(*own) for own in each], start)

    def tell(self) -> Position:
        return {"taken": [*self._taken], "sources": [stream.tell() for stream in self.streams]}

    def draw(self, batch_size: int) -> Drawn:
        """An epoch's last batch may be smaller."""
        items, ends = list[Item](), [0] * len(self.streams)
        while len(items) < batch_size:
            if (source := self._choose()) is None:
                self._taken = [0] * len(self.streams)
                if items:
                    break
            elif item := self.streams[source].next():
                items.append(item)
                self._taken[source], ends[source] = (self._taken[source] or 0) + 1, 0
            elif ends[source]:
                raise Unreadable(f"{self.config.sources[source].source.place} has no usable rows any more.")
            else:
                ends[source] = 1
                self._taken[source] = self._taken[source] if self.config.is_weighted else None
        drawn = Drawn(items, self.tell(), [own.stats for own in self.streams], [own.skipped for own in self.streams])
        for stream in self.streams:
            stream.stats, stream.skipped = DataStats(), []
        return drawn

    def _choose(self) -> int | None:
        """Return the source that is furthest behind its share. Unshuffled and without weights, they come in turn."""
        is_in_turn, rates = not (self.config.is_weighted or self.config.sources[0].key), self.config.rates
        left = [(source, taken) for source, taken in enumerate(self._taken) if taken is not None]
        times = ((0 if is_in_turn else (taken + 0.5) / rates[source], source) for source, taken in left)
        return min(times, default=(0, None))[1]
