"""Change detection and cache reuse on a rerun, and the exclusion of clips and speakers."""

import os
import runpy
import shutil
from itertools import combinations, product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from bwe.audio import Audio, encode_audio, write_audio
from bwe.audio.bandwidth import has_constant_level
from bwe.augment import Narrow
from bwe.augment.synthetic import generate_noise
from bwe.data import read_table
from bwe.data.ark import ArkWriter, read_embeddings
from bwe.data.trials import read_trials
from bwe.features import EnergyVad, Mfcc
from bwe.models.load import load_extractor, load_plda_backend
from bwe.recipe.corpora.demo import synthesise_clip
from bwe.recipe.corpora.speechless import is_speechless
from bwe.recipe.report.results import read_tsv
from bwe.util.files import write_lines

SILENCE = Audio(np.zeros(19200, np.float32), 16000)
SESSION_CLIP_INDICES = list(product(range(2), range(2)))


def write_speaker_clips(directory, speakers, suffix=".wav"):
    for speaker, (session, clip_index) in product(speakers, SESSION_CLIP_INDICES):
        clip = directory / f"s{speaker:02}/{session}/{clip_index}{suffix}"
        write_audio(clip, synthesise_clip(speaker, session, clip_index, 1.2))
        os.utime(clip, (1700000000,) * 2)


def read_file_states(work_dir, *patterns):
    """Return the mtime and content of each file that matches one of `patterns`."""
    paths = (path for pattern in patterns for path in work_dir.glob(pattern) if path.is_file())
    return {p.relative_to(work_dir): (p.stat().st_mtime_ns, p.read_bytes()) for p in paths}


def read_output_states(work_dir):
    """Return the file states of the arks, the network, the PLDA and the scores, in that order."""
    patterns = "**/*.ark", "exp/wide/model.safetensors", "exp/wide/plda", "exp/scores/*/*"
    return [read_file_states(work_dir, pattern) for pattern in patterns]


def read_org_scores(work_dir):
    return (work_dir / "exp/scores/J/eval.scores").read_text()


@pytest.fixture(scope="module")
def run_minimal_recipe(tmp_path_factory, run_tiny_recipe):
    conf_dir = tmp_path_factory.mktemp("minimal_conf")
    write_lines(conf_dir / "bwe.conf", ["--method=up"])
    write_lines(conf_dir / "augment.conf", ["--speeds="])
    recipe = ["--down=false", "--cosine=false", "--recentre=false", "--adaptation-clips=16"]
    write_lines(conf_dir / "recipe.conf", recipe)
    write_lines(conf_dir / "tdnn.conf", ["--min-steps=10"])

    def run_minimal_recipe(work_dir, *options, **kwargs):
        return run_tiny_recipe(
            work_dir, "--conf-dir", conf_dir, "--stop-stage", 7, *options, **kwargs
        )

    return run_minimal_recipe


@pytest.fixture(scope="module")
def original_root(tmp_path_factory, run_minimal_recipe):
    """A completed run on a corpus directory with no predefined splits."""
    root_directory = tmp_path_factory.mktemp("original")
    write_speaker_clips(root_directory / "speech", range(14))
    write_audio(root_directory / "speech/noise/hum.wav", generate_noise(0))
    run_minimal_recipe(root_directory / "work", "--corpus", root_directory / "speech")
    return root_directory


@pytest.fixture
def study(original_root, tmp_path):
    """A copy of the corpus and the work dir, with new modification times for the audio."""
    corpus = shutil.copytree(
        original_root / "speech", tmp_path / "speech", copy_function=shutil.copy
    )
    work_dir = shutil.copytree(original_root / "work", tmp_path / "work")

    def list_clips(split):
        utts = read_table(work_dir / "data" / split / "utt2spk")
        return {utt: corpus / f"{utt.replace('-', '/')}.wav" for utt in utts}

    return SimpleNamespace(
        corpus=corpus, work_dir=work_dir, list_clips=list_clips, options=["--corpus", corpus]
    )


