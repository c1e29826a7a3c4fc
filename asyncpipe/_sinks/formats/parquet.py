"""Parquet files. A block is an Arrow table, and the layout is the schema so far."""

import functools
import json
import os
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from asyncpipe import _checks as checks
from asyncpipe._codec.codec import Buffer
from asyncpipe._engine.runs import AnyRun, as_rows
from asyncpipe._formats.base import Format
from asyncpipe._formats.parquet import Parquet
from asyncpipe._sinks.formats.arrow import Converter, Rule
from asyncpipe._sinks.formats.base import MAX_RECORD_BYTES, Block, FileWriter, OutputFormat, Unwritable

_COMPRESSIONS = (None, "snappy", "zstd", "gzip", "brotli", "lz4")
_ROW_GROUP_BYTES = 16 << 20  # In memory.
_SAMPLE_BYTES = 1 << 19
_ROW_GROUP_BLOCKS = 1024  # The tiny blocks of a slow job are joined once there are so many.
_EXTREME_FIELDS = b"extreme_fields"  # The key of a layout's metadata. See `Converter`.


class ParquetOutput(OutputFormat):
    """The immutable format of `write_parquet`."""

    name = "write_parquet"
    extension = ".parquet"
    takes_columns = True
    block_bytes = 2 << 20

    def __init__(self, compression: Any, schema: Any) -> None:
        self._compression = checks.choice("compression", compression, _COMPRESSIONS)
        if schema is not None and not isinstance(schema, pa.Schema):
            raise TypeError(f"schema must be a pyarrow.Schema or None, not {type(schema).__name__}")
        if schema is not None:
            if not schema.names or len(set(schema.names)) < len(schema.names):
                raise ValueError("schema must have at least one column, and each only once")
            try:
                pq.ParquetWriter(pa.MockOutputStream(), schema).close()
            except pa.ArrowException as error:
                raise ValueError(f"Parquet cannot hold schema: {error}") from None
            schema = pa.schema(map(_with_wide_indices, schema), schema.metadata)
        self._schema = schema

    def encode(self, elements: AnyRun, layout: bytes, *, is_settled: bool) -> Block:
        target, extreme_fields = _parse(layout)
        rule = Rule.DECLARED if self._schema is not None else Rule.KEEP if is_settled and layout else Rule.WIDEN
        converter = Converter(rule, extreme_fields)
        columns = None
        if not isinstance(elements, list) and len((run := elements.merged()).tables) == 1:
            columns = run.tables[0].named_columns(run.index)
        array = converter.rows(as_rows(elements), target) if columns is None else converter.struct(columns, target, ())
        schema = self._schema or pa.schema(array.type)
        table = pa.Table.from_arrays(array.flatten(), schema=schema)
        if array.type != target or converter.extreme_fields != extreme_fields:
            layout = _layout(schema, converter.extreme_fields)
        return Block(table, table.nbytes + table.num_rows // 8, layout)

    def open(self, path: Path) -> FileWriter:
        return _ParquetWriter(path, self._compression)

    def reader(self) -> tuple[Format, str | None]:
        return Parquet(None, MAX_RECORD_BYTES), None

    def resumed_layout(self, layout: bytes) -> bytes:
        return layout if self._schema is None else _layout(self._schema, frozenset())

    def dump(self, block: Block) -> Buffer:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, block.data.schema) as writer:
            writer.write_table(block.data)
        return memoryview(sink.getvalue()).cast("B")

    def load(self, data: Buffer, layout: bytes) -> Block:
        table = pa.ipc.open_stream(pa.py_buffer(data)).read_all()
        schema = self._schema or pa.schema(_parse(layout)[0])
        try:
            fitted = _conformed(table, schema) if self._schema is None else _converted(table, schema)
            return Block(fitted, table.nbytes, layout)
        except (pa.ArrowException, ValueError, Unwritable) as error:
            raise ValueError(f"the rows that this job has committed do not fit schema=: {error}") from None


def _with_wide_indices(field: Any) -> Any:
    """A row group joins its blocks' dictionaries. If that outgrew the indices, pyarrow could not read the file."""
    kind = field.type
    if pa.types.is_dictionary(kind) and kind.index_type.bit_width < 32:
        return field.with_type(pa.dictionary(pa.int32(), kind.value_type, kind.ordered))
    if pa.types.is_struct(kind):
        return field.with_type(pa.struct(list(map(_with_wide_indices, kind))))
    if pa.types.is_map(kind):
        key, item = map(_with_wide_indices, (kind.key_field, kind.item_field))
        return field.with_type(pa.map_(key, item, kind.keys_sorted))
    if pa.types.is_large_list(kind):
        return field.with_type(pa.large_list(_with_wide_indices(kind.value_field)))
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return field.with_type(pa.list_(_with_wide_indices(kind.value_field), getattr(kind, "list_size", -1)))
    return field


