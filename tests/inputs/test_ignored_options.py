"""An option that has no effect gives a note, and the command still succeeds."""

import numpy as np
import pytest
from click.testing import CliRunner

from bwe.audio import Audio, write_audio
from bwe.cli import bwe
from bwe.data import DataDir, write_table
from bwe.data.ark import ArkWriter


def run_and_get_stderr(*args):
    result = CliRunner().invoke(bwe, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stderr


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], ""),
        (["--adapt-plda"], "note: --adapt-plda is ignored without --adaptation\n"),
        (["--top", "5"], "note: --top 5 is ignored without --cohort\n"),
        (["--top", "5", "--cohort", "."], ""),
    ],
)
def test_score_reports_ignored_options(tmp_path, monkeypatch, options, expected):
    monkeypatch.chdir(tmp_path)
    with (tmp_path / "xvector.ark").open("wb") as file:
        writer = ArkWriter(file, tmp_path / "xvector.ark")
        for index, embedding in enumerate(np.random.default_rng(0).random((30, 4), np.float32)):
            writer.write(f"u{index:02}", embedding)
    write_table(tmp_path / "xvector.scp", writer.index)
    (tmp_path / "trials").write_text("u00 u01 target\nu00 u02 nontarget\n")

    assert run_and_get_stderr("score", *options, "trials", ".", "scores") == expected
    assert len((tmp_path / "scores").read_text().splitlines()) == 2


def test_narrow_reports_that_force_is_ignored_for_a_data_dir(tmp_path):
    samples = np.random.default_rng(0).normal(0, 0.1, 16000).astype(np.float32)
    write_audio(tmp_path / "a.wav", Audio(samples, 16000))
    tables = {"wav.scp": {"a": str(tmp_path / "a.wav")}, "utt2spk": {"a": "a"}}
    DataDir(tables).write(tmp_path / "in")

    assert "--force" not in run_and_get_stderr("narrow", tmp_path / "in", tmp_path / "out")
    stderr = run_and_get_stderr("narrow", "--force", tmp_path / "in", tmp_path / "forced")
    assert "--force is ignored" in stderr
    assert (tmp_path / "forced/wav/a.wav").is_file()
