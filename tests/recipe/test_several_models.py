"""Repeated options of run.sh, and corpora whose layout or size would give a misleading table."""

import re
import shutil
from itertools import product
from pathlib import Path

import pytest

from bwe.audio import write_audio
from bwe.errors import BweError
from bwe.recipe.corpora.demo import synthesise_clip
from bwe.recipe.corpora.directory_corpus import list_clips
from bwe.recipe.report.results import read_tsv


def test_added_model_joins_the_tables_and_reuses_the_first(
    tmp_path, pretrained_model, call_factory, run_tiny_recipe, write_conf_dir
):
    for speaker, clip in product(range(5), range(2)):
        path = tmp_path / f"corpus/s{speaker}/session/{clip}.wav"
        write_audio(path, synthesise_clip(speaker, 0, clip, 2))
    first, second = tmp_path / "=a/net.onnx", tmp_path / "b&c/net.onnx"
    for source, path in ((pretrained_model, first), (call_factory.teacher, second)):
        path.parent.mkdir()
        shutil.copy(source, path)
    work_dir, results = tmp_path / "work", tmp_path / "work/exp/results"
    conf_dir = write_conf_dir(bwe="--method=up", recipe="--recentre=false --quality-clips=1")
    options = ["--corpus", tmp_path / "corpus", "--conf-dir", conf_dir, "--extractor"]

    run_tiny_recipe(work_dir, *options, first, "--stop-stage", 7)
    first_rows = read_tsv(results / "eer.tsv")
    assert {row["extractor"] for row in first_rows} == {"net.onnx"}
    outputs = [*work_dir.glob("exp/wide-own/*/*.ark"), *work_dir.glob("exp/scores/*/*")]
    mtimes = [path.stat().st_mtime_ns for path in outputs]

    stdout = run_tiny_recipe(work_dir, *options, second, "--extractor", first).stdout.decode()
    assert [path.stat().st_mtime_ns for path in outputs] == mtimes
    (nested_table,) = work_dir.glob("models/*/exp/results/eer.tsv")
    rows = read_tsv(results / "eer.tsv")
    assert rows == [r | {"extractor": "./=a/net.onnx"} for r in first_rows] + read_tsv(nested_table)
    assert all(row["eer_low"] < row["eer_high"] for row in rows if "eer" in row)
    report = (results / "report.html").read_text()
    assert re.search(r"b&c/net\.onnx +J", stdout)
    assert "| b&c/net.onnx | J |" in (results / "eer.md").read_text()
    assert r"b\&c/net.onnx & J &" in (results / "eer.tex").read_text()
    assert "<td>b&amp;c/net.onnx</td>" in report
    for text in (stdout, report):
        assert "5 of the 5 target trials are within one session" in text
        assert "bwe enhance" not in text

    shutil.copy(first, second)  # A rerun keeps the list of models, and detects the new weights.
    run_tiny_recipe(work_dir, *options[:-1], "--stop-stage", 5)
    assert not (results / "eer.tsv").exists()


@pytest.mark.parametrize("option", ["--corpus", "--bwe-config", "--eg", "--extractor"])
def test_repeated_option_is_not_dropped(tmp_path, repo_root, expect_error, option):
    values = ("tdnn", "tdnn") if option == "--extractor" else ("a", "b")
    args = [option, values[0], f"{option}={values[1]}", "--work-dir", tmp_path]
    assert "remove one" in expect_error(repo_root / "run.sh", *args)


def test_repeated_channels_accumulate(tmp_path, repo_root, expect_error):
    args = ["--channel", "gsm", "--channel", "g711,gsm", "--work-dir", tmp_path]
    assert "no repeats" in expect_error(repo_root / "run.sh", *args)


@pytest.mark.parametrize(
    ("directories", "placeholder"),
    [
        ("male/bob female/ann", "sex"),
        ("M/bob/1 F/ann/1", "sex"),
        ("TRAIN/bob TEST/ann", "split"),
        ("dev-clean/84/121123 test-other/367/130732", "split"),
        ("en/bob de/ann zh-CN/li", "language"),
        ("london/spk01 leeds/spk02", "group"),
        ("bob/monday ann/friday", None),
        ("male female", None),
        ("male/session1 female/session1", None),
        ("dev/monday ann/friday", None),
        ("84/121123 367/130732", None),
    ],
)
def test_groups_of_speakers_are_rejected(directories, placeholder):
    names = [f"{directory}/0.wav" for directory in directories.split()]
    if placeholder:
        with pytest.raises(BweError, match=f"laid out as <{placeholder}>/<speaker>/"):
            list_clips(Path("corpus"), names)
    else:
        assert len(list_clips(Path("corpus"), names)) == 2
