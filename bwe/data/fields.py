"""Splitting a line into fields, for whitespace-separated text and for spreadsheet exports."""

import csv
import re

# A quoted key; or a key, then a comma or semicolon, then a quote, a path or text without spaces.
_SPREADSHEET_ROW = re.compile(r""""[^"]*"([\t,; ])|[^\s,;"]*([,;])(?:\S*$| ?["/])""")


def _split_cells(line: str, delimiter: str) -> list[str]:
    try:
        row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # A cell exceeds the csv module's field size limit.
        return [line]
    return [text for cell in row if (text := cell.strip())]


def detect_delimiter(line: str, field_count: int = 0) -> str:
    """Return the tab, semicolon or comma that yields `field_count` fields, or else a space.

    With `field_count` 0, it must yield at least three fields, or as many as whitespace does. A line
    without whitespace is treated as a spreadsheet row, whatever its number of cells.
    """
    token_count = len(line.split())
    for delimiter in "\t;,":
        if delimiter in line:
            cell_count = len(_split_cells(line, delimiter))
            if cell_count in (0, field_count) or (
                not field_count and cell_count >= min(max(token_count, 2), 3)
            ):
                return delimiter
    if token_count > 1:
        return " "
    return max(";,", key=lambda candidate: len(_split_cells(line, candidate)))


def split_fields(line: str, field_count: int = 3) -> list[str]:
    """Split `line` at the delimiter from `detect_delimiter`, and drop empty cells."""
    delimiter = detect_delimiter(line, field_count)
    if delimiter != " ":
        return _split_cells(line, delimiter)
    if '"' in line and field_count in (0, len(cells := _split_cells(line.replace("\t", " "), " "))):
        return cells
    return line.split()


def split_key(line: str) -> list[str]:
    """Return `[key, value]`, or a shorter list if `line` lacks either."""
    if not (match := _SPREADSHEET_ROW.match(line)):
        return line.split(None, 1)
    cells = _split_cells(line, match[1] or match[2])
    return [cells[0], " ".join(cells[1:])] if cells[1:] else cells
