"""Finds a row's images, in its column or in its messages' parts, and marks their places in its texts."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from plait.config.data_formats import COLUMN_NAMES
from plait.data.chats.messages import IMAGE_MARK, IMAGE_PARTS, PART_MARK, ImagePart, Message, is_image_part
from plait.data.columns import Columns, RowFields, normalize_name
from plait.data.images.decoding import is_picture
from plait.data.images.pictures import ImageRef, image_ref
from plait.data.readers.embedded import pictures_in
from plait.data.records import Chat, Document, PromptCompletion, Record, TokenIds
from plait.data.unused_columns import ignore_setting
from plait.errors import Refusal, Undecided

_TAG = re.compile(rf"<image>\n?(?:{PART_MARK})?|\n<image>\Z")
"""How data sets mark an image's place in text. The newline is LLaVA's separator, and a template writes its own."""

_OTHER_MEDIA = {
    **dict.fromkeys(("audio", "audios"), "audio, which plait doesn't train on"),
    **dict.fromkeys(("video", "videos"), "video, which plait doesn't train on"),
    "pixel_values": "processed images, but plait takes the images themselves, in an `images` column",
}


class NeedsProcessor(Refusal):
    """A row has images, so its source must be tokenized with the model's processor. It has the place and the column."""


def with_images(fields: RowFields, records: tuple[Record, ...], has_processor: bool) -> tuple[Record, ...]:
    """Return the row's records with their images, and with `IMAGE_MARK` in the place of each."""
    declared = fields.row.media or {}
    for name, value in fields.row.fields.items():
        what = name not in fields.read and _OTHER_MEDIA.get(declared.get(name) or normalize_name(name))
        if what and not isinstance(value, int) and name in fields.unused:
            raise refuse_column(fields, name, f"`{name}` holds {what}.")
    column = _read_column(fields) if "images" in fields.names else []
    if not column and not _has_parts(records):
        if has_processor and (empty := _column_name(fields)) and (tags := max(map(_count_tags, records))):
            raise _wrong_count(fields, empty, tags, 0)  # as after a failed download
        return records
    if not column and _ignores_images(fields.columns):
        return tuple(map(_without_parts, records))
    if not has_processor:
        raise NeedsProcessor(fields.row.place, fields.names.get("images", "images"))
    return tuple(_place(fields, record, column) if column or _parts(record) else record for record in records)


def mark_prompt(place: str, prompt: str, images: int) -> str:
    """Return a prompt of `plait generate` with `IMAGE_MARK` at each of its tags, or else before its text."""
    marked, tags = _TAG.subn(IMAGE_MARK, prompt) if images else (prompt, 0)
    if tags not in (0, images):
        raise Refusal(f"{place} has {tags} `<image>` for {images} --image. Write one for each picture, or none.")
    return IMAGE_MARK * (images - tags) + marked


def refuse_column(fields: RowFields, name: str, problem: str) -> Undecided:
    setting = ignore_setting(fields.columns, [name])
    return Undecided(f"{fields.row.place}: {problem} To train without `{name}`, set {setting}", {"ignore": [name]})


def holds_pictures(value: Any) -> bool:
    return any(map(is_picture, pictures_in(value)))


def without_pictures(value: Any) -> Any:
    """Return a column's value with bare image parts and no embedded pictures, for a prompt's note."""
    if is_image_part(value):
        return {"type": "image"}
    if isinstance(value, bytes | str) and holds_pictures(value):
        is_json = isinstance(value, str) and value.startswith(("[", "{"))
        return json.dumps(without_pictures(json.loads(value)), ensure_ascii=False) if is_json else None
    if isinstance(value, dict):
        return {key: without_pictures(own) for key, own in value.items()}
    return list(map(without_pictures, value)) if isinstance(value, list) else value


def _read_column(fields: RowFields) -> list[Any]:
    value = fields.value("images")
    if isinstance(value, str) and re.match(r'\s*(\[\s*["{\]]|\{\s*")', value):
        value = fields.structure("images")
    values = value if isinstance(value, list | tuple) else [value]
    return [own for own in values if own is not None and not (isinstance(own, str) and not own.strip())]


