"""Install the package in a new virtual environment, and run it without the checkout."""

import shutil
import sys
import venv
from pathlib import Path

import numpy as np
import pytest

from bwe.audio import decode_audio, encode_audio
from bwe.data.ark import read_embeddings
from bwe.extend import extend

PIP_COMMAND = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE_OPTIONS = ["--no-deps", "--no-index", "--no-build-isolation"]


@pytest.fixture
def source_directory(repo_root, tmp_path):
    ignore_generated_files = shutil.ignore_patterns(".*", "__pycache__", "work", "dist")
    return shutil.copytree(repo_root, tmp_path / "source", ignore=ignore_generated_files)


@pytest.fixture
def install_package(tmp_path, run_command):
    """Install into an environment that shares this one's libraries, but not its bwe.

    On teardown, assert that no installed file has changed.
    """
    venv_directory = tmp_path / "new env"
    venv.create(venv_directory, symlinks=True)
    (site_packages,) = venv_directory.glob("lib/*/site-packages")
    (site_packages / "libraries.pth").write_text(str(Path(np.__file__).parents[1]))

    def read_mtimes():
        return {path: path.stat().st_mtime_ns for path in site_packages.rglob("*")}

    def install_package(requirement):
        run_command(
            venv_directory / "bin/python",
            *PIP_COMMAND[1:],
            "install",
            "--ignore-installed",
            *OFFLINE_OPTIONS,
            requirement,
        )
        shutil.rmtree(tmp_path / "source")
        installed_mtimes.update(read_mtimes())
        return {"PATH": f"{venv_directory}/bin:/usr/bin:/bin"}

    installed_mtimes = {}
    yield install_package
    assert read_mtimes() == installed_mtimes


def test_wheel_includes_weights_and_runs_recipe_with_edited_settings(
    tmp_path,
    source_directory,
    install_package,
    run_command,
    expect_error,
    write_tiny_confs,
    narrowband_speech,
    read_eer_table,
):
    run_command(*PIP_COMMAND, "wheel", *OFFLINE_OPTIONS, "--wheel-dir", tmp_path, source_directory)
    env = install_package(next(tmp_path.glob("*.whl")))
    project_directory = tmp_path / "my study"
    stdout = run_command(
        "env", "bwe", "extend", "-", "-", stdin=encode_audio(narrowband_speech), env=env
    ).stdout
    np.testing.assert_allclose(
        decode_audio(stdout, "")[0].samples, extend(*narrowband_speech), atol=2 / 32768
    )
    run_command("env", "bwe", "enhance", "-", "-", stdin=encode_audio(narrowband_speech), env=env)

    run_command("env", "bwe", "init", project_directory, env=env)
    assert "already exists" in expect_error("env", "bwe", "init", project_directory, env=env)
    original_cmd_script = (project_directory / "cmd.sh").read_text()
    (project_directory / "cmd.sh").write_text("train_cmd=my_launcher\n")
    assert "'my_launcher', which is not on PATH" in expect_error(
        "env", "bwe", "run", cwd=project_directory, env=env
    )
    assert not (project_directory / "work").exists()
    (project_directory / "cmd.sh").write_text(original_cmd_script)
    small_confs = {"demo": "--train-speakers=8 --eval-speakers=3", "tdnn": "--min-steps=10"}
    write_tiny_confs(
        project_directory,
        bwe="--method=up",
        recipe="--down=false",
        augment="--speeds=",
        **small_confs,
    )
    run_command("env", "bwe", "run", "--nj", 1, "--stop-stage", 7, cwd=project_directory, env=env)
    rows = read_eer_table(project_directory / "work/demo")
    assert {name for name in rows if "+" not in name} == set("AEJ")


def test_custom_extender_and_extractor_need_one_module_and_one_registry_line(
    tmp_path,
    source_directory,
    install_package,
    run_command,
    write_tiny_confs,
    how_to,
    read_eer_table,
):
    for title, module_file, registry_file, table_name in (
        ("Add an extender", "extend/fold.py", "extend/__init__.py", "METHODS"),
        ("Add a kind of extractor", "embed/projection.py", "embed/kinds.py", "KINDS"),
    ):
        module_code, registry_line = how_to.blocks(title, "python")
        (source_directory / "bwe" / module_file).write_text(module_code)
        table_header = f"\n{table_name} = {{\n"
        registry_path = source_directory / "bwe" / registry_file
        registry_path.write_text(
            registry_path.read_text().replace(table_header, f"{table_header}    {registry_line}")
        )
    identity_options = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for args in (["init"], ["add", "."], ["commit", "--message", "Add two parts"]):
        run_command("git", *identity_options, *args, cwd=source_directory)
    env = install_package(f"git+{source_directory.as_uri()}")
    corpus_confs = {
        "demo": "--train-speakers=32 --eval-speakers=20 --sessions=3 --clips=3",
        "tdnn": "--min-steps=300",
    }
    recipe = "--down=false --cosine=false --recentre=false --adaptation-clips=0"
    project_directory = write_tiny_confs(
        tmp_path / "study", bwe="--method=up", recipe=recipe, **corpus_confs
    )

    how_to.follow("Add an extender", project_directory, env, fork=False)
    rows = read_eer_table(project_directory / "work/demo")
    assert rows["J"]["eer"] < 30  # Chance is 50.
    assert rows["J"]["min_dcf"] < 1  # Rejecting every trial costs 1.
    assert rows["fold-test"]["eer"] != rows["E"]["eer"]
    page = (project_directory / "work/demo/exp/results/report.html").read_text()
    assert "fold-both" in page
    assert "Spectrogram of fold" in page
    assert "--fold-gain=0.05" in page

    # This extractor is not trained, so a smaller corpus is enough. Dev keeps its 27 clips.
    demo = "--train-speakers=16 --eval-speakers=8 --sessions=3 --clips=3"
    write_tiny_confs(
        project_directory, bwe="--method=up", recipe=recipe, demo=demo, augment="--speeds="
    )
    how_to.follow("Add a kind of extractor", project_directory, env, fork=False)
    assert read_eer_table(project_directory / "work/spectrum")["J"]["eer"] < 30
    assert read_embeddings(project_directory / "vectors/xvector.scp")[1].shape == (27, 64)
