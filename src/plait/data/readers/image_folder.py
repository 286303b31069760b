"""Reads the `metadata` file of an image folder, as the datasets library lays one out."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from plait.data.readers.files import ColumnTest, DataFile, SourceRow
from plait.data.readers.listing import PICTURE_NAME

_FILE_NAME = re.compile(r"(?:(.+)_)?file_name(s?)")


def is_image_metadata(file: DataFile) -> bool:
    return file.path.name.lower().startswith("metadata.")


def captioned_pictures(files: Sequence[DataFile], chosen: Sequence[DataFile]) -> list[str]:
    """Return the pictures that are named like a text file that is read, as 1.jpg is like its caption, 1.txt."""
    stems = {file.name.removesuffix(".txt") for file in chosen if file.name.endswith(".txt")}
    return [own.name for own in files if own.name.rpartition(".")[0] in stems and PICTURE_NAME.fullmatch(own.name)]


def usable_with_images(is_usable: ColumnTest) -> ColumnTest:
    return lambda names: is_usable([_column_name(name) for name in names])


def name_image_columns(rows: Iterator[SourceRow]) -> Iterator[SourceRow]:
    """`file_name` becomes `image`, `file_names` becomes `images`, and `scan_file_name` becomes `scan`."""
    for row in rows:
        names = {name: _column_name(name) for name, value in row.fields.items() if _names_picture(value)}
        names = {old: new for old, new in names.items() if new not in row.fields}
        yield replace(row, fields={names.get(name, name): value for name, value in row.fields.items()})


def _column_name(name: str) -> str:
    found = _FILE_NAME.fullmatch(name)
    return (found[1] or f"image{found[2]}") if found else name


def _names_picture(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, str) and bool(PICTURE_NAME.fullmatch(first.strip()))
