"""Kaldi text tables, with one `<key> <value>` entry per line."""

import re
from collections.abc import Mapping
from itertools import islice
from pathlib import Path

from bwe.data.fields import split_fields, split_key
from bwe.errors import BweError
from bwe.util.files import read_numbered_lines, read_text, write_lines

_SIMPLE_TABLE = re.compile(r"(?:[!#-+\--:<-~]++ [!#-+\--:<-~]++\n)*+")  # ASCII except ,;"
_HEADER_WORD = re.compile(
    r"(?:utt|utterance|rec|reco|recording|seg|segment|clip|call|file|wav|audio|path|key|name|id"
    r"|spk|speaker|person|client|label|model|session|gender|sex|lang|language|text|transcript"
    r"|start|begin|end|time|dur|duration){1,3}s?",
    re.IGNORECASE,
)


def has_header_row(text: str) -> bool:
    """Return whether the first line of `text` consists of column names, as in `utt_id,speaker`.

    It does not if it is the only line, or if its last field also ends another line.
    """
    first_line, _, other_lines = text.lstrip().partition("\n")
    words = re.findall(r'[^\s,;"#<>_-]+', first_line)
    if len(words) < 2 or not all(map(_HEADER_WORD.fullmatch, words)) or not other_lines.strip():
        return False
    last_field = re.split(r"[\s,;]", first_line.rstrip(" \t,;"))[-1]
    return not re.search(rf"[\s,;]{re.escape(last_field)}[ \t,;]*$", other_lines, re.MULTILINE)


def _split_table_line(line: str, field_count: int) -> list[str]:
    """Split into `field_count` fields, or with 0 into key and value. Ids cannot contain spaces."""
    tokens = line.split(None, -1 if field_count else 1)
    if not ("," in line or ";" in line or '"' in line):
        return tokens
    cells = split_fields(line, field_count) if field_count else split_key(line)
    return tokens if any(len(cell.split()) > 1 for cell in cells[: field_count or 1]) else cells


def _parse_simple_table(text: str) -> dict[str, str]:
    """Fast path: two tokens per line and no duplicate keys. Otherwise return an empty dict."""
    if not _SIMPLE_TABLE.fullmatch(text):
        return {}
    tokens = text.split()
    pairs = dict(zip(tokens[::2], tokens[1::2], strict=True))
    return pairs if 2 * len(pairs) == len(tokens) else {}


def read_table(path: Path | str, line_format: str | None = None) -> dict[str, str]:
    """Read a table, sorted or not, with or without a header row.

    A `line_format` such as '<utterance> <speaker>' sets the required number of fields.
    """
    path = Path(path)
    field_count = len(line_format.split()) if line_format else 0
    has_header = has_header_row(text := read_text(path))
    if field_count in (0, 2) and not has_header and (pairs := _parse_simple_table(text)):
        return pairs
    table: dict[str, str] = {}
    for line_number, line in islice(read_numbered_lines(path), has_header, None):
        if len(fields := _split_table_line(line, field_count)) != (field_count or 2):
            if not fields:  # An empty spreadsheet row.
                continue
            raise BweError(
                f"{path}:{line_number}: expected {field_count or 'at least 2'} fields, "
                f"found {len(fields)}; write the line as '{line_format or '<key> <value>'}', "
                "with spaces between"
            )
        value = fields[1] if field_count <= 2 else " ".join(fields[1:])
        if table.setdefault(fields[0], value) != value:
            raise BweError(
                f"{path}:{line_number}: {fields[0]!r} is also on line "
                f"{find_line_number(path, fields[0])}, with another value; "
                "delete one line or give it its own id"
            )
    return table


def find_line_number(path: Path, key: str) -> int:
    """Return the number of the first line with `key` (or else 1), for an error message."""
    key_pattern = re.compile(rf"""[,;\s]*"?\s*{re.escape(key)}(?:[\s,;"]|$)""")
    lines = read_numbered_lines(path)
    return next((line_number for line_number, line in lines if key_pattern.match(line)), 1)


def locate_key(path: Path, key: str) -> str:
    """Return the `file:line` of `key`."""
    return f"{path}:{find_line_number(path, key)}"


def write_table(path: Path | str, table: Mapping[str, object]) -> None:
    """Write a table sorted by key, in Kaldi's order: code points sort as their UTF-8 bytes do."""
    try:
        write_lines(Path(path), (f"{key} {table[key]}" for key in sorted(table)))
    except UnicodeEncodeError as error:
        raise BweError(
            f"{path}: cannot store {error.object.strip()!a}, which is not UTF-8; "
            "rename that file or directory"
        ) from None
