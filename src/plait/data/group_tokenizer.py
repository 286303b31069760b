"""Turns a group of a source's rows into tokens: finds their columns, makes records, and labels those."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from plait.config.data_formats import Targets
from plait.data.batch import NO_TARGET
from plait.data.chats.messages import IMAGE_MARK, with_parts
from plait.data.columns import PREFERENCE_IDS, Columns, RowFields
from plait.data.dataset import decode_completion
from plait.data.images.columns import holds_pictures, with_images, without_pictures
from plait.data.images.processor import Processor
from plait.data.images.tokens import PlacedImage
from plait.data.length_fitter import LengthLimits, TokenizedItem
from plait.data.readers.files import SourceRow
from plait.data.records import (
    Chat,
    Document,
    PromptCompletion,
    Record,
    TokenIds,
    images_of,
    make_records,
    with_targets,
    with_tools,
)
from plait.data.store import DataStats
from plait.data.tokenization import RecordTokenizer, TokenizedRecord
from plait.data.unused_columns import find_lost_columns, has_content_beside_text, lost_columns_error
from plait.errors import Refusal


@dataclass(frozen=True)
class PrepareConfig:
    """Everything that determines a source's tokens, besides the tokenizer, the processor and a transform."""

    columns: Columns
    adds_eos: bool
    vocabulary: int
    lengths: LengthLimits
    date: str | None
    """The day that the chat template writes, if it writes one."""
    image_token: int | None = None
    joins_documents: bool = True
    tools: list[dict[str, Any]] | None = None
    """The schemas that each prompt gets, in a run with tools or an environment."""
    targets: Targets = "replies"
    splits_documents: bool = True
    """Otherwise a document is a row like any other, and follows `data.overlong`."""


class TokenizedGroup(NamedTuple):
    """The result for one group of rows, which is the unit of work for workers and for resuming."""

    items: list[TokenizedItem]
    stats: DataStats

    def to_bytes(self) -> bytes | None:
        if any(item.whole_note for item in self.items):
            return None
        items = [
            item._replace(
                rows=[row.shape[1] for row in item.rows],
                images=item.images and [[image.to_json() for image in own] for own in item.images],
            )
            for item in self.items
        ]
        head = json.dumps([items, vars(self.stats)], default=str).encode()
        return b"".join([head, b"\n", *(row.tobytes() for item in self.items for row in item.rows)])

    @classmethod
    def from_bytes(cls, stored: bytes) -> "TokenizedGroup":
        head, _, tokens = stored.partition(b"\n")
        items, stats = json.loads(head)
        ends = np.cumsum([2 * length for _, lengths, *_ in items for length in lengths], dtype=int)
        rows = (row.reshape(2, -1) for row in np.split(np.frombuffer(tokens, "<i4"), ends))
        items = [
            item._replace(
                rows=[next(rows) for _ in item.rows],
                images=[list(map(PlacedImage.from_json, own)) for own in item.images],
            )
            for item in map(TokenizedItem._make, items)
        ]
        return cls(items, DataStats.from_dict(stats))