@pytest.fixture(scope="module")
def extractor_options(tmp_path_factory, pretrained_model):
    """Options for an untrained model. Its VAD is off, as it is unsuited to synthetic speech."""
    model_path = shutil.copy(pretrained_model, tmp_path_factory.mktemp("model") / "net.onnx")
    model_path.with_suffix(".conf").write_text("--all-frames=true\n")
    return ["--extractor", model_path]


def test_copy_recomputes_nothing_and_clip_swap_recomputes_eval(study, run_minimal_recipe):
    before = read_output_states(study.work_dir)
    tables = read_file_states(study.work_dir, "exp/results/*")
    run_minimal_recipe(study.work_dir, *study.options)
    assert read_output_states(study.work_dir) == before
    assert read_file_states(study.work_dir, "exp/results/*") == tables
    for scp in study.work_dir.glob("**/*.scp"):
        assert "/original" not in scp.read_text(), scp

    first_path, *_, last_path = study.list_clips("eval").values()
    for clip in (first_path, last_path):
        os.utime(clip, (1700000000,) * 2)
    run_minimal_recipe(study.work_dir, "--stop-stage", 0)
    old_scores = read_org_scores(study.work_dir)
    temp_path = first_path.rename(study.work_dir.parent / "temp")
    last_path.rename(first_path)
    temp_path.rename(last_path)
    run_minimal_recipe(study.work_dir)
    assert read_org_scores(study.work_dir) != old_scores
    assert read_output_states(study.work_dir)[1:3] == before[1:3]


def test_detects_changed_pipe_audio_from_any_directory(
    tmp_path, run_minimal_recipe, extractor_options
):
    write_speaker_clips(tmp_path / "project/wav", range(3))
    names = {
        f"s{s}-{d}-{t}": f"wav/s{s:02}/{d}/{t}.wav"
        for s in range(3)
        for d, t in SESSION_CLIP_INDICES
    }
    corpus, work_dir = tmp_path / "project/lists", tmp_path / "work"
    write_lines(corpus / "wav.scp", [f"{u} sox {name} -t wav - |" for u, name in names.items()])
    write_lines(corpus / "utt2spk", [f"{utt} {utt[:2]}" for utt in names])
    run_minimal_recipe(work_dir, "--corpus", corpus, *extractor_options, cwd=corpus.parent)
    before, old_scores = read_file_states(work_dir, "[de]*/**/*"), read_org_scores(work_dir)
    run_minimal_recipe(work_dir, cwd=tmp_path)
    assert read_file_states(work_dir, "[de]*/**/*") == before

    write_audio(corpus.parent / names["s0-0-0"], synthesise_clip(9, 0, 0, 1.2))
    run_minimal_recipe(work_dir, cwd=tmp_path)
    lines = zip(read_org_scores(work_dir).splitlines(), old_scores.splitlines(), strict=True)
    assert all((new != old) == ("s0-0-0" in new) for new, old in lines)


def test_detects_changed_audio_in_public_corpus(tmp_path, run_minimal_recipe, extractor_options):
    parts = {"dev-clean": (1, 2), "test-clean": (3, 4), "test-other": (5,)}
    for part, speakers in parts.items():
        write_speaker_clips(tmp_path / "LibriSpeech" / part, speakers, ".flac")
    work_dir = tmp_path / "work"
    run_minimal_recipe(work_dir, "--eg", "librispeech", "--corpus", tmp_path, *extractor_options)
    old_scores = read_org_scores(work_dir)
    write_audio(tmp_path / "LibriSpeech/test-other/s05/0/0.flac", synthesise_clip(9, 0, 0, 1.2))
    run_minimal_recipe(work_dir)
    assert read_org_scores(work_dir) != old_scores


