"""The recipe and `bwe embed` on a user's extractor, under both engines."""

import shutil

import kaldi_io
import numpy as np
import pytest

from bwe.backend.model import BACKEND_FILES
from bwe.data.trials import read_scores, read_trials
from bwe.errors import BweError
from bwe.kaldi import Kaldi, commands
from bwe.models.load import load_extractor
from bwe.models.locate import find_backend_directory
from bwe.recipe.engine.runner import StepRunner
from bwe.recipe.plan.study import Study


@pytest.fixture
def corpus(work_dir):
    return work_dir / "data/synthetic_voices"


def test_onnx_extractor_gets_backend_and_no_down_condition(
    pretrained_model, corpus, tmp_path, run_tiny_recipe, read_eer_table, write_conf_dir
):
    model = shutil.copy(pretrained_model, tmp_path / "net.onnx")
    output_directory, conf_dir = tmp_path / "work", write_conf_dir(bwe="--method=nbwe")
    options = ["--corpus", corpus, "--extractor", model, "--conf-dir", conf_dir]
    result = run_tiny_recipe(output_directory, *options, "--stop-stage", 7)
    assert b"not available" in result.stdout
    assert "eer" not in read_eer_table(output_directory)["I"]
    assert read_eer_table(output_directory)["J"]["scorer"] == "plda"
    assert read_eer_table(output_directory)["J"]["eer"] < 30
    assert not list(output_directory.glob("exp/log/train*"))
    model.unlink()
    assert load_extractor(output_directory).dim == 256


def test_finds_kaldi_backend_from_every_directory_level(work_dir, tmp_path):
    """Kaldi's SITW model has it inside the network's directory; its SRE16 model, in a sibling."""
    for name, backend_subdirectory in (
        ("sitw", "exp/nnet/xvectors_train"),
        ("sre16", "exp/xvectors_train"),
    ):
        model = tmp_path / name / "model"
        shutil.copytree(work_dir / "exp/wide/conf", model / "conf")
        (model / backend_subdirectory).mkdir(parents=True)
        (network_directory := model / "exp/nnet").mkdir(exist_ok=True)
        shutil.copy(work_dir / "exp/wide/final.raw", network_directory)
        for file in BACKEND_FILES:
            shutil.copy(work_dir / "exp/wide" / file, model / backend_subdirectory)
        for model_path in (model.parent, model, network_directory, network_directory / "final.raw"):
            assert find_backend_directory(model_path) == model / backend_subdirectory
    other_network_directory = shutil.copytree(network_directory, model / "exp/other")
    (model / backend_subdirectory).rename(other_network_directory / "xvectors_train")
    assert find_backend_directory(network_directory / "final.raw") is None


def test_kaldi_model_needs_no_training_data(
    work_dir, corpus, tmp_path, run_tiny_recipe, read_eer_table, write_conf_dir, run_command
):
    model = shutil.copytree(
        work_dir / "exp/wide",
        tmp_path / "model",
        ignore=shutil.ignore_patterns("xv*", "*.safetensors"),
    )
    for split in ("dev", "eval"):
        shutil.copytree(corpus / split, tmp_path / "corpus" / split)
    output_directory, conf_dir = tmp_path / "work", write_conf_dir(bwe="--method=nbwe")
    options = ["--corpus", tmp_path / "corpus", "--extractor", model, "--conf-dir", conf_dir]
    run_tiny_recipe(output_directory, *options, "--stop-stage", 7)
    for name in "ADEHJ":
        assert read_eer_table(output_directory)[name]["eer"] == pytest.approx(
            read_eer_table(work_dir)[name]["eer"], abs=0.01
        )
    run_command(
        "bwe", "embed", "--system", model, output_directory / "data/dev", tmp_path / "embeddings"
    )
    assert len(dict(kaldi_io.read_vec_flt_ark(str(tmp_path / "embeddings/xvector.ark")))) == 12


def test_native_and_kaldi_engines_give_same_scores(
    tmp_path, repo_root, run_tiny_recipe, read_eer_table, write_conf_dir
):
    output_directory = tmp_path / "my JOB's $work"
    conf_dir = write_conf_dir(
        bwe="--method=cvae",
        mfcc="--dither=0",
        recipe="--down=false",
        normalise="--delta-order=1",
        augment="--speeds=",
        demo="--eval-speakers=3 --dev-speakers=2 --train-speakers=8 --seconds=1.2",
        tdnn="--min-steps=30",
    )
    scores = {}
    for engine in ("native", "kaldi"):
        run_tiny_recipe(
            output_directory, "--conf-dir", conf_dir, "--engine", engine, "--stop-stage", 7
        )
        trials = read_trials(output_directory / "data/eval/trials")
        scores[engine] = {
            name: read_scores(output_directory / f"exp/scores/{name}/eval.scores", trials)
            for name in read_eer_table(output_directory)
        }
        assert {row["engine"] for row in read_eer_table(output_directory).values()} == {engine}
    assert scores["kaldi"].keys() - scores["native"].keys() == {
        f"{name}+kaldi" for name in ("A", "E", "J", "cvae-both", "cvae-test")
    }
    for name, native_scores in scores["native"].items():
        np.testing.assert_allclose(
            scores["kaldi"][name], native_scores, atol=0.01 * native_scores.std()
        )
    assert "ivector-plda-scoring" in (output_directory / "exp/log/score.1.log").read_text()

    # Kaldi skips a trial that has no embedding, and a clip whose pipe fails, and exits with 0.
    step = StepRunner(Study.load(output_directory), "score").step
    scp_path = output_directory / "exp/wide/xvectors_eval_up/xvector.scp"
    scp_path.write_text("".join(scp_path.read_text().splitlines(keepends=True)[:-1]))
    task = next(task for task in step.list_tasks() if task.name.endswith("/E"))
    with pytest.raises(BweError, match=r"Kaldi produced no score for \d+ of"):
        step.run_task(task, output_directory / ".tmp", None)
    step = StepRunner(Study.load(output_directory), "features").step
    task = next(task for task in step.list_tasks() if task.name == "features/eval")
    step.get_temp_directory(task).mkdir(parents=True)
    entry = "cat data/synthetic_voices/eval/synth0000/0/0.wav |"
    clips = [[entry, 0, "valid"], [f"{entry} sox - -r 8k -t wav - |", 0, "wrong-rate"]]
    with pytest.raises(BweError, match="Kaldi produced no features for 1 of 2"):
        step.process_units([task], clips, 1, lambda *_: None)


def test_reports_invalid_kaldi_root_and_failed_program(
    tmp_path, repo_root, run_tiny_recipe, expect_error
):
    message = run_tiny_recipe(
        tmp_path / "w", "--engine", "kaldi", env={"KALDI_ROOT": str(tmp_path)}, using=expect_error
    )
    assert "has no compute-mfcc-feats" in message
    (tmp_path / "src").mkdir()
    (tmp_path / "src/featbin").symlink_to(repo_root / ".kaldi/bin")
    Kaldi(tmp_path).require_programs()
    with pytest.raises(BweError, match=r"Kaldi failed: .*missing\.raw"):
        Kaldi(tmp_path).run_script(commands.build_xvector_command("missing.raw", 25, 100, "ark:-"))