def _column_name(fields: RowFields) -> str | None:
    """Return the row's column for images, even if it is null and so has been given no role."""
    named = fields.columns.named.get("images")
    names = [normalize_name(named)] if named else COLUMN_NAMES["images"]
    found = (own for own in fields.row.fields if normalize_name(own) in names and fields.columns.is_free(own))
    return fields.names.get("images") or next(found, None)


def _count_tags(record: Record) -> int:
    if isinstance(record, TokenIds):
        return 0
    if isinstance(record, Chat):
        return sum(len(_TAG.findall(str(own.get("content")))) for own in record.messages)
    return len(_TAG.findall(record.text if isinstance(record, Document) else record.prompt + (record.completion or "")))


def _has_parts(records: Sequence[Record]) -> bool:
    """Every row of text passes through here."""
    for record in records:
        for message in record.messages if isinstance(record, Chat) else ():
            if IMAGE_PARTS in message:
                return True
    return False


def _parts(record: Record) -> list[ImagePart]:
    return [part for own in record.messages for part in own.get(IMAGE_PARTS, ())] if isinstance(record, Chat) else []


def _ignores_images(columns: Columns) -> bool:
    names = (*COLUMN_NAMES["images"], columns.named.get("images"))
    return any(normalize_name(name) in names or name in names for name in columns.ignored)


def _without_parts(record: Record) -> Record:
    if not isinstance(record, Chat):
        return record
    return replace(record, messages=[_substitute(IMAGE_MARK, "", _bare(own)) for own in record.messages])


def _bare(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != IMAGE_PARTS}


def _place(fields: RowFields, record: Record, column: list[Any]) -> Record:
    if isinstance(record, TokenIds):
        problem = "the row has images beside token ids. Give it as `messages`, so that the processor makes the ids."
        raise refuse_column(fields, fields.names["images"], problem)
    if isinstance(record, Chat):
        return _place_in_chat(fields, record, column)
    prompt, completion = ("", record.text) if isinstance(record, Document) else (record.prompt, record.completion)
    prompt, completion = _TAG.sub(IMAGE_MARK, prompt), completion and _TAG.sub(IMAGE_MARK, completion)
    places = (prompt + (completion or "")).count(IMAGE_MARK)
    images = _fill(fields, [ImagePart()] * (places or len(column)), column)
    return PromptCompletion(prompt if places else IMAGE_MARK * len(column) + prompt, completion, images)


def _place_in_chat(fields: RowFields, chat: Chat, column: list[Any]) -> Chat:
    parts = _parts(chat)
    messages = [_bare(own) for own in chat.messages]
    if not parts:
        messages = [_substitute(_TAG, IMAGE_MARK, own) for own in messages]
        places = sum(str(own.get("content")).count(IMAGE_MARK) for own in messages)
        question = next((own for own in messages if own["role"] == "user"), None)
        if question and not places:
            places = len(column)
            question["content"] = IMAGE_MARK * places + question["content"]
        parts = [ImagePart()] * places
    return replace(chat, messages=messages, images=_fill(fields, parts, column))


def _substitute(pattern: str | re.Pattern[str], new: str, message: Message) -> Message:
    content = message.get("content")
    return message | {"content": re.sub(pattern, new, content)} if isinstance(content, str) else message


def _fill(fields: RowFields, parts: Sequence[ImagePart], column: list[Any]) -> tuple[ImageRef, ...]:
    """Parts without an image of their own take those of the column: by their `index`, or else in order."""
    indices = [part.number for part in parts if part.value is None]
    if len(indices) != len(column):
        raise _wrong_count(fields, _column_name(fields) or "images", len(indices), len(column))
    is_numbered = set(indices) == set(range(len(column)))
    following = iter([column[index or 0] for index in indices] if is_numbered else column)
    return tuple(image_ref(next(following) if part.value is None else part.value, fields.row) for part in parts)


def _wrong_count(fields: RowFields, name: str, places: int, images: int) -> Undecided:
    return refuse_column(
        fields,
        name,
        f"the row has {places} {'place' if places == 1 else 'places'} for images, but {images or 'none'} in `{name}`. "
        "Give it one image for each `<image>`, or for each image part without a `path`. data.columns.images names "
        "their column.",
    )
