"""Rows from Parquet and Arrow, as plain Python values."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from plait.data.files.opening import File
from plait.data.files.row import MAX_SIZE, Row, too_large
from plait.errors import Refusal, first_line

BATCH_ROWS = 256


def arrow_file_rows(file: File, is_parquet: bool) -> Iterator[Row]:
    with file.bytes() as raw:
        file.refuse_stand_in(raw)
        size = file.path.stat().st_size
        try:
            if is_parquet:
                # Unbuffered, or buffered ahead, a whole row group is held in memory.
                parquet = pq.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
                batches = parquet.iter_batches(BATCH_ROWS, use_threads=False)
                yield from batch_rows(file.name, batches, parquet.metadata.num_rows)
                return
            if raw.peek(6).startswith(b"ARROW1"):
                reader = pa.ipc.open_file(raw)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(raw)
            for row in batch_rows(file.name, batches, 1):
                yield Row(row.place, row.fields, raw.tell() / size)
        except pa.ArrowException as error:
            raise Refusal(
                f"{file.name}: this isn't a whole {'Parquet' if is_parquet else 'Arrow'} file ({first_line(error)}). "
                "If it is cut short, copy or download it again; if it is compressed, unpack it."
            ) from None


def batch_rows(name: str, batches: Iterable[Any], total: int) -> Iterator[Row]:
    number = 0
    for whole in batches:
        types = {field.name: field.type for field in whole.schema if _needs_cleaning(field.type)}
        if len(set(whole.schema.names)) < len(whole.schema.names):
            raise Refusal(f"{name}: several columns have the same name. Give each its own.")
        for start in range(0, len(whole), BATCH_ROWS):
            batch = whole.slice(start, BATCH_ROWS)
            if batch.nbytes > MAX_SIZE:
                for index in range(len(batch)):
                    if batch.slice(index, 1).nbytes > MAX_SIZE:
                        raise too_large(f"{name}, row {number + index + 1}")
            try:
                rows = batch.to_pylist()
                for fields in rows:
                    fields.update({key: _cleaned(fields[key], kind) for key, kind in types.items()})
            except (ValueError, OverflowError, RecursionError) as error:
                span = f"rows {number + 1} to {number + len(batch)}"
                raise Refusal(f"{name}, {span}: a value can't be read ({first_line(error)}). Mend it.") from None
            for fields in rows:
                number += 1
                yield Row(f"{name}, row {number}", fields, min(1.0, number / total))


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _needs_cleaning(kind: Any) -> bool:
    has_members = any(_needs_cleaning(kind.field(index).type) for index in range(kind.num_fields))
    return has_members or _is_json(kind) or pa.types.is_struct(kind)


def _cleaned(value: Any, kind: Any) -> Any:
    if value is None:
        return None
    if _is_json(kind):
        return json.loads(value)
    if pa.types.is_struct(kind):
        # Arrow gives every object the keys of all the others, and a chat template would print them.
        return {each.name: _cleaned(value[each.name], each.type) for each in kind if value[each.name] is not None}
    if pa.types.is_map(kind):
        return {key: _cleaned(member, kind.item_type) for key, member in value}
    if kind.num_fields and isinstance(value, list):
        return [_cleaned(member, kind.value_type) for member in value]
    return value
