"""Trial lists and score files, in the formats of Kaldi and other toolkits."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bwe.data.columns import ColumnTable, FieldJoiner, encode_column, write_columns
from bwe.data.layout import LABELS, ColumnIndices, find_columns, parse_float
from bwe.errors import BweError, add_error_context

_TRIAL_LINE_FORMAT = "<enrol> <test> <target|nontarget>"
_SAMPLE_ROW_COUNT = 100
_SUFFIX = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,4}(?=(:b)?$)")
type _EncodedColumn = tuple[list[str], np.ndarray]


@dataclass(frozen=True)
class Trials:
    """Enrolment-test pairs and their labels.

    `sides` is shaped (2, trials), and holds the indices into `ids` of the enrolment and test sides.
    `is_target` is boolean, shaped (trials,).
    """

    ids: list[str]
    sides: np.ndarray
    is_target: np.ndarray

    @classmethod
    def from_pairs(cls, enrol: Sequence[str], test: Sequence[str], is_target: Any) -> Trials:
        sides = (encode_column(pa.chunked_array([side], pa.string())) for side in (enrol, test))
        return cls(*_merge_ids(*sides), np.asarray(is_target, bool))

    @cached_property
    def enrol(self) -> list[str]:
        return np.array(self.ids, object)[self.sides[0]].tolist()

    @cached_property
    def test(self) -> list[str]:
        return np.array(self.ids, object)[self.sides[1]].tolist()

    def format_pair(self, row: int) -> str:
        return " ".join(self.ids[index] for index in self.sides[:, row])

    def select_rows(self, mask: np.ndarray) -> Trials:
        """Return the trials that `mask`, shaped (trials,), selects. Unused ids are dropped."""
        used_indices, sides = np.unique(self.sides[:, mask], return_inverse=True)
        ids = [self.ids[index] for index in used_indices]
        return Trials(ids, sides.reshape(2, -1), self.is_target[mask])

    def write(self, path: Path) -> None:
        """Write the trials in Kaldi's format."""
        labels = pa.array(["nontarget", "target"]).take(self.is_target.astype(np.int8))
        self._write_pairs(path, labels)

    def write_scores(self, path: Path, scores: np.ndarray) -> None:
        """Write each pair with its score, rounded to six decimals. `scores` is shaped (trials,)."""
        self._write_pairs(path, pa.array(scores.round(6)))

    def _write_pairs(self, path: Path, values: pa.Array) -> None:
        names = pa.array(self.ids)
        write_columns(path, *(pa.DictionaryArray.from_arrays(s, names) for s in self.sides), values)

    def require_both_classes(self, path: Path) -> Trials:
        """Raise `BweError` unless there are both target and non-target trials."""
        if self.is_target.all() or not self.is_target.any():
            missing_class = "non-target" if self.is_target.any() else "target"
            raise BweError(
                f"{path}: has no {missing_class} trial; an EER needs target and non-target trials"
            )
        return self

    def require_consistent_labels(self, locate_row: Callable[[int], str]) -> Trials:
        """Reject a pair that has both labels. `locate_row` maps a row index to `file:line`.

        Pairs are unordered, except those of two numeric ids, which each side may reuse.
        """
        is_numeric = np.array([name.isdecimal() for name in self.ids])[self.sides].all(axis=0)
        enrol, test = self.sides
        is_swapped = (enrol > test) & ~is_numeric
        keys = _compute_pair_keys(np.where(is_swapped, self.sides[::-1], self.sides), len(self.ids))
        is_target_pair = np.asarray(pc.is_in(keys, pa.array(keys[self.is_target])))
        if (conflicts := is_target_pair & ~self.is_target).any():
            row = int(conflicts.argmax())
            target_row = int(((keys == keys[row]) & self.is_target).argmax())
            raise BweError(
                f"{locate_row(row)}: '{self.format_pair(row)}' is a non-target, and a target at "
                f"{locate_row(target_row)}; delete the wrong line"
            )
        return self


def _compute_pair_keys(sides: np.ndarray, id_count: int) -> np.ndarray:
    return sides[0].astype(np.int64) * id_count + sides[1]


def _find_id_indices(column: _EncodedColumn, ids: list[str]) -> np.ndarray:
    """Return the index in `ids` of each row of `column`, or -1 if it is absent."""
    indices = {name: index for index, name in enumerate(ids)}
    return np.array([indices.get(name, -1) for name in column[0]], np.int32)[column[1]]


