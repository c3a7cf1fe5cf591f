"""Tables in hand-written, Windows and spreadsheet formats, and malformed tables."""

import os
import sys
import unicodedata

import pytest

from bwe.data import DataDir, tools, write_table
from bwe.data.trials import read_pairs, read_scores, read_trials
from bwe.errors import BweError
from bwe.recipe.corpora import trial_lists
from bwe.recipe.corpora.corpus import Clip, Split

ROWS = {
    "wav.scp": [["r1", "/calls/a b.wav"], ["r2", "/calls/é$'.wav"]],
    "utt2spk": [["13_1", "13"], ["1_2", "1"], ["zoé-1", "zoé"]],
    "segments": [["13_1", "r1", "0", "1.5"], ["1_2", "r1", "2", "-1"], ["zoé-1", "r2", "0", "1"]],
    "trials": [["1_2", "13_1", "nontarget"], ["13_1", "zoé-1", "target"]],
    "pairs": [["1_2", "13_1"], ["13_1", "zoé-1"]],
    "scores": [["13_1", "zoé-1", "2.5"], ["1_2", "13_1", "-1e-3"]],
    "models": [["m", "a/1/x.wav", "a/2/é.wav"], ["n", "a/1/x.wav"]],
}


def make_formatter(separator=" ", line_end="\n", quote="", prefix="", last_line_end=None, step=1):
    def format_rows(rows):
        lines = [separator.join(f"{quote}{cell}{quote}" for cell in row) for row in rows[::step]]
        return (
            prefix + line_end.join(lines) + (line_end if last_line_end is None else last_line_end)
        )

    return format_rows


FORMATTERS = {
    "tabs": make_formatter("\t"),
    "columns": make_formatter("   ", " \n"),
    "CRLF": make_formatter(line_end="\r\n"),
    "CR": make_formatter(line_end="\r"),
    "BOM": make_formatter(prefix="\ufeff"),
    "blank lines": make_formatter(line_end="\n\n \n"),
    "no last newline": make_formatter(last_line_end=""),
    "unsorted": make_formatter(step=-1),
    "repeated": lambda rows: make_formatter()(rows + rows),
    "commas": make_formatter(",", "\r\n", prefix="\ufeff"),
    "semicolons and empty rows": make_formatter(";", "\r\n", last_line_end="\r\n;;;\r\n"),
    "quoted commas": make_formatter(",", quote='"'),
    "quoted tabs": make_formatter("\t", quote='"'),
    "quoted": make_formatter(quote='"'),
}


def write_and_read_tables(directory, format_rows):
    directory.mkdir()
    for name, rows in ROWS.items():
        (directory / name).write_bytes(format_rows(rows).encode())
    trials, pairs = read_trials(directory / "trials"), read_pairs(directory / "pairs")
    scores = read_scores(directory / "scores", trials)
    clips = Split.from_clips(
        [Clip.from_relative_path("/", name) for name in ROWS["models"][0][1:]]
    ).clips
    return (
        DataDir.read(directory).tables,
        set(zip(trials.enrol, trials.test, trials.is_target, scores, strict=True)),
        set(zip(pairs.enrol, pairs.test, strict=True)),
        trial_lists.read_models(
            directory / "models", clips, trial_lists.ClipNameResolver(clips, "eval")
        ),
    )


@pytest.mark.parametrize("format_name", FORMATTERS)
def test_all_formats_parse_to_same_tables(tmp_path, format_name):
    tables = {n: {key: " ".join(values) for key, *values in ROWS[n]} for n in list(ROWS)[:3]}
    assert write_and_read_tables(tmp_path / "data", FORMATTERS[format_name]) == (
        tables,
        {("1_2", "13_1", False, -0.001), ("13_1", "zoé-1", True, 2.5)},
        {("1_2", "13_1"), ("13_1", "zoé-1")},
        {"m": ["a-1-x", "a-2-é"], "n": ["a-1-x"]},
    )


def test_wav_scp_paths_are_unquoted_expanded_and_fixed_for_kaldi(tmp_path):
    (tmp_path / "utt2spk").write_text("a,1 s\nb s\nc s\n")
    (tmp_path / "wav.scp").write_text('a,1 "/x y.wav"\nb ~/z.wav\nc "my sox" a,b; c |\n')
    wav = {"a,1": "/x y.wav", "b": f"{os.environ['HOME']}/z.wav", "c": '"my sox" a,b; c |'}
    assert DataDir.read(tmp_path).wav == wav
    with pytest.raises(BweError, match=r"wav\.scp:1: has quotes"):
        tools.validate(tmp_path)
    tools.fix(tmp_path)
    assert tools.validate(tmp_path).wav == wav


@pytest.mark.parametrize(
    ("line", "cause"), [("a,b,c,note", "among 4 fields"), ("a;b;", "found 2"), ("a", "found 1")]
)
def test_wrong_field_count_error_reports_count(tmp_path, line, cause):
    (tmp_path / "trials").write_text(line)
    with pytest.raises(BweError, match=f"trials:1: .* {cause}; write the line as"):
        read_trials(tmp_path / "trials")


def test_reports_ids_that_differ_in_unicode_normalisation(tmp_path):
    (tmp_path / "utt2spk").write_text("zoé s\n")
    (tmp_path / "wav.scp").write_text(unicodedata.normalize("NFD", "zoé a.wav\n"))
    with pytest.raises(BweError, match=r"utt2spk:1: .*Unicode normalisation differs"):
        DataDir.read(tmp_path)


def test_non_ascii_paths_work_under_ascii_locale(tmp_path, data_dir, work_dir, run_command):
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    run_command("bwe", "embed", "--system", work_dir, data_dir, tmp_path / "é", env=locale)
    assert len((tmp_path / "é/xvector.scp").read_text().splitlines()) == 6


def test_latin_1_path_is_printed_but_rejected_in_tables(tmp_path, data_dir, run_command):
    directory = data_dir.rename(tmp_path / os.fsdecode(b"Jos\xe9"))
    result = run_command(
        "bwe", "data", "validate", directory, env={"PYTHONIOENCODING": "utf-8:strict"}
    )
    assert b"Jos\xe9: valid" in result.stdout
    with pytest.raises(BweError, match="is not UTF-8; rename"):
        write_table(tmp_path / "wav.scp", {"a": directory / "a.wav"})


def test_mutated_files_do_not_crash_readers(repo_root, work_dir, run_command):
    result = run_command(sys.executable, repo_root / "tests/inputs/fuzz.py", work_dir, 40)
    counts = result.stdout.decode()
    assert b"Traceback" not in result.stderr
    assert "'crashed': 0" in counts
    assert "'rejected': 0" not in counts


def test_score_does_not_overwrite_inputs(tmp_path, work_dir, expect_error):
    embeddings, trials = work_dir / "exp/wide/xvectors_eval", work_dir / "data/eval/trials"
    (tmp_path / "link").symlink_to(trials)
    for output_path in (
        tmp_path / "link",
        embeddings / "xvector.1.ark",
        work_dir / "exp/wide/plda",
    ):
        assert "is an input" in expect_error(
            "bwe", "score", "--system", work_dir, trials, embeddings, output_path
        )
