"""Embedding spaces, degenerate models, unusable clips, renamed files, pickling and telemetry."""

import json
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import bwe
from bwe.audio import Audio, write_audio
from bwe.cli import score as score_cli
from bwe.commands.diarise import write_diarisation
from bwe.data import DataDir, read_table, tools
from bwe.data.ark import read_embeddings
from bwe.data.trials import Trials, read_scores
from bwe.embed.function import FunctionExtractor
from bwe.errors import BweError
from bwe.graphs.torch_module import OnnxModule
from bwe.models.space import get_space, is_student
from bwe.system import embed_data_dir, load_backend, load_extractor, load_scorer

RELEASE = Path(__file__).parents[1] / "stored/16ec67e"
FIRST_PAIR = np.array([0]), np.array([0])


@pytest.fixture
def clips(tmp_path, speech):
    for index in range(4):
        start = index * speech.rate // 2
        clip = Audio(speech.samples[start : start + 2 * speech.rate], speech.rate)
        write_audio(tmp_path / f"clips/{index}.wav", clip)
    return tmp_path / "clips"


def run_cli(command, *args):
    CliRunner().invoke(command, list(map(str, args)), catch_exceptions=False)


def test_rejects_back_end_and_merged_scp_of_other_space(tmp_path, clips, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(RELEASE / "teacher.onnx", "other.onnx")
    Path("other.conf").write_text("--front-end=wespeaker\n--low-freq=100\n")
    embed_data_dir(RELEASE / "teacher.onnx", clips, "teacher")
    embed_data_dir("other.onnx", clips, "other")
    Path("trials").write_text("0.wav 1.wav\n")
    Path("utt2spk").write_text("0.wav a\n1.wav a\n2.wav b\n3.wav b\n")
    with pytest.warns(UserWarning, match="too few"):
        run_cli(score_cli.train_backend, "teacher", "utt2spk", "plda")
    for system in (RELEASE / "student", "plda"):
        run_cli(score_cli.score, "--system", system, "trials", "teacher", "scores")
        with pytest.raises(BweError, match="other: is not in the embedding space"):
            run_cli(score_cli.score, "--system", system, "trials", "other", "scores")
    lines = [Path(name, "xvector.scp").read_text().splitlines() for name in ("teacher", "other")]
    Path("merged.scp").write_text(f"{lines[0][0]}\n{lines[1][1]}\n")
    with pytest.raises(BweError, match="different spaces"):
        run_cli(score_cli.score, "trials", "merged.scp", "scores")


def test_back_end_accepts_embeddings_of_exported_network(tmp_path, clips):
    (tmp_path / "trials").write_text("0.wav 1.wav\n")
    embed_data_dir(RELEASE / "work/exp/wide/final.raw", clips, tmp_path / "x")
    paths = (tmp_path / name for name in ("trials", "x", "scores"))
    run_cli(score_cli.score, "--system", RELEASE / "work", *paths)


def test_student_is_recognised_under_any_name(tmp_path, narrowband_speech, pretrained_model):
    directory = shutil.copytree(RELEASE / "student", tmp_path / "wide-own")
    (directory / "student.conf").write_text("--front-end=wespeaker\n--low-freq=100\n")
    expected = load_extractor(directory)
    expected_identity, expected_space = expected.identity, get_space(expected)
    (directory / "student.onnx").rename(directory / "model.onnx")
    actual, notes = load_extractor(directory), []
    assert (actual.identity, get_space(actual)) == (expected_identity, expected_space)
    write_audio(tmp_path / "call.wav", narrowband_speech)
    embed_data_dir(directory, tmp_path / "call.wav", tmp_path / "x", notes.append)
    assert not any("is narrowband" in note for note in notes)

    assert not is_student(load_extractor(shutil.copy(pretrained_model, directory / "net.onnx")))
    assert not is_student(load_extractor(shutil.copy(pretrained_model, tmp_path / "student.onnx")))
    onnx.save(OnnxModule(pretrained_model, "embedding").to_onnx(), tmp_path / "tuned.onnx")
    assert is_student(load_extractor(tmp_path / "tuned.onnx"))


@pytest.mark.parametrize(("bias", "message"), [(0, "only zeros"), (1, "the same embedding")])
def test_rejects_constant_model(tmp_path, clips, write_onnx, bias, message):
    text = """(float[B, T, 80] feats) => (float[B, 80] embs) {
        peak = ReduceMax<axes = [1], keepdims = 0>(feats)
        zeros = Sub(peak, peak)
        embs = Add(zeros, bias)
    }"""
    model_path = write_onnx(tmp_path / "m.onnx", text, bias=np.full(80, bias, np.float32))
    with pytest.raises(BweError, match=message):
        embed_data_dir(model_path, clips, tmp_path / "x", skip_bad_clips=True)
    with pytest.raises(BweError, match=message):
        bwe.load_model(lambda _: np.full(8, bias)).extract_embedding(clips / "0.wav")


def test_unusable_clips_are_found_before_extraction_or_skipped(tmp_path, clips):
    def embed_samples(samples):
        input_lengths.append(len(samples))
        return samples[:8]

    input_lengths, notes = [], []
    (clips / "empty.wav").touch()
    ring_tone = 0.2 * np.sin(2 * np.pi * 425 * np.arange(32000) / 8000)
    write_audio(clips / "ring.wav", Audio.from_array(ring_tone, 8000))
    with pytest.raises(BweError, match=r"(?s)empty\.wav.*ring\.wav.*2 of 6.*--skip-bad-clips"):
        embed_data_dir(embed_samples, clips, tmp_path / "x")
    assert not input_lengths
    embed_data_dir(embed_samples, clips, tmp_path / "x", notes.append, skip_bad_clips=True)
    assert read_embeddings(tmp_path / "x/xvector.scp")[0] == [f"{i}.wav" for i in range(4)]
    assert "empty.wav" in notes[-1]
    assert "ring.wav" in notes[-1]

    with pytest.raises(BweError, match=r"empty\.wav"):
        write_diarisation(embed_samples, clips, tmp_path / "turns", progress=pytest.fail)


def test_embed_command_skips_bad_clips(tmp_path, clips, pretrained_model, run_command):
    (clips / "empty.wav").touch()
    result = run_command(
        "bwe", "embed", "--system", pretrained_model, "--skip-bad-clips", clips, tmp_path / "x"
    )
    assert b"skipped 1 of 5 clips" in result.stderr
    assert read_embeddings(tmp_path / "x/xvector.scp")[0] == [f"{i}.wav" for i in range(4)]


def test_failed_command_keeps_finished_and_previous_embeddings(tmp_path, clips, pretrained_model):
    output_directory = tmp_path / "x"
    embed_data_dir(pretrained_model, clips, output_directory)
    wav_scp = {"a": str(clips / "0.wav"), "b": "false |"}
    DataDir({"wav.scp": wav_scp, "utt2spk": {"a": "a", "b": "b"}}).write(tmp_path / "data")
    with pytest.raises(BweError, match=r"other embeddings are in .*incomplete"):
        embed_data_dir(pretrained_model, tmp_path / "data", output_directory)
    keys, embeddings = read_embeddings(output_directory / "incomplete/xvector.scp")
    assert keys == ["a"]
    assert (embeddings[0] == read_embeddings(output_directory / "xvector.scp")[1][0]).all()


@pytest.mark.parametrize("name", ["student", "student/student.onnx", "teacher.onnx", "work"])
def test_load_backend_scores_every_system(name, speech, narrowband_speech):
    extractor = load_extractor(RELEASE / name)
    arguments = extractor(speech)[None], extractor(narrowband_speech)[None], FIRST_PAIR
    assert load_backend(RELEASE / name).score(*arguments) == load_scorer(RELEASE / name)(*arguments)


def test_used_extractors_run_in_process_pool(speech):
    exp = RELEASE.with_name("874edf7") / "work/exp"
    systems = (
        RELEASE / "student",
        exp / "wide-ivector",
        exp / "wide-resnet34/model.onnx",
        exp.parent,
    )
    extractors = [load_extractor(system, all_frames=True) for system in systems]
    extractors.append(FunctionExtractor(np.sort).copy_without_vad())
    expected = [extractor(speech) for extractor in extractors]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for extractor, embedding in zip(extractors, expected, strict=True):
            np.testing.assert_allclose(pool.submit(extractor, speech).result(), embedding, 0, 1e-4)


def test_unpickling_rejects_modified_model(tmp_path, pretrained_model):
    content = pickle.dumps(load_extractor(path := shutil.copy(pretrained_model, tmp_path)))
    os.utime(path, ns=(0, 0))
    with pytest.raises(BweError, match="was modified"):
        pickle.loads(content)


def test_misnamed_conf_file_is_reported(tmp_path, pretrained_model):
    (tmp_path / "net.onnx.conf").write_text("--sample-frequency=8000\n")
    with pytest.raises(BweError, match=r"net\.onnx\.conf: .*rename it to net\.conf"):
        load_extractor(shutil.copy(pretrained_model, tmp_path))


def test_reads_infinite_scores(tmp_path):
    (tmp_path / "scores").write_text("a b inf\na c -Infinity\n")
    trials = Trials.from_pairs(["a", "a"], ["b", "c"], [True, False])
    assert read_scores(tmp_path / "scores", trials).tolist() == [np.inf, -np.inf]


@pytest.mark.parametrize(
    "header", ["utt spk", "utterance_id,speaker_id", '"File name";"Speaker ID"', "# uttId\tspkId"]
)
def test_header_row_is_skipped(tmp_path, header):
    (tmp_path / "utt2spk").write_text(f"{header}\na-1 a\n")
    (tmp_path / "wav.scp").write_text("a-1 a.wav\n")
    assert DataDir.read(tmp_path).utt2spk == {"a-1": "a"}
    with pytest.raises(BweError, match="utt2spk:1: is a header row"):
        tools.validate(tmp_path)


@pytest.mark.parametrize("text", ["utt spk\n", "call client\ncall2 client\n", "utt1 spk\na b\n"])
def test_entry_that_resembles_header_is_kept(tmp_path, text):
    (tmp_path / "utt2spk").write_text(text)
    assert len(read_table(tmp_path / "utt2spk")) == text.count("\n")


def test_importing_bwe_disables_telemetry(tmp_path):
    script = """import bwe, json, onnxruntime, huggingface_hub.constants as constants
print(json.dumps(constants.HF_HUB_DISABLE_TELEMETRY))
from bwe.features.speech import compute_speech_probabilities
compute_speech_probabilities(bwe.Audio.from_array([0.0] * 512, 16000))"""
    env = {"HOME": str(tmp_path), "PYTHONPATH": str(Path(bwe.__file__).parents[1])}
    assert json.loads(subprocess.check_output([sys.executable, "-c", script], env=env))
    assert not list(tmp_path.iterdir())