def _merge_ids(enrol: _EncodedColumn, test: _EncodedColumn) -> tuple[list[str], np.ndarray]:
    ids = sorted({*enrol[0], *test[0]})
    return ids, np.stack([_find_id_indices(enrol, ids), _find_id_indices(test, ids)])


def _find_columns(
    table: ColumnTable, required_type: str, ids: Collection[str] = ()
) -> ColumnIndices | None:
    first_rows = table.get_first_rows(_SAMPLE_ROW_COUNT)
    with add_error_context(table.path):
        return find_columns(table.header, first_rows, required_type, ids)


def _require_columns(
    table: ColumnTable, required_type: str, ids: Collection[str] = ()
) -> ColumnIndices:
    """Find the columns. Three that match no layout default to Kaldi's, so errors name the cell."""
    if column_indices := _find_columns(table, required_type, ids):
        return column_indices
    if (column_count := len(table.columns)) == 3:
        return {"enrol": 0, "test": 1, required_type: 2}
    cause = f"expected 3 fields, found {column_count}"
    if column_count > 3:
        cause = f"cannot identify the {required_type} column among {column_count} fields"
    raise BweError(f"{table.locate_row(0)}: {cause}; write the line as '{table.line_format}'")


def _parse_names(
    table: ColumnTable, column_indices: ColumnIndices
) -> tuple[_EncodedColumn, _EncodedColumn]:
    """Return the enrolment and test names. Side b of a NIST call is named `<segment>:b`."""
    enrol, test = table.columns[column_indices["enrol"]], table.columns[column_indices["test"]]
    if "side" in column_indices:
        side = pc.utf8_lower(table.columns[column_indices["side"]])
        test = pc.if_else(pc.equal(side, "a"), test, pc.binary_join_element_wise(test, side, ":"))
    names = encode_column(enrol), encode_column(test)
    for distinct_names, codes in names:
        if "" in distinct_names:
            row = int((codes == distinct_names.index("")).argmax())
            raise BweError(f"{table.locate_row(row)}: a name of the pair is empty; fill it in")
    return names


def _parse_labels(table: ColumnTable, column: int) -> np.ndarray:
    values, codes = encode_column(table.columns[column])
    for code, value in enumerate(values):
        if value.lower() not in LABELS:
            raise BweError(
                f"{table.locate_row(int((codes == code).argmax()))}: {value!r} is not a label; "
                "write target or nontarget (or 1 or 0), in the same column on every line"
            )
    return np.array([LABELS[value.lower()] for value in values])[codes]


def _parse_labelled_trials(
    table: ColumnTable,
    resolve_names: Callable[[_EncodedColumn], _EncodedColumn] = lambda side: side,
) -> Trials:
    column_indices = _require_columns(table, "label")
    ids, sides = _merge_ids(*map(resolve_names, _parse_names(table, column_indices)))
    trials = Trials(ids, sides, _parse_labels(table, column_indices["label"]))
    return trials.require_consistent_labels(table.locate_row).require_both_classes(table.path)


def read_trials(path: Path | str) -> Trials:
    """Read pairs and their labels, in any layout of `bwe.data.layout`."""
    return _parse_labelled_trials(ColumnTable(Path(path), _TRIAL_LINE_FORMAT))


def read_resolved_trials(
    path: Path,
    resolve_name: Callable[[str], str | None],
    join_fields: FieldJoiner,
    unknown_name_message: str,
) -> Trials:
    """Read trials, mapping each name to an id with `resolve_name`.

    A name that does not resolve raises `BweError` with `unknown_name_message`.
    """
    table = ColumnTable(path, "<1|0> <enrol path> <test path>", join_fields)

    def resolve_names(side: _EncodedColumn) -> _EncodedColumn:
        names, codes = side
        ids = [resolve_name(name) or "" for name in names]
        if "" in ids:
            code = ids.index("")
            location = table.locate_row(int((codes == code).argmax()))
            raise BweError(f"{location}: {names[code]!r} {unknown_name_message}")
        return ids, codes

    return _parse_labelled_trials(table, resolve_names)


