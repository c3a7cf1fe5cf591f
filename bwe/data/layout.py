"""Column detection for trial lists and score files, which most toolkits write without a header."""

import math
import re
from collections.abc import Collection, Sequence

from bwe.errors import BweError

LABELS = dict.fromkeys(("target", "tgt", "1", "1.0", "true"), True) | dict.fromkeys(
    ("nontarget", "non-target", "imp", "0", "0.0", "false"), False
)
type ColumnIndices = dict[str, int]
"""The column index by column type: `enrol`, `test`, and optionally `label`, `score` and `side`."""

_LAYOUTS = (
    "enrol test",
    "enrol test label",  # Kaldi
    "label enrol test",  # VoxCeleb
    "enrol test score",  # Kaldi
    "score enrol test",  # VoxSRC
    "enrol test side",  # NIST
    "enrol test side label ...",
    "enrol test side score",
    "enrol test score label ...",  # WeSpeaker
    "enrol test label score",  # 3D-Speaker and SpeechBrain
    "enrol test label ...",
    "label enrol test score",
    "score enrol test label",
)
_HEADER_PATTERNS = {
    "enrol": r"enroll?(ment)?(_?(id|utt|file|path|wav))?|model(_?id)?|reference",
    "test": r"test(_?(id|utt|file|path|wav))?|segment(_?id)?|probe",
    "label": r"labels?|key|(is_?)?target|target_?type|y_true|(ground_?)?truth",
    "score": r"(\w+_)?(scores?|llrs?|similarity)|cosine",
    "side": r"side",
    "index": r"|index|unnamed: \d+",
}
_NUMBERED_HEADER = r"(?:utt|file|path|wav|audio|id)\w*?([12ab])"


def parse_float(cell: str) -> float:
    """Return `cell` as a float, or NaN if it is not a number."""
    try:
        return float(cell)
    except ValueError:
        return math.nan


def _is_number(cell: str) -> bool:
    return not math.isnan(parse_float(cell.replace(",", ".")))


def _classify_header(column_name: str) -> str:
    column_name = column_name.lower().lstrip("# ")
    for column_type, pattern in _HEADER_PATTERNS.items():
        if re.fullmatch(pattern, column_name):
            return column_type
    return ""


def is_header(fields: Sequence[str], next_row: Sequence[str] = ()) -> bool:
    """Return whether `fields` is a header rather than a trial or a score."""
    cells = [field.lower() for field in fields if field]
    if len(cells) > 2 and cells == [str(column) for column in range(len(cells))]:
        return not all(map(_is_number, next_row))  # pandas names columns 0, 1, ... by default.
    if next_row and not {"target", "nontarget"} & {field.lower() for field in next_row}:
        cells = [cell for cell in cells if cell != "target"]  # The name of a 1/0 column.
    repeated_fields = set(fields) & set(next_row) - {""}
    if repeated_fields or any(cell in LABELS or _is_number(cell) for cell in cells):
        return False
    column_types = set(map(_classify_header, cells))
    return column_types >= {"enrol", "test"} or (
        len(fields) > 2 and bool(column_types & {"label", "score"})
    )


def find_header_row(rows: Sequence[Sequence[str]]) -> int | None:
    """Return the index of the header in `rows`, or None. Only title rows may precede it."""
    for index, row in enumerate(rows):
        next_row = rows[index + 1] if index + 1 < len(rows) else ()
        # The header may have no name for the index column.
        is_aligned = not next_row or len(next_row) - len(row) in (0, 1)
        if is_aligned and (index == 0 or len(row) > 2) and is_header(row, next_row):
            return index
        if len(row) > 2 and any(cell.lower() in LABELS or _is_number(cell) for cell in row):
            break
    return None


def find_columns(
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    required_type: str,
    ids: Collection[str] = (),
) -> ColumnIndices | None:
    """Find the columns from `header` if it has a `required_type` column, or else from `rows`."""
    if header_indices := _find_columns_by_header(header, required_type):
        return header_indices
    start = 1 if header and _classify_header(header[0]) == "index" else 0
    content_indices = _find_columns_by_content([row[start:] for row in rows], required_type, ids)
    return content_indices and {
        column_type: start + column for column_type, column in content_indices.items()
    }


def _find_columns_by_header(header: Sequence[str], required_type: str) -> ColumnIndices | None:
    column_types = list(map(_classify_header, header))
    if required_type not in column_types:
        return None
    if column_types.count(required_type) > 1:
        names = [name for name in header if _classify_header(name) == required_type]
        raise BweError(f"{' and '.join(names)} could each be the {required_type}; keep one of them")
    indices = {
        column_type: column_types.index(column_type)
        for column_type in ("side", "label", required_type)
        if column_type in column_types
    }
    if column_types.count("enrol") == column_types.count("test") == 1:
        return indices | {"enrol": column_types.index("enrol"), "test": column_types.index("test")}
    pair_columns = [i for i in range(len(header)) if column_types[i] in ("", "enrol", "test")]
    if len(pair_columns) > 2:
        pair_columns = [
            i for i in pair_columns if re.fullmatch(_NUMBERED_HEADER, header[i].lower())
        ]
    if len(pair_columns) != 2:
        raise BweError("cannot identify the enrolment and test columns; name them enrol and test")
    return indices | {"enrol": pair_columns[0], "test": pair_columns[1]}


def _find_columns_by_content(
    rows: Sequence[Sequence[str]], required_type: str, ids: Collection[str]
) -> ColumnIndices | None:
    """Return the layout with a `required_type` column that matches the most `rows`, or None.

    A tie goes to the layout with the most enrolment and test names in `ids`.
    """

    def score_layout(layout: ColumnIndices) -> tuple[int, int]:
        match_count = sum(_matches_layout(row, index, layout) for index, row in enumerate(rows))
        id_count = sum(row[layout[side]] in ids for row in rows for side in ("enrol", "test"))
        return match_count, id_count

    scored_layouts = [
        (score_layout(layout), layout)
        for layout in _list_layouts(len(rows[0]))
        if required_type in layout
    ]
    max_score = max((score for score, _ in scored_layouts), default=(0, 0))
    if not max_score[0]:
        return None
    best_layouts = [layout for score, layout in scored_layouts if score == max_score]
    candidate_columns = {layout[required_type] for layout in best_layouts}
    if len(rows[0]) > 3 and required_type != "test" and len(candidate_columns) > 1:
        raise BweError(
            f"two columns could be the {required_type}; add a header line that names them"
        )
    return best_layouts[0]


def _list_layouts(column_count: int) -> list[ColumnIndices]:
    """Return the layouts with `column_count` columns, those with a pandas index column first."""
    layouts = []
    for layout in (*(f"index {layout}" for layout in _LAYOUTS), *_LAYOUTS):
        column_types = layout.removesuffix(" ...").split()
        extra_count = column_count - len(column_types)
        if extra_count == 0 or (extra_count > 0 and layout.endswith("...")):
            layouts.append({column_type: column for column, column_type in enumerate(column_types)})
    return layouts


def _matches_layout(row: Sequence[str], row_index: int, layout: ColumnIndices) -> bool:
    predicates = {
        "label": LABELS.__contains__,
        "score": _is_number,
        "side": ("a", "b").__contains__,
        "index": str(row_index).__eq__,
    }
    return all(
        predicates[column_type](row[column].lower())
        for column_type, column in layout.items()
        if column_type in predicates
    )