def test_replaced_model_is_backed_up_and_restored_without_training(
    study, original_root, run_minimal_recipe, write_conf_dir, speech
):
    options = [*study.options, "--conf-dir", write_conf_dir(tdnn="--min-steps=5")]
    stderr = run_minimal_recipe(study.work_dir, *options, "--stop-stage", 4).stderr.decode()
    (backup_directory,) = study.work_dir.glob("exp/replaced/*")
    assert f"backed up in exp/replaced/{backup_directory.name}" in stderr
    original_embedding, retrained_embedding = (
        load_extractor(work_dir)(speech) for work_dir in (original_root / "work", study.work_dir)
    )
    np.testing.assert_array_equal(load_extractor(backup_directory)(speech), original_embedding)
    assert not np.array_equal(original_embedding, retrained_embedding)
    np.testing.assert_array_equal(
        load_plda_backend(backup_directory).mean, load_plda_backend(original_root / "work").mean
    )

    log_states = read_file_states(study.work_dir, "exp/log/train*")
    run_minimal_recipe(study.work_dir)
    assert read_file_states(study.work_dir, "exp/log/train*") == log_states
    assert read_org_scores(study.work_dir) == read_org_scores(original_root / "work")
    assert len(list(study.work_dir.glob("exp/replaced/*/model.safetensors"))) == 2


def test_rejected_run_changes_nothing(
    study, run_minimal_recipe, expect_error, write_conf_dir, tmp_path
):
    run_minimal_recipe(study.work_dir, *study.options, "--stop-stage", 0)
    before = read_file_states(study.work_dir, "[!.]*", "[de]*/**/*")
    write_speaker_clips(tmp_path / "one speaker", [0])
    conf_options = ["--conf-dir", write_conf_dir(tdnn="--min-steps=5")]
    assert "--stage" in run_minimal_recipe(
        study.work_dir, *conf_options, "--stage", 7, using=expect_error
    )
    invalid_corpus_options = ["--corpus", tmp_path / "one speaker"]
    assert "found 1 speaker" in run_minimal_recipe(
        study.work_dir, *conf_options, *invalid_corpus_options, using=expect_error
    )
    assert read_file_states(study.work_dir, "[!.]*", "[de]*/**/*") == before


def test_reports_all_bad_clips_and_skip_option_excludes_them(
    study, run_minimal_recipe, run_command
):
    train_paths, eval_paths = list(study.list_clips("train").values()), study.list_clips("eval")
    silent_utt = min(eval_paths)
    added_paths = [train_paths[0].with_stem(f"extra{n}") for n in range(3)]
    added_paths[0].write_bytes(b"not audio")
    added_paths[1].write_bytes(train_paths[0].read_bytes()[:1000])
    # With no babble/, any training clip may be drawn as babble.
    write_audio(added_paths[2], SILENCE)
    write_audio(silent_noise_path := study.corpus / "noise/silence.wav", SILENCE)
    write_audio(eval_paths[silent_utt], SILENCE)
    bad_paths = [*added_paths, silent_noise_path, eval_paths[silent_utt]]
    before = read_output_states(study.work_dir)
    result_states = read_file_states(study.work_dir, "exp/results/*", "settings.json")

    result = run_minimal_recipe(
        study.work_dir, *study.options, using=lambda *args: run_command(*args, status=1)
    )
    summary_line, *lines = result.stderr.decode().partition("error: ")[2].splitlines()
    assert "--skip-bad-clips" in summary_line
    assert sorted(line.split(": ")[0].strip() for line in lines) == sorted(map(str, bad_paths))
    assert b"stage 1" not in result.stdout
    assert read_file_states(study.work_dir, "exp/results/*", "settings.json") == result_states

    trials = read_trials(study.work_dir / "data/eval/trials")
    pairs = list(zip(trials.enrol, trials.test, strict=True))
    excluded_pairs = {pair for pair in pairs if silent_utt in pair}
    result = run_minimal_recipe(
        study.work_dir, *study.options, "--skip-bad-clips", "true", "--stop-stage", 9
    )
    results_directory = study.work_dir / "exp/results"
    details = [row["detail"].split(": ")[0] for row in read_tsv(results_directory / "left_out.tsv")]
    assert sorted(details) == sorted(map(str, bad_paths))
    excluded_rows = read_tsv(results_directory / "left_out_trials.tsv")
    assert {(row["enrol"], row["test"]) for row in excluded_rows} == excluded_pairs
    assert read_org_scores(study.work_dir).count("\n") == len(pairs) - len(excluded_pairs)
    sentence = f"5 clip(s) and {len(excluded_pairs)} trial(s)"
    page = (results_directory / "report.html").read_text()
    assert sentence in result.stdout.decode()
    assert sentence in page
    assert read_output_states(study.work_dir)[1:3] == before[1:3]
    assert "<audio" not in page  # Real speech is embedded only on request.


