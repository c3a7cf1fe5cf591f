"""Kaldi's serialisation of tokens, numbers, vectors and matrices, in binary and text modes."""

import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

import numpy as np

from bwe.errors import BweError
from bwe.util.files import write_atomically

BINARY_MARKER = b"\0B"
_DTYPES = {b"F": "<f4", b"D": "<f8"}
_MAX_TOKEN_BYTES = 1000
_ALL_ROWS = slice(None)


def encode_array(array: np.ndarray) -> bytes:
    """Encode a vector or matrix: in double precision if it is float64, or else in single."""
    type_code = b"D" if array.dtype == np.float64 else b"F"
    sizes = b"".join(struct.pack("<bi", 4, size) for size in array.shape)
    token = type_code + (b"V " if array.ndim == 1 else b"M ")
    return token + sizes + array.astype(_DTYPES[type_code], copy=False).tobytes()


def encode_compressed_matrix(matrix: np.ndarray) -> bytes:
    """Encode a matrix in Kaldi's CM2 format: 16-bit linear quantisation over its range."""
    if not matrix.size:
        return encode_array(matrix)
    min_value, value_range = matrix.min(), np.ptp(matrix) or np.float32(1)
    codes = np.rint((matrix - min_value) * (65535 / value_range)).astype("<u2")
    return b"CM2 " + struct.pack("<ffii", min_value, value_range, *matrix.shape) + codes.tobytes()


def write_array(path: Path, array: np.ndarray) -> None:
    """Write a single-object file, such as mean.vec."""
    with write_atomically(path) as temp_path:
        temp_path.write_bytes(BINARY_MARKER + encode_array(array))


@contextmanager
def open_reader(path: str | Path) -> Iterator[KaldiReader]:
    """Open a single-object file."""
    with Path(path).open("rb") as file:
        yield KaldiReader(file)


class KaldiReader:
    """Reads the object at the current position of `file`, detecting binary or text mode."""

    def __init__(self, file: BufferedReader) -> None:
        self.file = file
        self.is_binary = self.peek(2) == BINARY_MARKER
        file.read(2 * self.is_binary)

    def create_format_error(self) -> BweError:
        return BweError(
            f"{self.file.name}: at byte {self.file.tell()}, is truncated or not in Kaldi's format; "
            "write it again"
        )

    def peek(self, byte_count: int) -> bytes:
        content = self.file.read(byte_count)
        self.file.seek(-len(content), os.SEEK_CUR)
        return content

    def skip_whitespace(self) -> None:
        while self.peek(1).isspace():
            self.file.read(1)

    def read_token(self) -> str:
        """Read a token, and consume the whitespace character after it."""
        self.skip_whitespace()
        tokens = self.peek(_MAX_TOKEN_BYTES).split(None, 1)
        if not tokens or len(tokens[0]) == _MAX_TOKEN_BYTES:
            raise self.create_format_error()
        return self.file.read(len(tokens[0]) + 1).strip().decode(errors="replace")

    def expect_token(self, token: str) -> None:
        if self.read_token() != token:
            raise self.create_format_error()

    def read_number(self, *, is_integer: bool) -> float:
        """Read a number. Binary mode does not store the type, so `is_integer` must specify it."""
        if not self.is_binary:
            try:
                return float(self.read_token())
            except ValueError:
                raise self.create_format_error() from None
        struct_formats = {b"\4": "<i", b"\10": "<q"} if is_integer else {b"\4": "<f", b"\10": "<d"}
        if (size := self.file.read(1)) not in struct_formats:
            raise self.create_format_error()
        return self._read_struct(struct_formats[size])[0]

    def read_array(self, rows: slice = _ALL_ROWS) -> np.ndarray:
        """Read `rows` (by default all) of a vector or matrix."""
        if not self.is_binary:
            return self._read_text_array()[rows]
        token = self.file.read(3)
        if token.startswith(b"CM"):
            return self._read_compressed_matrix(token, rows)
        if token[:1] not in _DTYPES or token[1:] not in (b"V ", b"M "):
            raise self.create_format_error()
        shape = self._read_struct("<xi" if token[1:] == b"V " else "<xixi")
        return self._read_rows(_DTYPES[token[:1]], shape, rows)

    def _read_text_array(self) -> np.ndarray:
        self.skip_whitespace()
        if self.file.read(1) != b"[":
            raise self.create_format_error()
        lines, closing_bracket = [], b""
        while not closing_bracket and (line := self.file.readline()):
            row_text, closing_bracket, remainder = line.partition(b"]")
            self.file.seek(-len(remainder), os.SEEK_CUR)
            lines.append(row_text.decode(errors="replace"))
        if not closing_bracket:
            raise self.create_format_error()
        if not any(map(str.strip, lines)):
            return np.zeros(0)
        try:
            matrix = np.loadtxt(lines, ndmin=2, comments=None)
        except ValueError:
            raise self.create_format_error() from None
        return matrix[0] if len(lines) == 1 else matrix

    def _read_struct(self, struct_format: str) -> tuple[int, ...]:
        try:
            return struct.unpack(struct_format, self.file.read(struct.calcsize(struct_format)))
        except struct.error:
            raise self.create_format_error() from None

    def _read_rows(self, dtype: str, shape: tuple[int, ...], rows: slice = _ALL_ROWS) -> np.ndarray:
        """Read `rows` of a row-major array. An invalid `shape` is rejected before allocation."""
        file, row_bytes = self.file, math.prod(shape[1:]) * np.dtype(dtype).itemsize
        remaining_bytes = os.fstat(file.fileno()).st_size - file.tell()
        if min(shape) < 0 or shape[0] * row_bytes > remaining_bytes or (shape[0] and not row_bytes):
            raise self.create_format_error()
        start, end, _ = rows.indices(shape[0])
        file.seek(start * row_bytes, os.SEEK_CUR)
        output = np.empty((max(end - start, 0), *shape[1:]), dtype)
        file.readinto(output.data)
        return output

    def _read_compressed_matrix(self, token: bytes, rows: slice) -> np.ndarray:
        if token != b"CM " and (token not in (b"CM2", b"CM3") or self.file.read(1) != b" "):
            raise self.create_format_error()
        min_value, value_range, row_count, column_count = self._read_struct("<ffii")

        def dequantise(codes: np.ndarray) -> np.ndarray:
            return min_value + codes * np.float32(value_range / np.iinfo(codes.dtype).max)

        if token != b"CM ":
            dtype = "<u2" if token == b"CM2" else "u1"
            return dequantise(self._read_rows(dtype, (row_count, column_count), rows))
        percentiles = dequantise(self._read_rows("<u2", (column_count, 4)))
        codes = self._read_rows("u1", (column_count, row_count))[:, rows]
        output = np.empty(codes.T.shape, np.float32)
        for column in range(column_count):
            output[:, column] = np.interp(codes[column], (0, 64, 192, 255), percentiles[column])
        return output
