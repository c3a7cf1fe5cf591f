"""`bwe adapt` on small extractors and synthetic speakers."""

import json
import shutil
from itertools import product

import numpy as np
import onnx
import pytest

from bwe import load_model
from bwe.adapt.evaluation import HeldOutMetrics
from bwe.adapt.settings import AdaptSettings
from bwe.adapt.speech import select_excerpts
from bwe.adapt.system import adapt
from bwe.audio import Audio, read_audio, write_audio
from bwe.audio.alignment import estimate_delay
from bwe.augment import Narrow
from bwe.augment.sampling import sample_channel
from bwe.backend.compensation import ChannelCompensation, EmbeddingPairs
from bwe.backend.scorer import Scorer
from bwe.data.trials import read_scores, read_trials
from bwe.errors import BweError
from bwe.metrics.detection import compute_point_estimates, find_threshold
from bwe.models.load import load_extractor, load_scorer
from bwe.recipe.corpora.demo import synthesise_clip
from bwe.training import loop

FAST_SETTINGS = {"steps": 40, "batch_size": 6, "seconds": 1, "learning_rate": 0.2}


@pytest.fixture(scope="module")
def root_directory(tmp_path_factory, pretrained_model):
    root_directory = tmp_path_factory.mktemp("adapt")
    for speaker, clip in product(range(100, 160), range(2)):
        write_audio(
            root_directory / f"speech/{speaker}/{clip}.wav", synthesise_clip(speaker, clip, 0, 3)
        )
    # Subtract the mean embedding, so that cosine scores separate the held-out speakers.
    model = onnx.load(pretrained_model)
    extractor = load_extractor(pretrained_model, all_frames=True)
    mean = np.mean(
        [extractor(synthesise_clip(speaker, 0, 0, 1.5)) for speaker in range(200, 220)], 0
    )
    model.graph.node[-1].output[0] = "uncentred"
    model.graph.node.append(onnx.helper.make_node("Sub", ["uncentred", "mean"], ["embedding"]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(mean, "mean"))
    onnx.save(model, root_directory / "net.onnx")
    (root_directory / "net.conf").write_text("--all-frames=true\n")  # The VAD needs real speech.
    return root_directory


@pytest.fixture(scope="module")
def student_directory(root_directory, run_command):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in FAST_SETTINGS.items()]
    result = run_command(
        "bwe", "adapt", "--system", "net.onnx", *options, "speech", "out", cwd=root_directory
    )
    (root_directory / "stdout").write_bytes(result.stdout)
    return root_directory / "out"


def compute_embedding_error(system, original):
    """Return the relative error of `system` on G.711 clips, against `original` on wideband ones."""
    clips = [synthesise_clip(speaker, 0, 0, 2) for speaker in range(12)]
    actual = np.array([load_extractor(system)(Narrow("g711")(clip)) for clip in clips])
    expected = np.array([load_extractor(original)(clip) for clip in clips])
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def test_student_keeps_graph_and_reduces_embedding_error(root_directory, student_directory):
    original, student = (
        onnx.load(path).graph
        for path in (root_directory / "net.onnx", student_directory / "student.onnx")
    )
    assert (student.node, student.input, student.output) == (
        original.node,
        original.input,
        original.output,
    )
    teacher = root_directory / "net.onnx"
    assert compute_embedding_error(student_directory, teacher) < 0.9 * compute_embedding_error(
        teacher, teacher
    )
    metrics = json.loads((student_directory / "adapt.json").read_text())["held_back"]
    totals = [row["eer_wide"] + row["eer_test"] + row["eer_both"] for row in metrics.values()]
    assert totals == sorted(totals, reverse=True)
    assert f"{metrics['student']['eer_test']:.2f}" in (root_directory / "stdout").read_text()