class GroupTokenizer:
    """Turns a group of rows into tokens. This is the part of the work that other processes can do."""

    def __init__(self, config: PrepareConfig, tokenizer: Any, processor: Processor | None) -> None:
        self._columns, self._joins_documents, self._tools = config.columns, config.joins_documents, config.tools
        self._targets, self._splits_documents = config.targets, config.splits_documents
        self._encoder = RecordTokenizer(
            tokenizer, config.vocabulary, config.adds_eos, config.date, processor, config.image_token
        )

    def __call__(self, rows: list[SourceRow]) -> TokenizedGroup:
        reads, stats, kept = self._columns.reads, DataStats(), []
        lost: dict[str, RowFields] = {}
        self._encoder.counts = counts = stats.counts
        for row in rows:
            if _is_blank(row.fields) and not (reads == "prompts" and self._columns.is_usable(list(row.fields))):
                continue
            fields = self._columns.resolve(row)
            records = with_images(fields, make_records(fields, reads), self._encoder.processor is not None)
            if reads == "unpaired" and "label" in fields.schema:
                fields.flag("label")  # which is then no unused column
            if reads != "prompts" and self._targets != "replies":
                records = tuple(with_targets(fields, record, self._targets) for record in records)
            if self._tools is not None:
                records = (with_tools(records[0], self._tools, row.place),)
            may_lack_images = self._encoder.image_token is not None and not images_of(records[0])
            lost |= {name: fields for name in find_lost_columns(fields, may_lack_images) if name not in lost}
            if isinstance(records[0], Document) and not (records[0].text.strip() or row.left_context or row.has_more):
                continue
            for record in records:
                if isinstance(record, TokenIds):
                    self._check_ids(fields, record)
            kept.append((fields, records))
            is_chat = isinstance(records[0], Chat)
            is_caption = reads == "examples" and fields.schema == ("text",)
            stats.columns.update(map(str, row.fields))
            stats.unused_columns.update(fields.unused)
            stats.shapes[
                " and ".join(fields.names[role] for role in fields.schema) + (" as chats" if is_chat else "")
            ] += 1
            counts.update(
                chats=is_chat,
                plain=isinstance(records[0], PromptCompletion) and not is_caption,
                chosen=reads == "examples" and ("rejected" in fields or fields.schema == PREFERENCE_IDS),
            )
        if lost:
            raise lost_columns_error(next(iter(lost.values())), list(lost))
        tokens = self._encoder([(fields.row.place, record) for fields, records in kept for record in records])
        items = [self._make_item(fields, records[0], [next(tokens) for _ in records]) for fields, records in kept]
        if reads == "unpaired":
            items = [own for (fields, _), item in zip(kept, items, strict=True) for own in _unpair(fields, item)]
        return TokenizedGroup(items, stats)

    def _check_ids(self, fields: RowFields, record: TokenIds) -> None:
        size = self._encoder.vocabulary
        for roles, ids in (
            (("input_ids", "prompt_ids", *PREFERENCE_IDS), record.input_ids),
            (("labels",), set(record.labels) - {NO_TARGET}),
        ):
            if ids and not 0 <= min(ids) <= max(ids) < size:
                wrong = min(ids) if min(ids) < 0 else max(ids)
                raise fields.error(
                    next(role for role in roles if fields.has_read(role) and wrong in fields.ids(role)),
                    f"has {wrong}, but the model's token ids run from 0 to {size - 1}. Use the model's own tokenizer"
                    + (f", or set model.config.vocab_size={wrong + 1}" if wrong > 0 else ""),
                )

    def _make_item(self, fields: RowFields, record: Record, tokens: list[TokenizedRecord]) -> TokenizedItem:
        row, note, whole_note = fields.row, None, None
        has_images = self._encoder.processor and any(own.images for own in tokens)
        images = [own.images for own in tokens] if has_images else []
        if tokens[1:] and isinstance(record, PromptCompletion) and not record.prompt.replace(IMAGE_MARK, ""):
            self._mask_common_prefix(tokens[0].row, tokens[1].row)
        if self._columns.reads == "prompts":
            text = tokens[0].text
            if isinstance(record, TokenIds):
                text = fields.text("prompt") or decode_completion(self._encoder.tokenizer, "", [], record.input_ids)
            columns = self._own_columns(fields)
            messages = list(map(with_parts, record.messages)) if isinstance(record, Chat) else None
            note = {"text": text, "columns": columns, "messages": messages}
            if images:  # the store keeps only where they lie
                name = fields.names.get("images")
                kept = {key: without_pictures(value) for key, value in columns.items() if key != name}
                note |= {"columns": kept, "image_column": name}
            elif holds_pictures(columns):
                note, whole_note = note | {"columns": without_pictures(columns)}, note
            if isinstance(record, Chat):
                options = {key: value for key, value in record.options.items() if key != "tools"}
                if options or record.ignored:
                    note = note | {"rendering": {"options": options, "ignored": sorted(record.ignored)}}
        rows = [own.row for own in tokens]
        # A text file comes in pieces, which are no rows.
        is_piece = bool(row.left_context or row.has_more)
        is_document = isinstance(record, Document) and (self._splits_documents or is_piece)
        is_joined = self._joins_documents or is_piece
        item = TokenizedItem(row.place, rows, is_document, note, images, whole_note, is_joined=is_joined)
        return self._with_columns(item, fields) if self._columns.are_kept and note is None else item

    def _own_columns(self, fields: RowFields) -> dict[str, Any]:
        return {name: value for name, value in fields.row.fields.items() if name not in self._columns.joined}

    def _with_columns(self, item: TokenizedItem, fields: RowFields) -> TokenizedItem:
        columns, name = self._own_columns(fields), fields.names.get("images") if item.images else None
        if item.images or holds_pictures(columns):  # the store keeps only where they lie
            columns = {key: without_pictures(value) for key, value in columns.items() if key != name}
        if not item.is_document:
            return item._replace(columns=columns, tokenized_column=name)
        is_joined = self._joins_documents and not has_content_beside_text(fields)
        return item._replace(columns=columns, tokenized_column=fields.names["text"], is_joined=is_joined)

    def _mask_common_prefix(self, chosen: np.ndarray, rejected: np.ndarray) -> None:
        """Take the tokens that both sides begin with as their prompt, except a last space. Each side keeps a target."""
        most = max(0, min(chosen.shape[1], rejected.shape[1]) - 1)
        shared = int(np.argmax([*(chosen[0, :most] != rejected[0, :most]), True]))
        shared -= bool(shared) and not self._encoder.tokenizer.decode(chosen[0, shared - 1 : shared]).strip(" ")
        chosen[1, :shared] = rejected[1, :shared] = NO_TARGET


def _unpair(fields: RowFields, item: TokenizedItem) -> Iterator[TokenizedItem]:
    """Yield the row with its label, or the two sides of a pair as a desirable and an undesirable row."""
    for side, label in enumerate((True, False) if item.rows[1:] else [fields.flag("label")]):
        row, images = item.rows[side], item.images[side : side + 1]
        if any((row[1, : image.start] != NO_TARGET).any() for own in images for image in own):
            raise Refusal(
                f"{item.place}: the completion has an image, so it can't follow another row's prompt, as KTO needs. "
                "Move the image into the prompt, or drop such rows with data.transform."
            )
        yield item._replace(rows=[row], images=images, label=label)


def _is_blank(fields: Mapping[str, Any]) -> bool:
    return all(value is None or (isinstance(value, str) and not value.strip()) for value in fields.values())
