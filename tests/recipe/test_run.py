"""The whole recipe, through run.sh, at a tiny size."""

import fcntl
import json
import re
import shutil
from dataclasses import fields

import numpy as np
import pytest

from bwe.augment import Narrow
from bwe.backend import Backend
from bwe.data import read_table, tools
from bwe.data.ark import read_array
from bwe.embed.settings import TdnnSettings
from bwe.features import Mfcc
from bwe.pipe import transforms
from bwe.recipe.engine.runner import StepRunner
from bwe.recipe.plan.study import Study
from bwe.recipe.report.results import compare_with_baselines, read_tsv
from bwe.training.weights import load_weights


def read_mtimes(work_dir, *patterns):
    paths = (path for pattern in patterns for path in work_dir.glob(pattern) if path.is_file())
    return {str(path.relative_to(work_dir)): path.stat().st_mtime_ns for path in paths}


def test_table_has_ten_conditions_and_controls(work_dir, read_eer_table):
    rows, stdout = read_eer_table(work_dir), (work_dir.parent / "stdout").read_text()
    methods = ["up", "shift", "lpas", "nbwe"]
    expected = [(m, s) for s in ("both", "test") for m in methods] + [
        ("down", "matched"),
        ("org", "matched"),
    ]
    assert [(rows[c]["method"], rows[c]["scenario"]) for c in "ABCDEFGHIJ"] == expected
    assert {"A+cosine", "E+recentre", "neural-both", "neural-test"} <= rows.keys()
    assert rows["J"]["eer"] < 30  # Chance is 50.
    assert rows["J"]["eer"] < rows["E"]["eer"]
    for name in "ABCDEFGHIJ":
        assert re.search(rf"^{name} +\w+ +\w+ +\d+\.\d\d \(", stdout, re.MULTILINE)
    assert rows["D"]["vs_up"] == pytest.approx(rows["D"]["eer"] - rows["A"]["eer"], abs=1e-3)
    assert "SYNTHETIC" in stdout
    assert {row["speech"] for row in rows.values()} == {"synthetic"}


def test_gap_closed_is_paired_and_requires_significant_gap():
    def build_row(eer, half_width=5):
        return {"eer": eer, "eer_replicates": [eer - half_width, eer, eer + half_width]}

    result = compare_with_baselines(build_row(14), up=build_row(20), org=build_row(10))
    assert [result[f"gap_closed{suffix}"] for suffix in ("_low", "", "_high")] == [60, 60, 60]
    assert result["vs_up_high"] == -6
    assert "gap_closed" not in compare_with_baselines(
        build_row(14), up=build_row(11), org=build_row(10, half_width=0)
    )


def test_table_agrees_with_bwe_metrics(work_dir, run_command, read_eer_table):
    result = run_command(
        "bwe",
        "metrics",
        work_dir / "data/eval/trials",
        work_dir / "exp/scores/H/eval.scores",
        "--json",
    )
    for name in ("eer", "eer_low", "eer_high", "min_dcf"):
        assert json.loads(result.stdout)[name] == pytest.approx(
            read_eer_table(work_dir)["H"][name], abs=1e-4
        )


def test_kaldi_accepts_the_data_dirs(work_dir, run_command):
    for name in ("train", "train_aug", "train_aug_8k", "eval", "eval_8k", "dev_lpas"):
        tools.validate(work_dir / "data" / name)
    lengths = run_command(
        "feat-to-len", "scp:feats.scp", "ark,t:-", cwd=work_dir / "data/train_aug"
    ).stdout
    assert lengths.split() == (work_dir / "data/train_aug/utt2num_frames").read_bytes().split()


