"""Formats the result tables for the terminal and the report."""

from collections.abc import Callable
from pathlib import Path

from bwe.audio.io import remove_audio_suffix
from bwe.backend.scorer import SCORER_LABELS
from bwe.data import read_table
from bwe.metrics.summary import list_trial_cautions
from bwe.recipe.corpora import exclusions
from bwe.recipe.engine.task_cache import RESULTS_DIRECTORY
from bwe.recipe.plan.study import Study
from bwe.recipe.plan.trial_sets import TrialSet
from bwe.recipe.report.headline import format_headlines
from bwe.recipe.report.results import Row, format_interval, read_tsv
from bwe.util.files import compute_file_digest

type Table = list[list[str]]
SYNTHETIC_WARNING = (
    "SYNTHETIC SPEAKERS: these metrics show that the recipe works, and do not apply to real speech."
)


def _drop_empty_columns(table: Table) -> Table:
    indices = [index for index in range(len(table[0])) if any(row[index] for row in table[1:])]
    return [[row[index] for index in indices] for row in table]


def _format_channel(row: Row, rows: list[Row]) -> str:
    """Return the row's channel, or "" if all `rows` share one channel or the row is wideband."""
    has_multiple_channels = len({other_row["channel"] for other_row in rows}) > 1
    is_wideband = row.get("scenario") == "matched" and row["method"] != "down"
    return row["channel"] if has_multiple_channels and not is_wideband else ""


def _format_model(row: Row, rows: list[Row]) -> str:
    """Return the name of the row's model, or "" if all `rows` share one."""
    return row["extractor"] if len({other_row["extractor"] for other_row in rows}) > 1 else ""


def format_scorers(rows: list[Row]) -> str:
    """Return the scorer of the `paper` rows, for each model if the models' scorers differ."""
    labels = {r["extractor"]: SCORER_LABELS[r["scorer"]] for r in rows if r["variant"] == "paper"}
    if len(set(labels.values())) == 1:
        return min(labels.values())
    return " and ".join(f"{label} for {name}" for name, label in labels.items())


def list_trial_remarks(study: Study) -> list[str]:
    """Return sentences with the size of eval's trial list, and any reasons to distrust it."""
    trial_set = TrialSet(study.work_dir, "eval")
    trials, sessions = trial_set.trials, read_table(trial_set.path.with_name("utt2session"))
    is_unlabelled = all(  # Each file or recording is its own session.
        session == utt or remove_audio_suffix(Path(session)) != Path(session)
        for utt, session in sessions.items()
    )
    sessions |= {model: sessions[utts[0]] for model, utts in trial_set.index.models.items()}
    cautions = list_trial_cautions(trials, trial_set.speakers, sessions)
    if is_unlabelled and study.eg == "folder" and not trial_set.is_diarised:
        cautions.append(
            "the corpus has no session labels; if target trials are within one session, "
            "the error rates are too low"
        )
    cautions += [
        f"{name} has other trials than {study.model_name}, since their splits or training speakers "
        "differ, so their rows are not comparable; provide an eval/ of speakers new to both"
        for name, work_dir in study.other_work_dirs.items()
        if compute_file_digest(TrialSet(work_dir, "eval").path)
        != compute_file_digest(trial_set.path)
    ]
    target_count, nontarget_count = trials.is_target.sum(), (~trials.is_target).sum()
    counts = f"Eval has {target_count} target and {nontarget_count} non-target trials."
    return [counts, *(f"Caution: {caution}." for caution in cautions)]


def _format_number(row: Row, column: str, format_spec: str) -> str:
    return format(row[column], format_spec) if column in row else ""


