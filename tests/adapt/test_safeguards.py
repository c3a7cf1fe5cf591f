"""`bwe adapt` keeps the score scale, protects its output directory and checks its input first."""

import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from bwe.adapt.settings import AdaptSettings
from bwe.adapt.system import adapt
from bwe.audio import Audio, write_audio
from bwe.augment import Narrow
from bwe.backend.compensation import ChannelCompensation, EmbeddingPairs
from bwe.backend.scorer import Scorer
from bwe.errors import BweError, BweWarning
from bwe.models.load import load_extractor, load_scorer
from bwe.recipe.corpora.demo import synthesise_clip
from bwe.training import loop

SETTINGS = AdaptSettings(steps=3, batch_size=2, seconds=1)


@pytest.fixture(scope="module")
def root_directory(tmp_path_factory, pretrained_model):
    directory = tmp_path_factory.mktemp("safeguards")
    for speaker in range(20):
        clip = synthesise_clip(speaker, 0, 0, 2)
        write_audio(directory / f"speech/{speaker}.wav", clip)
        write_audio(directory / f"calls/{speaker}.wav", Narrow("g711")(clip))
    for name, window_type in ("first", "povey"), ("second", "hamming"):
        shutil.copy(pretrained_model, directory / f"{name}.onnx")
        (directory / f"{name}.conf").write_text(f"--all-frames=true\n--window-type={window_type}\n")
    return directory


@pytest.fixture
def input_directory(root_directory, tmp_path):
    return shutil.copytree(root_directory, tmp_path / "input")


def run_adapt(directory, model="first", settings=SETTINGS, **options):
    paths = directory / f"{model}.onnx", directory / "speech", directory / "out"
    return adapt(*paths, settings, **options)


def fail_on_training(step, total, status=""):
    assert not status.startswith("loss"), "training started"


def test_matched_scores_keep_false_accept_rate_of_cosine_threshold(tmp_path):
    rng = np.random.default_rng(0)
    wide = rng.normal(size=(900, 40)) + 0.5
    narrow = wide + rng.normal(size=40) + 0.5 * rng.normal(size=wide.shape)
    pairs, cosine = np.triu_indices(200, 1), Scorer.create_cosine(40)
    compensation = ChannelCompensation.fit(EmbeddingPairs(wide[400:], narrow[400:]))
    scores = compensation.build_scorer()(narrow, narrow, pairs)
    compensation.match_scores(scores, cosine(wide, wide, pairs)).save(tmp_path / "scoring")
    scorer = ChannelCompensation.load(tmp_path / "scoring").build_scorer()

    threshold = np.quantile(cosine(wide[200:], wide[200:], pairs), 0.95)
    assert 0.03 < np.mean(scorer(narrow[200:], narrow[200:], pairs) > threshold) < 0.08
    # A cohort from the user gives plain S-norm scores.
    actual, expected = (
        base.add_snorm(wide, wide)(narrow, narrow, pairs)
        for base in (scorer, compensation.build_scorer())
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_format_1_scoring_warns_of_its_scale():
    with pytest.warns(BweWarning, match="not on the cosine's scale"):
        load_scorer(Path(__file__).parents[1] / "stored/16ec67e/student")


def test_skips_bad_clips_and_writes_scores_on_cosine_scale(input_directory, monkeypatch):
    monkeypatch.setattr("bwe.adapt.system._is_worse", lambda *args: False)
    for name in "speech", "calls":
        (input_directory / name / "empty.wav").touch()
    notes, calls = [], input_directory / "calls"
    settings = AdaptSettings(steps=0, seconds=1)
    run_adapt(
        input_directory, "first", settings, calls=calls, skip_bad_clips=True, note=notes.append
    )
    assert sum("1 of 21 clips" in note and "empty.wav" in note for note in notes) == 2
    assert not (input_directory / "out/.unfinished").exists()

    extractor = load_extractor(input_directory / "first.onnx")
    clips = [synthesise_clip(speaker, 0, 0, 1) for speaker in range(30, 40)]
    wide = np.array([extractor(clip) for clip in clips])
    narrow = np.array([extractor(Narrow("g711")(clip)) for clip in clips])
    pairs = np.triu_indices(len(clips), 1)
    cosines = Scorer.create_cosine(extractor.dim)(wide, wide, pairs)
    scores = load_scorer(input_directory / "out")(narrow, narrow, pairs)
    assert abs(scores.mean() - cosines.mean()) < 2 * cosines.std()
    assert scores.std() < 3 * cosines.std()


@pytest.mark.parametrize(("name", "content"), list(product(["speech", "calls"], [b"", b"RIFF"])))
def test_rejects_bad_clip_before_training(input_directory, name, content):
    (input_directory / name / "bad.wav").write_bytes(content)
    with pytest.raises(BweError, match=r"--skip-bad-clips\n  bad\.wav"):
        run_adapt(input_directory, calls=input_directory / "calls", progress=fail_on_training)
    assert not (input_directory / "out").exists()


def test_rejects_silent_calls_before_training(input_directory):
    write_audio(input_directory / "calls/0.wav", Audio(np.zeros(8000, np.float32), 8000))
    with pytest.raises(BweError, match=r"calls contain speech \(19\)"):
        run_adapt(input_directory, calls=input_directory / "calls", progress=fail_on_training)


def test_rejects_second_model_during_and_after_interrupted_run(input_directory, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)

    def start_second_run(step, total, status=""):
        with pytest.raises(BweError, match="another run is writing it"):
            run_adapt(input_directory, "second", progress=fail_on_training)
        if status and step == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_adapt(input_directory, progress=start_second_run)
    with pytest.raises(BweError, match="interrupted run of another model"):
        run_adapt(input_directory, "second", progress=fail_on_training)
    assert list((input_directory / "out").rglob("*.checkpoint"))