def test_report_is_self_contained(work_dir):
    page = (work_dir / "exp/results/report.html").read_text()
    assert {source[:5] for source in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:"}
    assert page.count("<audio") == 1 + len(read_tsv(work_dir / "exp/results/quality.tsv"))
    assert "SYNTHETIC" in page
    assert "--alpha=2" in page


def test_unchanged_rerun_modifies_no_file(tmp_path, work_dir, run_tiny_recipe):
    run_tiny_recipe(copy := shutil.copytree(work_dir, tmp_path / "copy"))
    before = read_mtimes(copy, "[de]*/**/*")
    run_tiny_recipe(copy, "--nj", 3)
    run_tiny_recipe(copy, "--stage", 7)
    assert read_mtimes(copy, "[de]*/**/*") == before


def test_results_do_not_depend_on_job_count(tmp_path, work_dir, run_tiny_recipe, read_eer_table):
    run_tiny_recipe(tmp_path, "--nj", 3, "--stop-stage", 7)
    assert read_eer_table(tmp_path) == read_eer_table(work_dir)


def test_moved_work_dir_and_new_alpha_need_no_retraining(
    tmp_path, work_dir, run_tiny_recipe, expect_error, read_eer_table, write_conf_dir
):
    copy = shutil.copytree(work_dir, tmp_path / "copy")
    model_mtimes = read_mtimes(copy, "exp/*/model.safetensors", "exp/*/plda")
    run_tiny_recipe(copy, "--stop-stage", 7)
    assert read_eer_table(copy) == read_eer_table(work_dir)
    assert str(work_dir) not in (copy / "data/eval/feats.scp").read_text()

    before = read_mtimes(copy, "exp/scores/?/eval.scores")
    config = write_conf_dir(bwe="--method=nbwe --alpha=0.5 --beta=0.1 --limit=1") / "bwe.conf"
    all_mtimes = read_mtimes(copy, "**/*")
    assert "--stage 1" in run_tiny_recipe(
        copy, "--bwe-config", config, "--stage", 7, using=expect_error
    )
    assert read_mtimes(copy, "**/*") == all_mtimes
    run_tiny_recipe(copy, "--bwe-config", config, "--stop-stage", 7)
    after = read_mtimes(copy, "exp/scores/?/eval.scores")
    assert {name.split("/")[2] for name in after if after[name] != before[name]} == {"D", "H"}
    assert {name for name in read_eer_table(copy) if "+" not in name} == set("ADEHIJ")
    assert read_eer_table(copy)["H"] != read_eer_table(work_dir)["H"]
    assert read_mtimes(copy, "exp/*/model.safetensors", "exp/*/plda") == model_mtimes


def test_custom_corpus_with_paper_preset_and_all_options(
    tmp_path, repo_root, work_dir, run_tiny_recipe, expect_error, read_eer_table, write_conf_dir
):
    corpus = shutil.copytree(work_dir / "data/synthetic_voices", tmp_path / "my corpus")
    (corpus / "eval_enroll.txt").write_text("m synth0000/0/0.wav synth0000/0/1.wav\n")
    (corpus / "eval_trials.txt").write_text("1 m synth0000/1/0.wav\n0 m synth0001/1/0.wav\n")
    conf_dir = write_conf_dir(
        recipe="--mixed-training=true --mixed-methods=up,cvae --channel=g711 "
        "--reducer-study=true --forensic-study=true --adaptation-clips=16",
        tdnn="--loss=softmax --min-chunk=40 --min-steps=20",
        bwe="--method=cvae",
    )
    output_directory = tmp_path / "work"
    options = ["--corpus", corpus, "--conf-dir", repo_root / "conf/paper", "--conf-dir", conf_dir]

    clip = corpus / "train/synth0012/1/1.wav"
    original_bytes = clip.read_bytes()
    clip.write_bytes(original_bytes[:1000])
    assert "1 clip(s) cannot be used" in run_tiny_recipe(
        output_directory, *options, using=expect_error
    )
    assert (
        f"{clip}: is truncated or corrupt" in (output_directory / "exp/log/bad_clips").read_text()
    )
    assert not list(output_directory.glob("data/*/feats.scp"))
    clip.write_bytes(original_bytes)

    run_tiny_recipe(output_directory, *options)
    assert {"A+mixed", "J+mixed", "cvae-test+mixed-cvae"} <= read_eer_table(output_directory).keys()
    assert len(read_tsv(output_directory / "exp/results/reducers.tsv")) == 10
    forensic = {
        tuple(row.values())[:4]: row
        for row in read_tsv(output_directory / "exp/results/forensic.tsv")
    }
    assert len(forensic) == 6 * 3 * 5
    assert (
        forensic["wideband", "wideband", "xvector", "plain"]["eer"]
        == read_eer_table(output_directory)["J"]["eer"]
    )
    mixed = tools.validate(output_directory / "data/train_aug_mixed")
    is_narrowband = {utt: "narrow --channel=g711" in entry for utt, entry in mixed.wav.items()}
    assert 0.35 < np.mean(list(is_narrowband.values())) < 0.65
    assert all(
        is_narrowband[utt] == is_narrowband[clean]
        for utt, clean in mixed.tables["utt2clean"].items()
    )
    embeddings = {
        u: read_array(p)
        for u, p in read_table(output_directory / "exp/wide/xvectors_eval/xvector.scp").items()
    }
    enrolment_embedding = (embeddings["synth0000-0-0"] + embeddings["synth0000-0-1"]) / 2
    expected = Backend.read(output_directory / "exp/wide").score(
        enrolment_embedding[None],
        embeddings["synth0000-1-0"][None],
        (np.zeros(1, int),) * 2,
        counts=np.array([2]),
    )
    actual = float((output_directory / "exp/scores/J/eval.scores").read_text().split()[2])
    assert actual == pytest.approx(expected[0], abs=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--stgae", "3"], "unknown option --stgae"),
        (["--stage", "x"], "must be from 0 to 10"),
        (["--nj"], "needs a value"),
        (["--eg", "dmeo"], "did you mean demo"),
        (["--corpus", "nowhere"], "nowhere: no such directory"),
        (
            ["--bwe-config", "conf/bwe.conf"],
            "conf/bwe.conf:1: unknown option --alhpa; did you mean --alpha",
        ),
    ],
)
def test_rejects_invalid_options_before_creating_work_dir(
    tmp_path, repo_root, expect_error, options, message, write_conf_dir
):
    write_conf_dir(bwe="--alhpa=2")
    assert message in expect_error(
        repo_root / "run.sh", "--work-dir", "work", *options, cwd=tmp_path
    )
    assert not (tmp_path / "work").exists()