def build_eer_table(rows: list[Row]) -> Table:
    """Return a header and one formatted row per row of eer.tsv."""
    header = ["Model", "Condition", "Method", "Scenario", "Channel", "EER %", "minDCF"]
    header += ["Miss %", "False accept %", "EER − UP's", "Gap closed %"]
    body = [
        [
            _format_model(row, rows),
            row["condition"],
            row["method"],
            row["scenario"],
            _format_channel(row, rows),
            format_interval(row, "eer") or "not available",
            _format_number(row, "min_dcf", ".3f"),
            _format_number(row, "miss", ".1f"),
            _format_number(row, "false_accept", ".1f"),
            format_interval(row, "vs_up", "+.2f"),
            format_interval(row, "gap_closed", ".0f"),
        ]
        for row in rows
    ]
    return _drop_empty_columns([header, *body])


def build_variants_table(rows: list[Row]) -> Table:
    """Return the EER of each of the paper's conditions, with a column per variant."""
    variants = list(dict.fromkeys(row["variant"] for row in rows))
    groups: dict[tuple[str, ...], dict[str, Row]] = {}
    for row in rows:
        key = row["extractor"], row["method"], row["scenario"], row["channel"]
        groups.setdefault(key, {})[row["variant"]] = row
    labels = ["No variant" if variant == "paper" else f"+{variant}" for variant in variants]
    table = [["Model", "Condition", "Method", *labels]]
    for group in groups.values():
        eers = (_format_number(group.get(variant, {}), "eer", ".2f") for variant in variants)
        row = group["paper"]
        table.append([_format_model(row, rows), row["condition"], row["method"], *eers])
    return _drop_empty_columns(table)


def build_quality_table(rows: list[Row]) -> Table:
    """Return a header and one formatted row per row of quality.tsv."""
    body = [
        [
            row["method"],
            _format_channel(row, rows),
            format_interval(row, "pesq"),
            format_interval(row, "stoi", ".3f"),
            format_interval(row, "lsd"),
        ]
        for row in rows
    ]
    return _drop_empty_columns([["Method", "Channel", "PESQ", "STOI", "lsd"], *body])


def build_reducer_table(rows: list[Row]) -> Table:
    """Return a header and one formatted row per row of reducers.tsv."""
    return [["Reducer", "MVN", "High-band RMS-LSD, dB", "minus PCA's", "COSH", "MOS-LQO"]] + [
        [
            row["reducer"],
            row["mvn"],
            format_interval(row, "hb_lsd_db"),
            format_interval(row, "vs_pca", "+.2f"),
            format_interval(row, "cosh"),
            format_interval(row, "mos_lqo"),
        ]
        for row in rows
    ]


def build_forensic_table(rows: list[Row]) -> Table:
    """Return the EERs of forensic.tsv, with a column per variant."""
    groups: dict[tuple[str, ...], dict[str, str]] = {}
    for row in rows:
        key = row["enrol"], row["test"], row["system"]
        groups.setdefault(key, {})[row["variant"]] = format_interval(row, "eer", ".1f")
    variants = list(dict.fromkeys(row["variant"] for row in rows))
    return [
        ["Enrol", "Test", "System", *variants],
        *([*key, *eers.values()] for key, eers in groups.items()),
    ]


def build_noise_table(rows: list[Row]) -> Table:
    """Return the EERs of noise.tsv, with a column per extractor and enhancer."""
    groups: dict[str, dict[str, str]] = {}
    for row in rows:
        column = f"{row['training']}: {row['enhancer']}"
        groups.setdefault(row["adversity"], {})[column] = format_interval(row, "eer", ".1f")
    return [
        ["Audio", *groups["org"]],
        *([distortion, *eers.values()] for distortion, eers in groups.items()),
    ]


def format_text(title: str, table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in table)
    return "\n".join(["", title, *lines, ""])


def format_markdown(table: Table) -> list[str]:
    rows = ([cell.replace("|", r"\|") for cell in row] for row in table)
    header, *lines = (f"| {' | '.join(row)} |" for row in rows)
    return [header, "|" + "---|" * len(table[0]), *lines]


