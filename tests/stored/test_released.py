"""What each release stored still opens, gives the same output and is not trained again.

A release wrote the directory of its name, less audio, archives and logs. Never write one again.
"""

import json
import os
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

from bwe import load_model
from bwe.audio import write_audio
from bwe.models.load import load_extractor
from bwe.recipe.corpora.demo import synthesise_clip

FORMAT_2, FORMAT_3 = (Path(__file__).with_name(release) for release in ("874edf7", "16ec67e"))
CORPUS_MTIME = 1700000000  # Cache records of that release hold the corpus's modification times.


@pytest.fixture
def restore_work_dir(tmp_path):
    def restore_work_dir(name, release=FORMAT_2):
        work_dir = shutil.copytree(release / name, tmp_path / name)
        for file in json.loads((work_dir / ".stamps/voices.json").read_text())["files"]:
            speaker, session, clip = Path(file).with_suffix("").parts[-3:]
            write_audio(
                work_dir / file, synthesise_clip(int(speaker[-4:]), int(session), int(clip), 2)
            )
            os.utime(work_dir / file, (CORPUS_MTIME,) * 2)
        return work_dir

    return restore_work_dir


@pytest.mark.parametrize("release", [FORMAT_2, FORMAT_3], ids=lambda path: path.name)
def test_stored_models_give_their_released_outputs(release):
    actual = runpy.run_path(FORMAT_2.with_name("outputs.py"))["compute_outputs"](release)
    expected = json.loads((release / "expected.json").read_text())
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        tolerance = 2e-3 * max(map(abs, values))  # Other CPUs round sums in another order.
        np.testing.assert_allclose(actual[name], values, atol=tolerance, err_msg=name)


def test_rerun_keeps_every_model_and_redoes_the_eers(
    restore_work_dir, run_command, repo_root, read_eer_table, write_conf_dir
):
    work_dir = restore_work_dir("work")

    def read_models():
        files = (path for path in work_dir.glob("exp/[wn]*/*") if path.is_file())
        return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}

    before = read_models()
    rerun = [repo_root / "run.sh", "--work-dir", work_dir, "--conf-dir", FORMAT_2 / "conf"]
    run_command(*rerun, "--stop-stage", 7)
    assert set("ADEHIJ") < read_eer_table(work_dir).keys()
    no_down = write_conf_dir(recipe="--down=false")
    for extractor_type in ("ivector", "resnet34", "se-res2net"):
        run_command(*rerun, "--conf-dir", no_down, "--extractor", extractor_type, "--stop-stage", 4)
    assert read_models() == before


def test_rerun_of_format_3_keeps_its_model_and_calibration_set(
    restore_work_dir, run_command, repo_root, read_eer_table
):
    work_dir = restore_work_dir("work", FORMAT_3)
    run_command(
        repo_root / "run.sh", "--work-dir", work_dir, "--conf-dir", FORMAT_3 / "conf", "--nj", 1
    )
    assert set("ADEHJ") < read_eer_table(work_dir).keys()
    for name in ("model.safetensors", "plda", "compare/calibration.safetensors"):
        stored = FORMAT_3 / "work/exp/wide" / name
        assert (work_dir / "exp/wide" / name).read_bytes() == stored.read_bytes()


def test_student_of_format_1_shares_its_teachers_space():
    spaces = [load_model(FORMAT_3 / name).space for name in ("student", "student/student.onnx")]
    assert spaces == [load_model(FORMAT_3 / "teacher.onnx").space] * 2
    assert load_model(FORMAT_3 / "work").space not in spaces


def test_rerun_gives_a_stored_onnx_model_its_makers_front_end(
    restore_work_dir, run_command, repo_root, tmp_path
):
    work_dir, copy = restore_work_dir("work_onnx"), "exp/wide-own/model.onnx"
    original = shutil.copy(work_dir / copy, tmp_path / "net.onnx")
    assert load_extractor(work_dir).settings.window_type == "hamming"
    options = ["--conf-dir", FORMAT_2 / "conf", "--extractor", original, "--stop-stage", 6]
    run_command(repo_root / "run.sh", "--work-dir", work_dir, *options)
    assert load_extractor(work_dir).settings.window_type == "povey"
    assert (work_dir / copy).read_bytes() == original.read_bytes()
    plda = "exp/wide-own/plda"
    assert (work_dir / plda).read_bytes() != (FORMAT_2 / "work_onnx" / plda).read_bytes()