def test_rejects_locked_or_foreign_work_dir(tmp_path, run_tiny_recipe, expect_error):
    with (tmp_path / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another run" in run_tiny_recipe(tmp_path, using=expect_error)
    (tmp_path / "data").mkdir()
    assert "that the recipe did not create" in run_tiny_recipe(tmp_path, using=expect_error)


def test_removed_eval_clip_recomputes_only_eval(
    tmp_path, work_dir, run_tiny_recipe, write_conf_dir
):
    corpus = shutil.copytree(work_dir / "data/synthetic_voices", tmp_path / "corpus")
    output_directory, conf_dir = tmp_path / "work", write_conf_dir(bwe="--method=up")
    run_tiny_recipe(output_directory, "--corpus", corpus, "--conf-dir", conf_dir, "--stop-stage", 3)
    before = read_mtimes(output_directory, "data/[td]*/*")
    (corpus / "eval/synth0000/0/0.wav").unlink()
    run_tiny_recipe(output_directory, "--conf-dir", conf_dir, "--stop-stage", 3)
    assert read_mtimes(output_directory, "data/[td]*/*") == before
    assert len(tools.validate(output_directory / "data/eval_up").tables["feats.scp"]) == 31


@pytest.mark.parametrize(
    ("owner", "name"), [(Mfcc, "version"), (Narrow, "version"), (transforms, "SOURCE_VERSION")]
)
def test_version_bump_invalidates_test_features_but_not_training(
    work_dir, monkeypatch, owner, name
):
    def list_stale_tasks(name):
        step = StepRunner(Study.load(work_dir), name).step
        return {
            task.name
            for task in step.list_tasks()
            if not step.task_cache.is_up_to_date(task, step.version)
        }

    assert not list_stale_tasks("features")
    monkeypatch.setattr(owner, name, 2)
    assert list_stale_tasks("features") == {
        f"features/{path.name}"
        for path in work_dir.glob("data/[de]*")
        if (path / "feats.scp").exists()
    }
    for step_name in ("train", "augment", "narrow-training", "backend"):
        assert not list_stale_tasks(step_name)


def test_new_model_stores_every_setting(work_dir):
    metadata = load_weights(work_dir / "exp/wide/model.safetensors", "tdnn")[1]
    assert len(metadata["settings"]) == len(fields(TdnnSettings))
    assert "--subtract=each" in metadata["normaliser"]
