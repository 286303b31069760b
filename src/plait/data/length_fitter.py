"""Fits tokenized rows to the length limit on their way into a store."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from plait.data.batch import NO_TARGET
from plait.data.store import RowWriter, truncate
from plait.errors import Refusal
from plait.limits import BLOCK_TOKENS

_DEFAULT_BLOCK_SIZE = 4096
_PLACES_KEPT = 3


@dataclass(frozen=True)
class LengthLimits:
    """How long rows may be, and what happens to longer ones."""

    given: int | None
    """The value of `data.max_length`."""
    positions: int | None
    """The model's number of positions, if it has a limit."""
    overlong: Literal["cut", "drop", "error"]
    min_length: int = 0
    """Shorter rows are dropped. Of a pair, the longer side counts."""

    @property
    def max_length(self) -> int:
        """The most tokens that a row may have."""
        return self.given or self.positions or sys.maxsize

    @property
    def block_size(self) -> int:
        """The length of a block of text. It is also assumed for rows that haven't been read."""
        return self.given or min(self.max_length, _DEFAULT_BLOCK_SIZE)

    def __str__(self) -> str:
        return f"data.max_length={self.given}" if self.given else f"the model's {self.positions} positions"


class TokenizedItem(NamedTuple):
    """The tokens of one source row: one sequence, or the two of a preference pair."""

    place: str
    rows: list[Any]
    """Each is `[2, length]`: ids and labels."""
    is_document: bool
    note: dict[str, Any] | None
    images: Sequence[Sequence[Any]] = ()
    """The `PlacedImage`s of each row, if any has some."""
    whole_note: dict[str, Any] | None = None
    """The note with the pictures that the row holds and doesn't use. They enter the fingerprint, and no file."""
    columns: dict[str, Any] | None = None
    """The columns for the objective, if it gets them and no note has them."""
    tokenized_column: str | None = None
    """The column that held a document's text, or another row's images."""
    is_joined: bool = True
    """Whether a document shares blocks with others."""
    label: bool | None = None
    """Whether an unpaired row is desirable."""


