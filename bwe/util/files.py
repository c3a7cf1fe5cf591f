"""Text file reading, hashing and atomic writes."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bwe.errors import BweError


def read_text(path: Path) -> str:
    """Return the text of a UTF-8 file, with the byte-order mark removed and newlines normalised."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise BweError(f"{path}:{line_number}: not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise BweError(f"{path}:1: binary or UTF-16 content; save the file as UTF-8 text")
    return text


def read_numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the line number and stripped text of each line that is not blank."""
    text, start, line_number = read_text(path), 0, 0
    while start < len(text):  # Split in 1 MiB blocks: a list of all lines triples the memory use.
        end = text.find("\n", start + (1 << 20)) % (len(text) + 1)
        for line in text[start:end].split("\n"):
            line_number += 1
            if stripped := line.strip():
                yield line_number, stripped
        start = end + 1


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` if the block exits without an exception."""
    if path.is_dir() or path.parent == Path("/dev"):  # A rename would replace the device itself.
        raise BweError(f"{path}: is a directory or a device; specify a regular file")
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield temp_path
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)


def require_not_input(output_path: Path, input_paths: Iterable[Path | None]) -> None:
    """Raise `BweError` if `output_path` is one of `input_paths`, even through a link."""
    if output_path.exists() and any(
        path and path.exists() and output_path.samefile(path) for path in input_paths
    ):
        raise BweError(f"{output_path}: is an input; give the output a new name")


def find_files(directory: Path, pattern: str, max_depth: int = 3) -> list[Path]:
    """Return the sorted matches of `pattern` at the shallowest depth that has any."""
    matches_by_depth = (
        sorted(directory.glob("[!.]*/" * depth + pattern)) for depth in range(max_depth + 1)
    )
    return next(filter(None, matches_by_depth), [])


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """Write `lines` atomically, as UTF-8."""
    with write_atomically(path) as temp_path, temp_path.open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)


def compute_digest(value: Any) -> str:
    """Return a 20-digit hexadecimal SHA-256 prefix of a JSON-serialisable `value`."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_file_digest(path: Path) -> str:
    return compute_sha256(path)[:20]
