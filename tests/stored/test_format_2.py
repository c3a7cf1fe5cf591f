"""A format 2 work dir is recognised by its settings.json, and its cache records are migrated."""

import json
import shutil
from pathlib import Path

import pytest

from bwe.models.load import load_extractor

STORED = Path(__file__).with_name("874edf7") / "work_onnx"
MODEL = "exp/wide-own/model.onnx"


@pytest.fixture
def work_dir(tmp_path):
    return shutil.copytree(STORED, tmp_path / "work")


def set_version(work_dir, version):
    settings = json.loads((work_dir / "settings.json").read_text())
    (work_dir / "settings.json").write_text(json.dumps(settings | {"version": version}))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("system", [".", "exp/wide-own", MODEL])
def test_loading_keeps_the_stored_front_end_and_writes_nothing(work_dir, system):
    expected_files = read_files(work_dir)
    assert load_extractor(work_dir / system).settings.window_type == "hamming"
    assert read_files(work_dir) == expected_files


@pytest.mark.parametrize("settings_json", [None, "{}", "not JSON"])
def test_a_directory_named_wide_own_does_not_change_the_front_end(tmp_path, settings_json):
    (tmp_path / MODEL).parent.mkdir(parents=True)
    if settings_json:
        (tmp_path / "settings.json").write_text(settings_json)
    actual, reference = (
        load_extractor(shutil.copy(STORED / MODEL, tmp_path / name)) for name in (MODEL, "net.onnx")
    )
    assert actual.settings.window_type == "povey"
    assert (actual.settings, actual.identity) == (reference.settings, reference.identity)


def test_a_rerun_that_stops_before_stage_4_keeps_the_stored_front_end(work_dir):
    set_version(work_dir, 3)
    assert load_extractor(work_dir).settings.window_type == "hamming"
    (work_dir / ".stamps/train/wide-own.json").unlink()
    assert load_extractor(work_dir).settings.window_type == "povey"