class LengthFitter:
    """Concatenates documents and splits them into blocks. Other rows that are too long follow `data.overlong`."""

    def __init__(self, lengths: LengthLimits, writer: RowWriter) -> None:
        self._lengths, self._writer = lengths, writer
        self._rest: list[np.ndarray] = []
        self._rest_length, self._rest_place = 0, ""
        self._rest_documents: list[TokenizedItem] = []
        self._last_place = ""

    def add(self, item: TokenizedItem) -> None:
        if item.is_document and item.is_joined:
            self._writer.summary.counts["joined"] += 1
            self._add_document(item)
            return
        if item.is_document:
            alone = LengthFitter(self._lengths, self._writer)
            alone._add_document(item)
            alone.finish()
            return
        limit, counts = self._lengths.max_length, self._writer.summary.counts
        lengths = [row.shape[1] for row in item.rows]
        if len(lengths) > 1 and not all(lengths):
            raise Refusal(f"{item.place}: a completion and its prompt are both empty. Fill or remove the row.")
        if max(lengths) < self._lengths.min_length:
            counts["short"] += 1
            self._writer.leave_out([image for own in item.images for image in own])
            return
        if max(lengths) + (item.note is not None) > limit:
            counts["overlong"] += 1
            counts["overlong_images"] += bool(item.images)
            if counts["overlong"] <= _PLACES_KEPT:
                self._writer.summary.too_long[item.place] = max(lengths)
            if self._lengths.overlong != "drop":
                self._check_truncation(item, max(lengths))
            if self._lengths.overlong == "drop" or self._has_no_room(item):
                self._writer.leave_out([image for own in item.images for image in own])
                return
        counts["equal"] += len(lengths) > 1 and np.array_equal(item.rows[0][:, :limit], item.rows[1][:, :limit])
        is_second_side = item.label is False and item.place == self._last_place
        self._writer.add(item.rows, limit, item.place, item.images, is_second_side)
        if item.note is not None:
            self._writer.add_note(item.place, item.whole_note, **item.note)
        if item.label is not None:
            self._writer.add_note(item.place, label=item.label, is_second_side=is_second_side)
            counts["desirable" if item.label else "undesirable"] += 1
            self._last_place = item.place
        if item.columns is not None:
            self._writer.add_columns(item.columns, item.tokenized_column)

    def finish(self) -> None:
        if self._rest_length > 1:
            self._add_block(np.concatenate(self._rest, 1))

    def tell(self) -> dict[str, Any]:
        """Return what waits for later items as plain values, from which a resumed stream goes on."""
        columns = [_without_text(own) for own in self._rest_documents]
        rest = np.concatenate(self._rest, 1).tolist() if self._rest_length else []
        return {"rest": rest, "place": self._rest_place, "columns": columns, "last_place": self._last_place}

    def restore(self, told: dict[str, Any]) -> None:
        self._rest = [np.array(told["rest"], "<i4")] if told["rest"] else []
        self._rest_length, self._rest_place = sum(own.shape[1] for own in self._rest), told["place"]
        self._rest_documents = [TokenizedItem("", [], True, None, columns=own) for own in told["columns"]]
        self._last_place = told["last_place"]

    def _add_block(self, block: np.ndarray) -> None:
        if block.shape[1] < self._lengths.min_length:
            self._writer.summary.counts["short"] += 1
            return
        self._writer.add([block], block.shape[1], self._rest_place)
        if self._rest_documents:
            self._writer.add_columns(_columns_of_block(self._rest_documents, block.shape[1]))

    def _has_no_room(self, item: TokenizedItem) -> bool:
        """Tell whether a cut leaves a row with images no target. The tower would run on it for nothing.

        An unpaired row is then dropped too, as in TRL, or it would count in the KL estimate.
        """
        limit = self._lengths.max_length
        if item.label is not None and not item.images:
            has_none = bool((item.rows[0][1, 1:limit] == NO_TARGET).all())
            self._writer.summary.counts["no_completion"] += has_none
            return has_none
        cut = (truncate(row, own, limit)[0] for row, own in zip(item.rows, item.images, strict=False))
        has_none = any((row[1, 1:] == NO_TARGET).all() for row in cut)
        self._writer.summary.counts["no_room"] += has_none
        return has_none

    def _add_document(self, item: TokenizedItem) -> None:
        size, (row,) = self._lengths.block_size, item.rows
        if size > max(BLOCK_TOKENS, self._lengths.positions or 0):
            most = self._lengths.positions or _DEFAULT_BLOCK_SIZE
            raise Refusal(
                f"{item.place}: text is joined and cut into blocks of {self._lengths}, which is more than the model "
                f"can take. Leave data.max_length out, or set it to {most} or less. To go beyond that, set "
                f"model.config.max_position_embeddings={size}."
            )
        self._rest_place = self._rest_place if self._rest_length else item.place
        self._rest.append(row)
        self._rest_length += row.shape[1]
        own = [] if item.columns is None else [item]
        self._rest_documents += own
        if self._rest_length >= size:
            *blocks, rest = np.split(np.concatenate(self._rest, 1), range(size, self._rest_length + 1, size), 1)
            for block in blocks:
                self._add_block(block)
                self._rest_place, self._rest_documents = item.place, [*own]
            self._rest, self._rest_length = [rest], rest.shape[1]
            self._rest_documents = own if self._rest_length else []

    def _check_truncation(self, item: TokenizedItem, length: int) -> None:
        lengths = self._lengths
        taken = max((sum(image.stop - image.start for image in own) for own in item.images), default=0)
        of_images = f" Its images take {taken} tokens, and data.image_processor can make them smaller." if taken else ""
        if item.note is not None:  # a prompt that is cut would ask something else
            raise Refusal(
                f"{item.place}: the prompt has {length} tokens, which leaves no room for new ones within {lengths}. "
                f"Shorten it, {'raise data.max_length, ' if lengths.given else ''}or set data.overlong=drop.{of_images}"
            )
        if not lengths.given:
            raise Refusal(
                f"{item.place}: the row has {length} tokens, which is more than {lengths}. To cut such rows, set "
                f"data.max_length={lengths.positions}; to leave them out, set data.overlong=drop; to go beyond the "
                f"model's positions, set data.max_length={length}.{of_images}"
            )
        if lengths.overlong == "error":
            raise Refusal(
                f"{item.place}: the row has {length} tokens, and data.max_length is {lengths.given}. "
                f"Set data.overlong=cut, data.overlong=drop, or data.max_length={length}.{of_images}"
            )


def _without_text(document: TokenizedItem) -> dict[str, Any]:
    return {key: value for key, value in (document.columns or {}).items() if key != document.tokenized_column}


def _columns_of_block(documents: Sequence[TokenizedItem], length: int) -> dict[str, Any]:
    """Joined documents give a list for each column. Only a whole document keeps its text, or each block would."""
    first = documents[0]
    if not first.is_joined and first.rows[0].shape[1] == length:
        return first.columns or {}
    rows = list(map(_without_text, documents))
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names} if first.is_joined else rows[0]
