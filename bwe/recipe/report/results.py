"""Computes the rows of the result tables from stored scores, and reads and writes them as TSV."""

import csv
import json
from pathlib import Path
from typing import Any

import numpy as np

from bwe.data import read_table
from bwe.metrics import compute_interval
from bwe.metrics.detection import REPLICATE_COUNT, summarise_interval
from bwe.util.files import write_lines

type Row = dict[str, Any]
MISSING = "NA"


def compute_eer_difference(column: str, row: Row, reference: Row) -> Row:
    """Return the EER of `row` minus that of `reference`, with a paired bootstrap interval."""
    replicates = np.subtract(row["eer_replicates"], reference["eer_replicates"])
    difference = row["eer"] - reference["eer"]
    return build_interval_cells(column, difference, replicates, row.get("eer_margin", 0))


def compare_with_baselines(method: Row, up: Row, org: Row | None) -> Row:
    """Compare `method` with UP, and with Org if that was scored on the same trials.

    The gap closed is (UP − method) / (UP − Org), in percent. It is omitted unless UP is worse than
    Org in at least 97.5% of the bootstrap replicates, since its interval is otherwise meaningless.
    """
    cells = compute_eer_difference("vs_up", method, up)
    if not org:
        return cells
    m, u, o = (np.array(row["eer_replicates"]) for row in (method, up, org))
    if compute_interval(u - o)[0] > 0 and up["eer"] > org["eer"]:
        gap_closed = 100 * (up["eer"] - method["eer"]) / (up["eer"] - org["eer"])
        replicates = 100 * (u - m)[u > o] / (u - o)[u > o]
        margin = 100 * method.get("eer_margin", 0) / (up["eer"] - org["eer"])
        cells |= build_interval_cells("gap_closed", gap_closed, replicates, margin)
    return cells


def build_interval_cells(
    column: str, value: float, replicates: np.ndarray, margin: float = 0
) -> Row:
    """Return the cells `column`, `column`_low and `column`_high; see `summarise_interval`."""
    return {column: value} | summarise_interval(column, replicates, margin)


def build_paired_cells(**differences: np.ndarray) -> Row:
    """Return `build_interval_cells` of each 1-D array: an estimate, followed by its replicates.

    An empty interval is omitted.
    """
    row: Row = {}
    for name, values in differences.items():
        cells = build_interval_cells(name, values[0], values[1:])
        row |= cells if cells[f"{name}_low"] < cells[f"{name}_high"] else {name: values[0]}
    return row


def compute_relative_reduction(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return the element-wise relative reduction of an error rate, in percent."""
    return 100 * (1 - after / before.clip(1e-9))


def compute_bootstrap_mean(column: str, values: dict[str, float], utt2spk: dict[str, str]) -> Row:
    """Return the mean of the per-utterance `values`, with a bootstrap interval over speakers."""
    if not values:
        return {}
    speaker_indices = np.unique([utt2spk[utt] for utt in values], return_inverse=True)[1]
    sums, counts = np.bincount(speaker_indices, list(values.values())), np.bincount(speaker_indices)
    if len(sums) == 1:  # One speaker gives no interval.
        return dict.fromkeys(list_interval_columns(column), MISSING) | {column: sums[0] / counts[0]}
    resamples = np.random.default_rng(0).integers(len(sums), size=(REPLICATE_COUNT, len(sums)))
    replicates = sums[resamples].sum(1) / counts[resamples].sum(1)
    return build_interval_cells(column, sums.sum() / counts.sum(), replicates)


def read_clip_values(path: Path, measure: str) -> dict[str, float]:
    """Return `measure` by utterance from a table of JSON objects, omitting null values."""
    values = {utt: json.loads(text)[measure] for utt, text in read_table(path).items()}
    return {utt: value for utt, value in values.items() if value is not None}


def list_interval_columns(*names: str) -> list[str]:
    return [name + suffix for name in names for suffix in ("", "_low", "_high")]


def write_tsv(path: Path, columns: list[str], rows: list[Row]) -> None:
    """Write a header and `rows`. Cells are unquoted: none contains a tab or a newline."""

    def format_cell(value: object) -> str:
        return f"{value:.4f}" if isinstance(value, float) else str(value)

    lines = ["\t".join(format_cell(row.get(column, MISSING)) for column in columns) for row in rows]
    write_lines(path, ["\t".join(columns), *lines])


def read_tsv(path: Path) -> list[Row]:
    """Read a `write_tsv` file. Missing cells are omitted, and numbers are parsed as floats."""

    def parse_cell(column: str, text: str) -> object:
        is_number = column != "extractor" and text.lstrip("-").replace(".", "", 1).isdigit()
        return float(text) if is_number else text

    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    return [
        {c: parse_cell(c, text) for c, text in row.items() if text != MISSING or c == "extractor"}
        for row in rows
    ]


def format_interval(row: Row, name: str, format_spec: str = ".2f") -> str:
    """Return a value with its interval, such as `9.10 (7.50, 11.00)`, or "" if it is missing."""
    if name not in row:
        return ""
    if f"{name}_low" not in row:
        return format(row[name], format_spec)
    value, low, high = (format(row[column], format_spec) for column in list_interval_columns(name))
    return f"{value} ({low}, {high})"
