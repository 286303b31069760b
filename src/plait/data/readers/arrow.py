"""Reads Parquet and Arrow files, and turns record batches into plain Python values."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from plait.data.readers.files import DataFile, SourceRow, row_too_large
from plait.data.readers.json_rows import parse_float, parse_json
from plait.errors import Refusal, first_line
from plait.limits import DEPTH, ROW_CHARACTERS

BATCH_ROWS = 256


def read_arrow_file(file: DataFile, is_parquet: bool) -> Iterator[SourceRow]:
    with file.open_binary() as raw:
        file.check_signature(raw)
        size = file.path.stat().st_size
        try:
            if is_parquet:
                # Unbuffered, or buffered ahead, a whole row group is held in memory.
                parquet = pq.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
                batches = parquet.iter_batches(_rows_per_batch(file, parquet.metadata), use_threads=False)
                yield from read_batches(file.name, batches, parquet.metadata.num_rows, file)
                return
            if raw.peek(6).startswith(b"ARROW1"):
                reader = pa.ipc.open_file(raw)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(raw)
            for row in read_batches(file.name, batches, 1):
                yield SourceRow(row.place, row.fields, raw.tell() / size, file=file)
        except pa.ArrowException as error:
            raise Refusal(
                f"{file.name}: this isn't a whole {'Parquet' if is_parquet else 'Arrow'} file ({first_line(error)}). "
                "If it is cut short, copy or download it again; if it is compressed, unpack it."
            ) from None


def _rows_per_batch(file: DataFile, metadata: Any) -> int:
    """Go by the sizes that the file declares, so that large rows are refused before they are decompressed."""
    largest, first = 1, 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        largest = max(largest, group.total_byte_size // max(1, group.num_rows))
        if largest > 2 * ROW_CHARACTERS:
            raise row_too_large(f"{file.name}, {'at or after row' if group.num_rows > 1 else 'row'} {first}")
        first += group.num_rows
    return max(1, min(BATCH_ROWS, ROW_CHARACTERS // largest))


def read_batches(name: str, batches: Iterable[Any], total: int, file: DataFile | None = None) -> Iterator[SourceRow]:
    """Yield the rows of Arrow record batches. `total` is their number, for the progress."""
    number = 0
    for whole in batches:
        if any(_depth(field.type) >= DEPTH for field in whole.schema):
            raise Refusal(f"{name}: its rows are nested more than {DEPTH} levels deep. Flatten them.")
        types = {field.name: field.type for field in whole.schema if _needs_cleaning(field.type)}
        float32_columns = [field.name for field in whole.schema if pa.types.is_float32(field.type)]
        if len(set(whole.schema.names)) < len(whole.schema.names):
            raise Refusal(f"{name}: several columns have the same name. Give each its own.")
        step = max(1, min(BATCH_ROWS, ROW_CHARACTERS * len(whole) // max(1, whole.nbytes)))
        for start in range(0, len(whole), step):
            batch = whole.slice(start, step)
            if batch.nbytes > ROW_CHARACTERS:
                for index in range(len(batch)):
                    if batch.slice(index, 1).nbytes > ROW_CHARACTERS:
                        raise row_too_large(f"{name}, row {number + index + 1}")
            try:
                rows = batch.to_pylist()
                for fields in rows:
                    fields.update({key: _clean(fields[key], kind) for key, kind in types.items()})
                    fields.update({key: _keep_literal(fields[key]) for key in float32_columns})
            except (ValueError, OverflowError, RecursionError) as error:
                span = f"rows {number + 1} to {number + len(batch)}"
                raise Refusal(f"{name}, {span}: a value can't be read ({first_line(error)}). Mend it.") from None
            for fields in rows:
                number += 1
                yield SourceRow(f"{name}, row {number}", fields, min(1.0, number / total), file=file)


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