def test_archive_supplies_babble_and_bad_segments_are_reported_by_id(
    tmp_path, run_minimal_recipe, run_command
):
    entries, corpus = [], tmp_path / "c"
    with (tmp_path / "wav.ark").open("wb") as ark:
        for speaker, clip_index in product(range(6), range(2)):
            entries.append(f"s{speaker}-{clip_index} {ark.name}:{ark.tell()}")
            ark.write(encode_audio(synthesise_clip(speaker, clip_index, 0, 1.2)))
    write_lines(corpus / "train/wav.scp", entries)
    write_lines(corpus / "train/utt2spk", [f"{line[:4]} {line[:2]}" for line in entries])
    run_minimal_recipe(work_dir := tmp_path / "work", "--corpus", corpus, "--stop-stage", 3)
    assert "babble0.wav" in (work_dir / "data/train_aug/wav.scp").read_text()

    write_audio(call := tmp_path / "call.wav", Audio(np.tile(SILENCE.samples, 2), 16000))
    write_lines(corpus / "eval/wav.scp", [f"call {call}"])
    write_lines(corpus / "eval/segments", ["x-0 call 0 1", "y-0 call 1 2"])
    write_lines(corpus / "eval/utt2spk", ["x-0 x", "y-0 y"])
    stderr = run_minimal_recipe(
        work_dir, using=lambda *args: run_command(*args, status=1)
    ).stderr.decode()
    assert stderr.splitlines()[1:] == [
        f"  {utt}: {call}: contains no speech" for utt in ("x-0", "y-0")
    ]


def test_tones_noise_and_clicks_are_speechless_but_steady_vowels_are_not():
    time, rng = np.arange(32000) / 16000, np.random.default_rng(0)
    click = np.pad(rng.normal(0, 0.3, 400), 16000)
    for samples in (0.3 * np.sin(2 * np.pi * 440 * time), rng.normal(0, 0.05, 32000), click):
        assert is_speechless(Audio(samples.astype(np.float32), 16000), Mfcc(), EnergyVad())
    assert has_constant_level(vowels := synthesise_clip(0, 1, 0, 1.2))
    assert not is_speechless(vowels, Mfcc(), EnergyVad())


def test_enrolment_model_keeps_its_remaining_clips(tmp_path, run_minimal_recipe, extractor_options):
    write_speaker_clips(tmp_path / "c/eval", range(3))
    models = ["both s00/0/0.wav s00/0/1.wav", "single s01/0/0.wav"]
    write_lines(tmp_path / "c/eval_enroll.txt", models)
    trials = [
        f"{int(s == n)} {m} s0{s}/1/0.wav" for n, m in enumerate(("both", "single")) for s in (0, 1)
    ]
    write_lines(tmp_path / "c/eval_trials.txt", trials)
    for speaker in ("s00", "s01"):
        write_audio(tmp_path / f"c/eval/{speaker}/0/0.wav", SILENCE)
    work_dir, options = tmp_path / "work", [*extractor_options, "--skip-bad-clips=true"]
    run_minimal_recipe(work_dir, "--corpus", tmp_path / "c", *options)
    assert read_table(work_dir / "data/eval/model2utt") == {"both": "s00-0-1"}
    assert [line.split()[0] for line in read_org_scores(work_dir).splitlines()] == ["both"] * 2
    excluded_rows = read_tsv(work_dir / "exp/results/left_out_trials.tsv")
    assert [row["enrol"] for row in excluded_rows] == ["single"] * 2


