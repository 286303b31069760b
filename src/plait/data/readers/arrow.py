"""Reads Parquet and Arrow files, and turns record batches into plain Python values."""

import io
import json
import mmap
import os
import re
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from plait.data.readers.files import Cursor, DataFile, SourceRow, pictures_too_large, row_too_large
from plait.data.readers.json_rows import parse_float, parse_json
from plait.errors import Refusal, first_line
from plait.limits import DEPTH, ROW_CHARACTERS, ROW_IMAGE_BYTES

_BATCH_ROWS, _BATCH_ROWS_WITH_BYTES = 256, 8


def read_arrow_file(
    file: DataFile, is_parquet: bool, row_group: int | None = None, rows_before: int = 0, cursor: Cursor | None = None
) -> Iterator[SourceRow]:
    """Yield all rows, or those of one Parquet row group. They are numbered as if after `rows_before` others."""
    start, stop = (cursor and cursor.span) or (0, sys.maxsize)
    start = done = (cursor and cursor.start) or start
    if cursor:
        cursor.tell = lambda: done
    with _opened(file, is_parquet) as raw:
        if is_parquet:
            rows = _read_parquet(file, raw, row_group, start, stop)
        else:
            rows = _read_ipc(file, raw, rows_before, start)
        for row in rows:
            done += 1
            yield row
    pa.default_memory_pool().release_unused()  # or what large pages took would stay for the whole run


def row_group_ends(file: DataFile) -> list[int]:
    """Return the number of a Parquet file's rows up to the end of each row group. Only the footer is read."""
    with _opened(file, is_parquet=True) as native:
        return _ends(pq.read_metadata(native))


def _ends(metadata: Any) -> list[int]:
    return list(accumulate(metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)))


@contextmanager
def _opened(file: DataFile, is_parquet: bool) -> Iterator[Any]:
    with file.open_binary() as raw:
        file.check_signature(raw)
        try:
            # From a Python file, each page of Parquet would be copied once more.
            with pa.OSFile(os.fsencode(file.path)) if is_parquet else raw as opened:
                yield opened
        except pa.ArrowException as error:
            raise Refusal(
                f"{file.name}: this isn't a whole {'Parquet' if is_parquet else 'Arrow'} file ({first_line(error)}). "
                "If it is cut short, copy or download it again; if it is compressed, unpack it."
            ) from None


def _read_parquet(file: DataFile, native: Any, only: int | None, start: int, stop: int) -> Iterator[SourceRow]:
    # Unbuffered, or buffered ahead, a whole row group is held in memory.
    parquet = pq.ParquetFile(native, buffer_size=2**20, pre_buffer=False)
    metadata, schema = parquet.metadata, parquet.schema_arrow
    size, media = _rows_per_batch(file, metadata, _has_bytes(schema)), declared_media(schema)
    ends = _ends(metadata)
    first, last = (bisect_right(ends, start), bisect_left(ends, stop)) if only is None else (only, only)
    if not (groups := list(range(len(ends)))[first : last + 1]):  # it is empty, or has been written anew
        return
    batches = parquet.iter_batches(size, row_groups=groups, use_threads=False)
    before = ends[first - 1] if first else 0
    for number, fields in read_batches(file.name, batches, before, skipped=max(0, start - before)):
        place, group = f"{file.name}, row {number}", bisect_left(ends, number)
        progress = (number - before) / (ends[groups[-1]] - before)
        yield SourceRow(place, fields, progress, file=file, row_group=group, media=media)


def _read_ipc(file: DataFile, raw: io.BufferedReader, rows_before: int, skipped: int) -> Iterator[SourceRow]:
    open_reader = pa.ipc.open_file if raw.peek(6).startswith(b"ARROW1") else pa.ipc.open_stream
    reader, size, pages = open_reader(source := raw), file.path.stat().st_size, None
    if _has_bytes(reader.schema) or skipped:  # a batch may hold a thousand pictures, and a skipped one isn't read
        pages = mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ)
        reader = open_reader(source := pa.BufferReader(pages))
    batches = reader if open_reader is pa.ipc.open_stream else map(reader.get_batch, range(reader.num_record_batches))
    media, has_bytes = declared_media(reader.schema), _has_bytes(reader.schema)
    for number, fields in read_batches(file.name, batches, rows_before, skipped):
        if pages and (has_bytes or number % _BATCH_ROWS == 0):
            pages.madvise(mmap.MADV_DONTNEED)
        yield SourceRow(f"{file.name}, row {number}", fields, source.tell() / size, file=file, media=media)