def _layout(schema: Any, extreme_fields: frozenset[str]) -> bytes:
    return bytes(schema.with_metadata({_EXTREME_FIELDS: json.dumps(sorted(extreme_fields))}).serialize())


@functools.lru_cache(8)
def _parse(layout: bytes) -> tuple[Any, frozenset[str]]:
    """The type of a row, and the `extreme_fields` of a `Converter`."""
    if not layout:
        return pa.null(), frozenset()
    schema = pa.ipc.read_schema(pa.py_buffer(layout))
    return pa.struct(schema), frozenset(json.loads(schema.metadata[_EXTREME_FIELDS]))


def _conformed(table: Any, schema: Any) -> Any:
    """`table` with a wider schema."""
    if table.schema == schema:
        return table.replace_schema_metadata(schema.metadata)
    if dropped := set(table.schema.names).difference(schema.names):
        raise ValueError(f'it lacks their field "{min(dropped)}"')
    names = table.schema.names
    columns = [table[field.name] if field.name in names else pa.nulls(len(table)) for field in schema]
    return pa.table(columns, names=schema.names).cast(schema)


def _converted(table: Any, schema: Any) -> Any:
    """`table` with the user's schema, under the rules for new rows. A cast would drop fields and cut times."""
    converter = Converter(Rule.DECLARED, frozenset())
    for field in schema:
        if (index := table.schema.get_field_index(field.name)) >= 0 and table.field(index).type != field.type:
            column = converter.array(table[index].to_pylist(), field.type, (field.name,))
            table = table.set_column(index, field.name, column)
    return _conformed(table, schema)


def _repeating_leaves(table: Any) -> list[str]:
    """The paths of the columns that a dictionary makes smaller, by a trial. On others it would waste half the time."""
    sample = table.slice(0, 1 + len(table) * _SAMPLE_BYTES // max(table.nbytes, 1))
    trials = []
    for use_dictionary in True, False:
        footers: list[Any] = []
        options = {"compression": "none", "use_dictionary": use_dictionary, "metadata_collector": footers}
        pq.write_table(sample, pa.MockOutputStream(), **options)
        group = footers[0].row_group(0)
        trials.append(list(map(group.column, range(group.num_columns))))
    pairs = zip(*trials, strict=True)
    return [plain.path_in_schema for coded, plain in pairs if coded.total_compressed_size < plain.total_compressed_size]


class _ParquetWriter:
    """The `FileWriter` of Parquet. If a block has a wider schema, the row groups so far are written again with that."""

    def __init__(self, path: Path, compression: str | None) -> None:
        self._path = path
        self._compression = compression
        self._writer: Any = None
        self._file: Any = None
        self._tables: list[Any] = []  # Of the next row group.
        self._bytes = 0

    def add(self, block: Block) -> None:
        schema = block.data.schema
        if self._tables and self._tables[0].schema != schema:
            self._tables = [_conformed(table, schema) for table in self._tables]
        self._tables.append(block.data)
        self._bytes += block.size
        if self._bytes >= _ROW_GROUP_BYTES:
            self._write_group()
        elif len(self._tables) >= _ROW_GROUP_BLOCKS:
            self._tables = [pa.concat_tables(self._tables).combine_chunks()]

    def finish(self) -> None:
        if self._tables:
            self._write_group()
        self._writer.close()
        self._file.close()

    def close(self) -> None:
        self._tables = []
        if self._file is not None:
            with self._file:
                if self._writer is not None:
                    self._writer.close()

    def _write_group(self) -> None:
        table = pa.concat_tables(self._tables)
        self._tables = []
        self._bytes = 0
        if self._writer is None:
            self._begin(table)
        elif self._writer.schema != table.schema:
            self._widen(table)
        self._writer.write_table(table, row_group_size=len(table))

    def _begin(self, table: Any) -> None:
        self._file = pa.OSFile(os.fsencode(self._path), "wb")
        self._writer = pq.ParquetWriter(
            self._file, table.schema, compression=self._compression or "none", use_dictionary=_repeating_leaves(table)
        )

    def _widen(self, wider: Any) -> None:
        self._writer.close()
        self._file.close()
        narrow = self._path.replace(self._path.with_suffix(".narrow"))
        self._begin(wider)
        with pq.ParquetFile(narrow) as earlier:
            for group in range(earlier.num_row_groups):
                table = _conformed(earlier.read_row_group(group, use_threads=False), wider.schema)
                self._writer.write_table(table, row_group_size=len(table))
        narrow.unlink()
