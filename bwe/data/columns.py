"""Large delimited text files, stored in Arrow: a Python string per cell would take gigabytes."""

from collections.abc import Callable, Iterator
from functools import reduce
from itertools import batched, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from bwe.data.fields import detect_delimiter, split_fields
from bwe.data.layout import find_header_row, is_header
from bwe.errors import BweError
from bwe.util.files import read_numbered_lines, write_atomically

_BATCH_ROWS = 100_000
_MAX_TITLE_ROWS = 10
type FieldJoiner = Callable[[list[str], str], list[str]]
"""Takes a row's fields and `file:line`, and rejoins the fields of any name that contains spaces."""


class ColumnTable:
    """The string columns of a delimited text file. `locate_row` maps a row index to `file:line`.

    `header` is empty if the file has none. `line_format` is the format that error messages suggest.
    """

    def __init__(
        self, path: Path, line_format: str, join_fields: FieldJoiner | None = None
    ) -> None:
        self.path, self.line_format, self._join_fields = path, line_format, join_fields
        self.header: list[str] = []
        self.delimiter, self._skipped_row_count = " ", 0
        table = None if join_fields else self._read_regular_table()
        self.columns: list[pa.ChunkedArray] = (table or self._read_irregular_table()).columns

    def get_first_rows(self, count: int) -> list[tuple[str, ...]]:
        return list(zip(*(column[:count].to_pylist() for column in self.columns), strict=True))

    def locate_row(self, row: int) -> str:
        return f"{self.path}:{self._find_line_number(row)}"

    def _find_line_number(self, row: int) -> int:
        return next(islice(self._iterate_rows(), row + self._skipped_row_count, None))[0]

    def _read_regular_table(self) -> pa.Table | None:
        """Fast path: no quotes, and one delimiter character throughout. Otherwise return None."""
        content = self.path.read_bytes()
        first_text = content[: 1 << 16].decode(errors="replace")
        first_line = first_text.partition("\n")[0].partition("\r")[0]
        self.delimiter = detect_delimiter(first_line)
        if self.delimiter not in first_line:
            return None
        if any(byte in content for byte in b'"\0\t ' if chr(byte) != self.delimiter):
            return None
        schema = _build_schema(first_line.count(self.delimiter) + 1)
        try:
            table = arrow_csv.read_csv(
                pa.BufferReader(content),
                arrow_csv.ReadOptions(column_names=schema.names, use_threads=False),
                arrow_csv.ParseOptions(delimiter=self.delimiter),
                arrow_csv.ConvertOptions(
                    column_types=schema,
                    null_values=[""],
                    strings_can_be_null=True,
                    check_utf8=not content.isascii(),
                ),
            )
        except pa.ArrowInvalid:
            return None
        first_rows = [[cell or "" for cell in row.values()] for row in table[:2].to_pylist()]
        header = first_rows[0] if first_rows and is_header(*first_rows) else []
        table = table.slice(bool(header))
        if any(column.null_count for column in table):  # Empty cells require a header.
            is_blank = reduce(pc.and_, (column.is_null() for column in table))
            if not header or self.delimiter == " " or pc.any(is_blank).as_py():
                return None
            table = pa.table([column.fill_null("") for column in table], schema)
        self.header, self._skipped_row_count = header, int(bool(header))
        return table

    def _read_irregular_table(self) -> pa.Table:
        first_rows = [fields for _, fields in islice(self._iterate_rows(), _MAX_TITLE_ROWS + 2)]
        if (header_index := find_header_row(first_rows)) is not None:
            self.header = first_rows[header_index]
            self._skipped_row_count = header_index + 1
            first_rows = first_rows[header_index + 1 :]
        if not first_rows:
            raise BweError(f"{self.path}: is empty; write lines such as '{self.line_format}'")
        first_line_number, lines = self._find_line_number(0), read_numbered_lines(self.path)
        first_line = next(text for line_number, text in lines if line_number == first_line_number)
        self.delimiter = detect_delimiter(first_line)
        if 0 < len(self.header) == len(first_rows[0]) - 1:  # pandas and R omit the index's name.
            self.header.insert(0, "")
        column_count = len(self.header or first_rows[0])
        rows, batches = islice(self._iterate_rows(column_count), self._skipped_row_count, None), []
        for batch in batched(rows, _BATCH_ROWS, strict=False):
            for line_number, fields in batch:
                if len(fields) != column_count:
                    raise BweError(
                        f"{self.path}:{line_number}: has {len(fields)} field(s), but the first "
                        f"line has {column_count}; use one format on every line, "
                        f"such as '{self.line_format}'"
                    )
            columns = zip(*(fields for _, fields in batch), strict=True)
            batches.append(pa.record_batch(list(columns), _build_schema(column_count)))
        return pa.Table.from_batches(batches)

    def _iterate_rows(self, column_count: int = 0) -> Iterator[tuple[int, list[str]]]:
        rows = (
            (line_number, split_fields(text, column_count))
            for line_number, text in read_numbered_lines(self.path)
        )
        if join_fields := self._join_fields:
            rows = (
                (line_number, join_fields(fields, f"{self.path}:{line_number}"))
                for line_number, fields in rows
            )
        return (row for row in rows if row[1])


def _build_schema(column_count: int) -> pa.Schema:
    return pa.schema((str(column), pa.string()) for column in range(column_count))


def encode_column(column: pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    """Return the distinct values, in order of appearance, and each row's index into them."""
    encoded = column.dictionary_encode().combine_chunks()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def write_columns(path: Path, *columns: pa.Array) -> None:
    """Write `columns` atomically, separated by spaces."""
    with write_atomically(path) as temp_path, temp_path.open("wb") as file:
        for start in range(0, len(columns[0]), _BATCH_ROWS):
            *fields, last_field = (c.slice(start, _BATCH_ROWS).cast(pa.string()) for c in columns)
            lines = pc.binary_join_element_wise(
                *fields, pc.binary_join_element_wise(last_field, "\n", ""), " "
            )
            file.write(lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()])
