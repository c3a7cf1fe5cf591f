"""Kaldi archives: ark files of keyed objects, and the scp tables that index them."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np

from bwe.data.objects import BINARY_MARKER, KaldiReader, encode_array, encode_compressed_matrix
from bwe.data.tables import read_table
from bwe.errors import BweError

_RXFILENAME = re.compile(r"(.*?)(?::(\d+))?(?:\[(\d+:\d+|:)(?:,(\d+:\d+|:))?\])?")


def _parse_range(text: str | None) -> slice:
    """Convert a Kaldi range `first:last`, which includes `last`, to a slice."""
    first, _, last = (text or ":").partition(":")
    return slice(int(first), int(last) + 1) if first else slice(None)


def read_array(rxfilename: str | Path, rows: slice = slice(None)) -> np.ndarray:
    """Read `rows` of a single-object file, or of an scp entry such as `feats.ark:17[3:5]`."""
    match = _RXFILENAME.fullmatch(rxfilename) if isinstance(rxfilename, str) else None
    path, offset, row_range, column_range = (
        match.groups() if match else (rxfilename, None, None, None)
    )
    with open(path, "rb") as file:  # noqa: PTH123  A Path costs as much as the read.
        file.seek(int(offset or 0))
        if row_range:
            array = KaldiReader(file).read_array(_parse_range(row_range))
            return array[..., _parse_range(column_range)][rows]
        return KaldiReader(file).read_array(rows)


def read_ark(path: Path | str) -> Iterator[tuple[str, int, np.ndarray]]:
    """Yield the key, the byte offset (as in an scp) and the array of each entry."""
    with Path(path).open("rb") as file:
        while True:
            key_reader = KaldiReader(file)
            key_reader.skip_whitespace()
            if not key_reader.peek(1):
                return
            yield key_reader.read_token(), file.tell(), KaldiReader(file).read_array()


def _read_scp_and_first_array(scp_path: Path | str) -> tuple[dict[str, str], np.ndarray]:
    if not (table := read_table(scp_path)):
        raise BweError(f"{scp_path}: is empty; extract the embeddings again")
    table = _relocate_ark_paths(Path(scp_path), table)
    return table, read_array(next(iter(table.values())))


def _relocate_ark_paths(scp_path: Path, table: dict[str, str]) -> dict[str, str]:
    """Point `table` at the arks next to `scp_path`, if the scp was copied together with them.

    The arks must share the scp's stem, as xvector.1.ark does with xvector.scp. An scp that was
    filtered or merged into another directory keeps its paths.
    """
    ark_paths = list(map(Path, {rxfilename.rpartition(":")[0] for rxfilename in table.values()}))
    scp_directory = scp_path.resolve().parent
    is_copy = len({path.parent for path in ark_paths}) == 1 and all(
        path.name.partition(".")[0] == scp_path.stem and (scp_directory / path.name).is_file()
        for path in ark_paths
    )
    if not is_copy or ark_paths[0].parent == scp_directory:
        return table
    return {
        key: f"{scp_directory}/{rxfilename.rpartition('/')[2]}" for key, rxfilename in table.items()
    }


def list_ark_paths(scp_path: Path) -> list[Path]:
    """Return the distinct ark files that `read_embeddings` reads for `scp_path`."""
    rxfilenames = _read_scp_and_first_array(scp_path)[0].values()
    return sorted(map(Path, {name.rpartition(":")[0] or name for name in rxfilenames}))


def read_embedding_dim(scp_path: Path) -> int:
    return _read_scp_and_first_array(scp_path)[1].size


def read_embeddings(scp_path: Path | str) -> tuple[list[str], np.ndarray]:
    """Return the keys of an scp, and its embeddings shaped (keys, dim)."""
    table, first_array = _read_scp_and_first_array(scp_path)
    embeddings = np.empty((len(table), first_array.size), first_array.dtype)
    header = (BINARY_MARKER + encode_array(first_array))[: -first_array.nbytes]
    buffer, entry_bytes, open_path = bytearray(header), len(header) + first_array.nbytes, None
    with ExitStack() as stack:
        for rxfilename, row in zip(table.values(), embeddings, strict=True):
            path, _, offset = rxfilename.rpartition(":")
            if offset.isdigit():  # Fast path: the same header as the first entry needs no parsing.
                if path != open_path:
                    stack.close()
                    open_path, fd = path, stack.enter_context(Path(path).open("rb", 0)).fileno()
                byte_count = os.preadv(fd, (buffer, row.data), int(offset))
                if byte_count == entry_bytes and buffer == header:
                    continue
            if (embedding := read_array(rxfilename)).shape != row.shape:
                raise BweError(
                    f"{rxfilename}: is not a vector of dimension {len(row)}, as {scp_path} requires"
                )
            row[:] = embedding
    if not np.isfinite(sums := np.einsum("ij->i", embeddings)).all():
        key = list(table)[np.isfinite(sums).argmin()]
        raise BweError(f"{scp_path}: the embedding of {key!r} contains NaN; extract it again")
    return list(table), embeddings


class ArkWriter:
    """Appends arrays to an ark. `index` holds their scp entries, which point to `final_path`."""

    def __init__(self, file: BinaryIO, final_path: Path) -> None:
        self._file, self._final_path = file, str(final_path.absolute())
        self.index: dict[str, str] = {}

    def write(self, key: str, array: np.ndarray, *, compress: bool = False) -> None:
        self._file.write(f"{key} ".encode())
        self.index[key] = f"{self._final_path}:{self._file.tell()}"
        encode = encode_compressed_matrix if compress else encode_array
        self._file.write(BINARY_MARKER + encode(array))