def read_pairs(path: Path | str) -> Trials:
    """Read trials with optional labels. Without labels, `is_target` is all false."""
    table = ColumnTable(Path(path), _TRIAL_LINE_FORMAT)
    column_indices = None if _find_columns(table, "label") else _find_columns(table, "test")
    if not column_indices or "score" in column_indices:
        return _parse_labelled_trials(table)
    ids, sides = _merge_ids(*_parse_names(table, column_indices))
    return Trials(ids, sides, np.zeros(sides.shape[1], bool))


def read_scores(path: Path | str, trials: Trials) -> np.ndarray:
    """Return the scores of `trials`, shaped (trials,), matched by enrolment and test id.

    If the file has labels, they must agree with `trials`.
    """
    table = ColumnTable(Path(path), "<enrol> <test> <score>")
    column_indices = _require_columns(table, "score", set(trials.ids))
    scores = _parse_scores(table, column_indices["score"])
    sides = np.stack(
        [_match_id_indices(side, trials.ids) for side in _parse_names(table, column_indices)]
    )
    if np.array_equal(sides, trials.sides):
        rows = np.arange(len(scores))
    else:
        rows = _find_score_rows(trials, table, sides, scores)
    if "label" in column_indices and trials.is_target.any():
        mismatches = _parse_labels(table, column_indices["label"])[rows] != trials.is_target
        if mismatches.any():
            trial = int(mismatches.argmax())
            raise BweError(
                f"{table.locate_row(rows[trial])}: '{trials.format_pair(trial)}' has the opposite "
                "label in the trial list; correct the wrong one"
            )
    return scores[rows]


def _parse_scores(table: ColumnTable, column: int) -> np.ndarray:
    values = table.columns[column]
    try:
        scores = values.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        has_decimal_points = pc.any(pc.match_substring(values, ".")).as_py()
        is_decimal_comma = table.delimiter in ";\t" and not has_decimal_points  # European locales.
        normalised = pc.replace_substring(values, ",", ".") if is_decimal_comma else values
        scores = np.array(
            [parse_float(value) for chunk in normalised.chunks for value in chunk.to_pylist()]
        )
    if np.isnan(scores).any():
        row = int(np.isnan(scores).argmax())
        raise BweError(
            f"{table.locate_row(row)}: {values[row].as_py()!r} is not a score; "
            "write a number such as -3.21, with a decimal point and no other separator"
        )
    return scores


def _match_id_indices(column: _EncodedColumn, ids: list[str]) -> np.ndarray:
    """Apply `_find_id_indices` after Unicode normalisation.

    If no name matches, retry without file suffixes, which SpeechBrain drops.
    """
    names, ids = (
        [unicodedata.normalize("NFC", name) for name in sequence] for sequence in (column[0], ids)
    )
    indices = _find_id_indices((names, column[1]), ids)
    if (indices >= 0).any():
        return indices
    stems = [_SUFFIX.sub("", name) for name in ids]
    counts = Counter(stems)
    unique_stems = [stem if counts[stem] == 1 else "" for stem in stems]
    return _find_id_indices(([_SUFFIX.sub("", name) for name in names], column[1]), unique_stems)


def _find_score_rows(
    trials: Trials, table: ColumnTable, sides: np.ndarray, scores: np.ndarray
) -> np.ndarray:
    """Return the row index of each trial in a score file whose pairs are `sides`."""
    keys = np.where((sides >= 0).all(axis=0), _compute_pair_keys(sides, len(trials.ids)), -1)
    trial_keys = _compute_pair_keys(trials.sides, len(trials.ids))
    order = np.argsort(keys, kind="stable")
    keys, scores = keys[order], scores[order]
    if (conflicts := (keys[1:] == keys[:-1]) & (keys[1:] >= 0) & (scores[1:] != scores[:-1])).any():
        first_row, row = order[conflicts.argmax() :][:2]
        pair = " ".join(trials.ids[index] for index in sides[:, row])
        raise BweError(
            f"{table.locate_row(row)}: '{pair}' has another score at "
            f"{table.locate_row(first_row)}; delete one of the two lines"
        )
    rows = np.searchsorted(keys, trial_keys).clip(max=len(keys) - 1)
    if (is_missing := keys[rows] != trial_keys).any():
        pair = trials.format_pair(int(is_missing.argmax()))
        raise BweError(
            f"{table.path}: no score for {is_missing.sum()} of {len(rows)} trials, the first being "
            f"'{pair}'; score them, or remove them from the list"
        )
    return order[rows]