def test_extractor_training_speakers_are_excluded_from_trials(
    original_root, tmp_path, run_minimal_recipe, expect_error
):
    def read_speakers(work_dir, split):
        return set(read_table(work_dir / "data" / split / "spk2utt"))

    training_speakers, work_dir = read_speakers(original_root / "work", "train"), tmp_path / "work"
    run_minimal_recipe(
        work_dir, "--corpus", original_root / "speech", "--extractor", original_root / "work"
    )
    held_out_speakers = {path.name for path in original_root.glob("speech/s*")} - training_speakers
    assert read_speakers(work_dir, "eval") == {
        name[:3] for name in read_org_scores(work_dir).split() if "s" in name
    }
    assert read_speakers(work_dir, "eval") == held_out_speakers
    excluded_rows = read_tsv(work_dir / "exp/results/left_out.tsv")
    assert {row["detail"] for row in excluded_rows} == training_speakers

    # The list of training speakers is copied with the model, and applies to a user's trials too.
    model_copy = shutil.copytree(work_dir / "exp/wide-own", tmp_path / "model")
    for speaker in training_speakers:
        shutil.copytree(original_root / "speech" / speaker, tmp_path / "overlap/eval" / speaker)
    pairs = combinations(
        [f"{s}/{session}/0.wav" for s in training_speakers for session in (0, 1)], 2
    )
    write_lines(
        tmp_path / "overlap/eval_trials.txt", [f"{int(a[:3] == b[:3])} {a} {b}" for a, b in pairs]
    )
    options = ["--corpus", tmp_path / "overlap", "--extractor", model_copy]
    message = run_minimal_recipe(tmp_path / "w", *options, using=expect_error)
    assert "speakers that the extractor was trained on" in message


def test_narrowband_eval_clips_are_excluded_from_org_condition(
    tmp_path, run_minimal_recipe, extractor_options, read_eer_table
):
    for speaker, session in product(range(3), range(6)):
        audio = synthesise_clip(speaker, session, 0, 1.2)
        write_audio(
            tmp_path / f"c/eval/s{speaker}/{session}/0.wav",
            Narrow()(audio) if session > 1 else audio,
        )
    run_minimal_recipe(
        work_dir := tmp_path / "work", "--corpus", tmp_path / "c", *extractor_options
    )
    assert read_eer_table(work_dir)["A"]["channel"] == "real"
    scored_utts = [field for field in read_org_scores(work_dir).split() if "s" in field]
    assert {utt.split("-")[1] for utt in scored_utts} == {"0", "1"}


def test_copied_embedding_directory_reads_local_ark(tmp_path):
    def write_embedding(directory, value):
        directory.mkdir(exist_ok=True)
        with (directory / "xvector.ark").open("wb") as file:
            writer = ArkWriter(file, directory / "xvector.ark")
            writer.write(f"u{value % 2}", np.full(3, value, np.float32))
        write_lines(directory / "xvector.scp", [" ".join(row) for row in writer.index.items()])
        return (directory / "xvector.scp").read_text()

    write_embedding(tmp_path / "vec", 1)
    copy_directory = shutil.copytree(tmp_path / "vec", tmp_path / "copy")
    lines = write_embedding(tmp_path / "vec", 3), write_embedding(tmp_path / "other", 4)
    assert read_embeddings(copy_directory / "xvector.scp")[1].tolist() == [[1, 1, 1]]
    # An scp that was filtered or merged into a directory does not refer to that directory's ark.
    (copy_directory / "subset.scp").write_text(lines[0])
    assert read_embeddings(copy_directory / "subset.scp")[1][:, 0].tolist() == [3]
    (tmp_path / "other/xvector.scp").write_text("".join(lines))
    assert read_embeddings(tmp_path / "other/xvector.scp")[1][:, 0].tolist() == [3, 4]
    shutil.rmtree(tmp_path / "vec")
    assert read_embeddings(copy_directory / "xvector.scp")[1].tolist() == [[1, 1, 1]]


def test_random_edits_moves_and_kills_match_reference_run(capsys):
    runpy.run_path(Path(__file__).with_name("random_reruns.py"))["main"](1, 1, 2)
    assert "matches the reference run" in capsys.readouterr().out