def test_interrupted_run_resumes_to_same_student(
    root_directory, student_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    steps = []

    def interrupt_once(step, total, status):
        steps.extend([step] if status else [])
        if len(steps) == 15 and status:
            raise KeyboardInterrupt

    arguments = (
        root_directory / "net.onnx",
        root_directory / "speech",
        tmp_path,
        AdaptSettings(**FAST_SETTINGS),
    )
    with pytest.raises(KeyboardInterrupt):
        adapt(*arguments, progress=interrupt_once)
    adapt(*arguments, progress=interrupt_once)
    assert steps == [*range(1, 16), *range(15, 41)]
    resumed, uninterrupted = (
        onnx.load(path / "student.onnx").graph.initializer[0]
        for path in (tmp_path, student_directory)
    )
    # Rounding differs between two processes, and each step amplifies the difference.
    tolerance = FAST_SETTINGS["learning_rate"] / 300
    np.testing.assert_allclose(
        *map(onnx.numpy_helper.to_array, (resumed, uninterrupted)), atol=tolerance
    )
    with pytest.raises(BweError, match="is not empty"):
        adapt(*arguments)


def test_discards_student_with_worse_metrics(root_directory, tmp_path):
    notes = []
    diverging_settings = AdaptSettings(**FAST_SETTINGS | {"steps": 3, "learning_rate": 300})
    try:
        adapt(
            root_directory / "net.onnx",
            root_directory / "speech",
            tmp_path,
            diverging_settings,
            note=notes.append,
        )
    except BweError as error:
        notes.append(str(error))
    assert "the student is worse on held-out speakers" in " ".join(notes)
    assert not list(tmp_path.rglob("student.onnx"))


def test_is_worse_than_weighs_wideband_against_narrowband_eers():
    baseline = HeldOutMetrics(1, 8, 9, false_accept_test=1, false_accept_both=9, cosine=0.6)
    student = baseline._replace(eer_test=6, eer_both=7, cosine=0.7)
    assert not student.is_worse_than(baseline)
    assert student._replace(eer_wide=6).is_worse_than(baseline)
    assert not student._replace(eer_wide=2).is_worse_than(student, tolerance=0.1)
    assert student._replace(eer_wide=3).is_worse_than(student, tolerance=0.1)


def test_excerpts_cover_recording_evenly():
    ramp = Audio(np.linspace(0, 1, 1000 * 600, dtype=np.float32), 1000)
    excerpts = select_excerpts(ramp, 60)
    assert excerpts.duration_seconds == 60
    assert np.histogram(excerpts.samples, 3, (-0.001, 0.999))[0].tolist() == [20000] * 3


def test_unsupported_operator_adapts_only_scoring_centred_on_calls(
    root_directory, tmp_path, speech
):
    model = onnx.load(root_directory / "net.onnx")
    model.graph.node[-1].output[0] = "unit"
    model.graph.node.append(onnx.helper.make_node("Atan", ["unit"], ["embedding"]))
    onnx.save(model, tmp_path / "atan.onnx")
    shutil.copy(root_directory / "net.conf", tmp_path / "atan.conf")
    for speaker in range(20):
        write_audio(
            tmp_path / f"calls/{speaker}.wav", Narrow("gsm")(synthesise_clip(speaker, 0, 0, 2))
        )
    notes, output_directory = [], tmp_path / "out"
    settings, calls = AdaptSettings(seconds=1), tmp_path / "calls"
    adapt(
        tmp_path / "atan.onnx",
        root_directory / "speech",
        output_directory,
        settings,
        calls=calls,
        note=notes.append,
    )
    assert "uses Atan, which bwe cannot run in PyTorch" in notes[1]
    extractor = load_extractor(output_directory)
    np.testing.assert_array_equal(extractor(speech), load_extractor(tmp_path / "atan.onnx")(speech))
    mean = np.mean([extractor(read_audio(path)) for path in calls.iterdir()], axis=0)
    np.testing.assert_allclose(load_scorer(output_directory).mean, mean, atol=1e-6)


def test_tdnn_student_keeps_plda_and_embedding_space(root_directory, work_dir, tmp_path, speech):
    assert load_extractor(work_dir).write_onnx(tmp_path / "same.onnx")
    expected = load_extractor(work_dir)(speech)
    np.testing.assert_allclose(load_extractor(tmp_path / "same.onnx")(speech), expected, atol=1e-3)
    output_directory = tmp_path / "out"
    # With 40 steps, the EER gain on the few held-out speakers is within the variation by seed.
    settings = AdaptSettings(**FAST_SETTINGS | {"steps": 120, "learning_rate": 0.01})
    adapt(work_dir, root_directory / "speech", output_directory, settings)
    assert (output_directory / "plda").read_bytes() == (work_dir / "exp/wide/plda").read_bytes()
    assert compute_embedding_error(output_directory, work_dir) < compute_embedding_error(
        work_dir, work_dir
    )
    renamed = shutil.copy(output_directory / "student.onnx", tmp_path / "renamed.onnx")
    assert (
        len({load_model(path).space for path in (renamed, tmp_path / "same.onnx", work_dir)}) == 1
    )


def test_recipe_student_scores_match_score_command(
    root_directory,
    student_directory,
    tmp_path,
    run_tiny_recipe,
    write_conf_dir,
    read_eer_table,
    run_command,
):
    for speaker, session in product(range(12), range(3)):
        write_audio(
            tmp_path / f"corpus/s{speaker}/{session}.wav", synthesise_clip(speaker, session, 0, 2)
        )
    study_dir = tmp_path / "work"
    conf_dir = write_conf_dir(bwe=f"--method=student --student-model={student_directory}")
    options = ["--corpus", tmp_path / "corpus", "--conf-dir", conf_dir, "--channel", "g711"]
    run_tiny_recipe(
        study_dir, *options, "--extractor", root_directory / "net.onnx", "--stop-stage", 7
    )
    assert {"student-both", "student-wide", "student-test+adapted", "J+adapted"} < read_eer_table(
        study_dir
    ).keys()
    run_command(
        "bwe",
        "embed",
        "--system",
        root_directory / "net.onnx",
        study_dir / "data/eval",
        tmp_path / "enrolled",
    )
    run_command(
        "bwe",
        "embed",
        "--system",
        student_directory,
        study_dir / "data/eval_8k",
        tmp_path / "calls",
    )
    trials_path = study_dir / "data/eval/trials"
    score_args = [
        "--enrol",
        tmp_path / "enrolled",
        trials_path,
        tmp_path / "calls",
        tmp_path / "scores",
    ]
    for system, row in (
        ([], "student-test"),
        (["--system", student_directory], "student-test+adapted"),
    ):
        run_command("bwe", "score", *system, *score_args)
        score_paths = tmp_path / "scores", study_dir / f"exp/scores/{row}/eval.scores"
        np.testing.assert_allclose(
            *(read_scores(path, read_trials(trials_path)) for path in score_paths), atol=1e-3
        )


def test_how_to_deploys_student_within_time_budget(root_directory, tmp_path, how_to):
    shutil.copy(root_directory / "net.onnx", tmp_path / "model.onnx")
    shutil.copy(root_directory / "net.conf", tmp_path / "model.conf")
    (tmp_path / "wideband").symlink_to(root_directory / "speech")
    for speaker in range(2):
        write_audio(tmp_path / f"studio/{speaker}.wav", clip := synthesise_clip(speaker, 0, 0, 3))
        write_audio(tmp_path / f"calls/{speaker}.wav", Narrow("g711")(clip))
    (tmp_path / "trials").write_text("1 0.wav 0.wav\n0 0.wav 1.wav\n")
    stdout = how_to.follow("Deploy a student", tmp_path, {"MINUTES": "0.2"})
    assert stdout.splitlines()[-3].split() == ["EER", "%", "0.000"]
    assert json.loads((tmp_path / "adapted/adapt.json").read_text())["chunks"] < 12 * 20000


def test_channel_compensation_removes_offset_and_noisy_directions():
    rng = np.random.default_rng(0)
    speaker_means, offset = rng.normal(size=(900, 40)), rng.normal(size=40)

    def sample_embeddings():
        wide = speaker_means + 0.6 * rng.normal(size=speaker_means.shape)
        return wide, wide + offset + np.pad(2 * rng.normal(size=(900, 4)), ((0, 0), (0, 36)))

    (wide, narrow), (test_wide, test_narrow) = sample_embeddings(), sample_embeddings()
    adapted_scorer = ChannelCompensation.fit(
        EmbeddingPairs(wide[200:], narrow[200:])
    ).build_scorer()
    pairs = tuple(np.indices((200, 200)).reshape(2, -1))
    is_target, results = pairs[0] == pairs[1], []
    for scorer in (Scorer.create_cosine(40), adapted_scorer):
        threshold = find_threshold(scorer(wide, test_wide, pairs), is_target)
        scores = scorer(narrow, test_narrow, pairs)
        results.append(
            (
                compute_point_estimates(scores, is_target)["eer"],
                np.mean(scores[~is_target] >= threshold),
            )
        )
    assert results[1][0] < results[0][0] / 2
    assert 0.005 < results[1][1] < 0.02 < 0.3 < results[0][1]


@pytest.mark.parametrize("seed", range(4))
def test_sampled_channels_preserve_length_and_timing(speech, seed):
    rng = np.random.default_rng(seed)
    for _ in range(10):
        narrowed = sample_channel(rng)(speech)
        assert (len(narrowed.samples), narrowed.rate) == (len(speech.samples), 16000)
        assert abs(estimate_delay(speech, narrowed)) <= 2
        assert 0.2 < narrowed.samples.std() / speech.samples.std() < 1.2