def format_latex(table: Table) -> list[str]:
    """Return the lines of a LaTeX tabular that needs no package."""
    escapes = str.maketrans(
        {character: rf"\{character}" for character in "%_&#${}"}
        | {"−": "$-$", "\\": r"\textbackslash{}", "~": r"\~{}", "^": r"\^{}", "[": "{[}"}
    )
    header, *lines = (" & ".join(cell.translate(escapes) for cell in row) + r" \\" for row in table)
    begin, rule = rf"\begin{{tabular}}{{{'l' * len(table[0])}}}", r"\hline"
    return [begin, rule, header, rule, *lines, rule, r"\end{tabular}"]


type _TableSpecs = dict[str, tuple[str, Callable[[list[Row]], Table]]]
STUDY_TABLES: _TableSpecs = {
    "reducers": ("The reducers of cvae", build_reducer_table),
    "forensic": ("EER % within and across channels", build_forensic_table),
    "noise": (
        "EER % in noise and reverberation, by the extractor's training data and the enhancer",
        build_noise_table,
    ),
}


def load_tables(work_dir: Path, specs: _TableSpecs = STUDY_TABLES) -> dict[str, Table]:
    """Return the tables of `specs` that exist in `work_dir` and are non-empty, by title."""
    paths = {name: work_dir / RESULTS_DIRECTORY / f"{name}.tsv" for name in specs}
    rows_by_name = {name: read_tsv(path) for name, path in paths.items() if path.exists()}
    return {
        title: build_table(rows_by_name[name])
        for name, (title, build_table) in specs.items()
        if rows_by_name.get(name)
    }


def format_summary(study: Study) -> str:
    """Return the results in the work dir as text, or "" if it has no eer.tsv."""
    work_dir, directory = study.work_dir, study.work_dir / RESULTS_DIRECTORY
    if not (directory / "eer.tsv").exists():
        return ""
    cwd = Path.cwd()
    display_path = work_dir.relative_to(cwd) if work_dir.is_relative_to(cwd) else work_dir
    text = ""
    for name, sentences in format_headlines(study, str(display_path)).items():
        text += "\n".join(["", *([f"{name}:"] if study.other_work_dirs else []), *sentences, ""])
    rows = read_tsv(directory / "eer.tsv")
    title_suffix = " on synthetic speakers" if rows[0]["speech"] == "synthetic" else ""
    paper_rows = [row for row in rows if row["variant"] == "paper"]
    model_suffix = "" if study.other_work_dirs else f", with {study.model_name}"
    title = f"Error rates{title_suffix}, by {format_scorers(rows)}{model_suffix}"
    title += " (95% intervals over speakers)"
    text += format_text(title, build_eer_table(paper_rows))
    if any("threshold" in row for row in paper_rows):
        text += "Misses and false accepts are at the threshold where J has 1% false accepts.\n"
    text += "".join(f"{remark}\n" for remark in list_trial_remarks(study))
    if len(paper_rows) < len(rows):
        title = f"EER %{title_suffix}, with other scoring and the controls"
        text += format_text(title, build_variants_table(rows))
    for path in sorted(directory.glob("eer.*.tsv")):
        paper_rows = [row for row in read_tsv(path) if row["variant"] == "paper"]
        title = f"Error rates on the list {path.suffixes[0][1:]}"
        text += format_text(title, build_eer_table(paper_rows))
    specs: _TableSpecs = {"quality": ("Quality", build_quality_table), **STUDY_TABLES}
    for title, table in load_tables(work_dir, specs).items():
        text += format_text(title + title_suffix, table)
    if exclusion_summary := exclusions.format_summary(directory):
        text += f"\n{exclusion_summary}\n"
    if title_suffix:
        text += f"\n{SYNTHETIC_WARNING}\n"
    file_names = ", ".join(sorted(path.name for path in directory.iterdir()))
    return f"{text}\nIn {directory}: {file_names}\n"