def _rows_per_batch(file: DataFile, metadata: Any, has_bytes: bool) -> int:
    """Go by the sizes that the file declares, so that large rows are refused before they are decompressed."""
    largest, first = 1, 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        largest = max(largest, group.total_byte_size // max(1, group.num_rows))
        if largest > 2 * ROW_CHARACTERS + has_bytes * ROW_IMAGE_BYTES:
            place = f"{file.name}, {'at or after row' if group.num_rows > 1 else 'row'} {first}"
            raise (pictures_too_large if has_bytes else row_too_large)(place)
        first += group.num_rows
    return max(1, min(_BATCH_ROWS_WITH_BYTES if has_bytes else _BATCH_ROWS, ROW_CHARACTERS // largest))


def read_batches(
    name: str, batches: Iterable[Any], number: int, skipped: int = 0
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the rows of Arrow record batches, each with its number. `number` is that of the row before them."""
    for whole in batches:
        if passed := min(skipped, len(whole)):
            whole, number, skipped = whole.slice(passed), number + passed, skipped - passed
        if any(_depth(field.type) >= DEPTH for field in whole.schema):
            raise Refusal(f"{name}: its rows are nested more than {DEPTH} levels deep. Flatten them.")
        types = {field.name: field.type for field in whole.schema if _needs_cleaning(field.type)}
        float32_columns = [field.name for field in whole.schema if pa.types.is_float32(field.type)]
        if len(set(whole.schema.names)) < len(whole.schema.names):
            raise Refusal(f"{name}: several columns have the same name. Give each its own.")
        most = _BATCH_ROWS_WITH_BYTES if _has_bytes(whole.schema) else _BATCH_ROWS
        step = max(1, min(most, ROW_CHARACTERS * len(whole) // max(1, whole.nbytes)))
        for start in range(0, len(whole), step):
            batch = whole.slice(start, step)
            if batch.nbytes > ROW_CHARACTERS:
                for index in range(len(batch)):
                    _check_size(f"{name}, row {number + index + 1}", batch.slice(index, 1))
            try:
                rows = batch.to_pylist()
                for fields in rows:
                    fields.update({key: _clean(fields[key], kind) for key, kind in types.items()})
                    fields.update({key: _keep_literal(fields[key]) for key in float32_columns})
            except (ValueError, OverflowError, RecursionError) as error:
                span = f"rows {number + 1} to {number + len(batch)}"
                raise Refusal(f"{name}, {span}: a value can't be read ({first_line(error)}). Mend it.") from None
            yield from enumerate(rows, number + 1)
            number += len(rows)


def _check_size(place: str, row: Any) -> None:
    pictures = sum(map(_picture_bytes, row.columns))
    if row.nbytes - min(pictures, ROW_IMAGE_BYTES) > ROW_CHARACTERS:
        raise (pictures_too_large if pictures else row_too_large)(place)


def _picture_bytes(values: Any) -> int:
    if pa.types.is_struct(values.type):
        return sum(map(_picture_bytes, values.flatten()))
    if pa.types.is_list(values.type) or pa.types.is_large_list(values.type):
        return _picture_bytes(values.flatten())
    if values.type in (pa.string(), pa.large_string()):
        return sum(len(text) for text in values.to_pylist() if text and text.startswith("data:"))
    return values.nbytes if _is_binary(values.type) else 0


def _is_binary(kind: Any) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def _has_bytes(fields: Iterable[Any]) -> bool:
    kinds = (field.type for field in fields)
    return any(_is_binary(kind) or _has_bytes(map(kind.field, range(kind.num_fields))) for kind in kinds)


def declared_media(schema: Any) -> dict[str, str]:
    """Return the columns that hold an `Audio` or a `Video` feature of the datasets library, at any depth."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        found = {name: re.search(r'"_type": "(Audio|Video)"', json.dumps(own)) for name, own in features.items()}
        return {name: kind[1].lower() for name, kind in found.items() if kind}
    return {}


def _depth(kind: Any) -> int:
    return max((1 + _depth(kind.field(index).type) for index in range(kind.num_fields)), default=0)


def _keep_literal(value: float | None) -> float | None:
    """A float32 of 2.1 is 2.0999999046325684 to Python, but is to be trained on as "2.1"."""
    return None if value is None else parse_float(str(np.float32(value)), value)


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _needs_cleaning(kind: Any) -> bool:
    has_members = any(_needs_cleaning(kind.field(index).type) for index in range(kind.num_fields))
    return has_members or _is_json(kind) or pa.types.is_struct(kind)


def _clean(value: Any, kind: Any) -> Any:
    """Decode JSON features, and drop the nulls that Arrow has added to nested objects."""
    if value is None:
        return None
    if _is_json(kind):
        return parse_json(value)
    if pa.types.is_struct(kind):
        # Arrow gives every object the keys of all the others, and a chat template would print them.
        return {each.name: _clean(value[each.name], each.type) for each in kind if value[each.name] is not None}
    if pa.types.is_map(kind):
        return {key: _clean(member, kind.item_type) for key, member in value}
    if kind.num_fields and isinstance(value, list):
        return [_clean(member, kind.value_type) for member in value]
    return value
