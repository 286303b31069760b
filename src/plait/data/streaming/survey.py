"""What a run knows of a source that it hasn't read: the facts of its first rows. Checkpoints keep them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from plait.data.images.pictures import ImageRef
from plait.data.images.tokens import PlacedImage
from plait.data.length_sample import LengthSample
from plait.data.store import DataStats
from plait.data.streaming.items import Item, ItemStore

if TYPE_CHECKING:
    from PIL import Image


@dataclass(frozen=True)
class Survey:
    stats: DataStats
    sample: LengthSample
    items: int
    """How many items the rows gave."""
    total_items: float | None
    """About how many the whole source gives, if that can be told."""
    longest: tuple[int, str]
    """The length and the place of the longest row."""

    @classmethod
    def of(cls, items: list[Item], stats: DataStats, total_items: float | None, is_whole: bool) -> "Survey":
        sample = LengthSample.from_store(ItemStore(items, stats), len(items[0].rows) if items else 1)
        lengths = ((row.shape[1], item.place) for item in items for row in item.rows)
        longest = max(lengths, key=lambda own: own[0], default=(0, ""))
        sample.is_whole = is_whole
        # A resumed run then has the very same sample, and so chooses the same layout.
        return cls.from_json(cls(stats, sample, len(items), total_items, longest).to_json())

    def to_json(self) -> dict[str, Any]:
        sample = {name: getattr(self.sample, name) for name in ("lengths", "image_tokens", "targets", "is_whole")}
        largest = [[*own.ref.size(), own.start, own.stop, own.tokens] for own in self.sample.largest]
        return vars(self) | {"stats": vars(self.stats), "sample": sample, "largest": largest}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Survey":
        vars(sample := LengthSample()).update(stored["sample"])
        sample.largest = [
            PlacedImage(_BlankImage("", "", "", width, height), start, stop, tokens, None)
            for width, height, start, stop, tokens in stored["largest"]
        ]
        stats = DataStats.from_dict(stored["stats"])
        return cls(stats, sample, stored["items"], stored["total_items"], tuple(stored["longest"]))


class _BlankImage(ImageRef):
    """The memory estimate needs only a picture's size."""

    def open(self) -> "Image.Image":
        from PIL import Image

        return Image.new("RGB", self.size())
