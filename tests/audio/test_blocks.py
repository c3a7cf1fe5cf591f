"""Block processing of long recordings must match a single pass, and use bounded memory."""

import sys

import numpy as np
import pytest
import soundfile
import soxr

from bwe.audio import Audio, blocks, read_audio, write_audio
from bwe.augment import Narrow
from bwe.enhance import Enhance, networks
from bwe.extend import get_extender_class, lpas
from bwe.extend.cvae import model
from bwe.extend.neural.runtime import extend_with_crossfade
from bwe.features import Mfcc, Normaliser, normalise

UNLIMITED_SIZE = 10**9


@pytest.fixture(scope="module")
def long_speech(speech):
    """150 s of speech, which exceeds `blocks.BLOCK_SIZE`, with a rising gain."""
    samples = np.resize(speech.samples, 150 * 16000)
    return Audio(samples * np.linspace(0.2, 1, len(samples), dtype=np.float32), 16000).quantise()


@pytest.fixture(autouse=True)
def low_memory_limit(monkeypatch):
    monkeypatch.setattr(blocks, "MAX_MEMORY_BYTES", 1 << 20)


def test_blockwise_resampling_matches_soxr(long_speech):
    for rate in (8000, 44100):
        expected = soxr.resample(long_speech.samples, 16000, rate, "HQ")
        np.testing.assert_array_equal(long_speech.resample(rate).samples, expected)


@pytest.mark.parametrize("suffix", ["flac", "mp3"])
def test_blockwise_reading_matches_soundfile(tmp_path, long_speech, suffix):
    soundfile.write(path := tmp_path / f"a.{suffix}", long_speech.samples, 16000)
    np.testing.assert_allclose(
        read_audio(path).samples, soundfile.read(path, dtype="float32")[0], atol=1e-6
    )


@pytest.mark.parametrize("method", ["shift", "nbwe", "lpas", "cvae", "enhance"])
def test_blockwise_transform_matches_single_block(monkeypatch, long_speech, method):
    transform = Enhance() if method == "enhance" else get_extender_class(method)()
    audio = (
        Audio(long_speech.samples[: 40 * 16000], 16000)
        if method == "enhance"
        else Narrow()(long_speech)
    )
    blockwise = transform(audio).samples
    monkeypatch.setattr(blocks, "BLOCK_SIZE", UNLIMITED_SIZE)
    for module in (lpas, model, networks):
        monkeypatch.setattr(module, "_BLOCK_SAMPLES", UNLIMITED_SIZE)
    np.testing.assert_allclose(blockwise, transform(audio).samples, atol=0.5 / 32768)


def test_crossfade_of_identity_blocks_preserves_samples(long_speech):
    output = extend_with_crossfade(lambda block, first_frame: block.copy(), long_speech.samples)
    np.testing.assert_allclose(output, long_speech.samples, atol=1e-6)


@pytest.mark.parametrize("window", [300, UNLIMITED_SIZE])
def test_blockwise_features_match_single_block(monkeypatch, long_speech, window):
    mfcc, normaliser = Mfcc(snip_edges=False), Normaliser(2, window)
    monkeypatch.setattr(normalise, "_BLOCK_FRAMES", 1000)
    blockwise = normaliser(mfcc(long_speech))
    monkeypatch.setattr(blocks, "BLOCK_SIZE", UNLIMITED_SIZE)
    features = normalise.add_deltas(mfcc(long_speech), 2)
    np.testing.assert_allclose(
        blockwise, features - normalise.compute_sliding_means(features, window), atol=1e-4
    )


def test_embedding_one_hour_uses_less_memory_than_its_samples(
    tmp_path, work_dir, narrowband_speech, run_command
):
    write_audio(tmp_path / "a.wav", Audio(np.resize(narrowband_speech.samples, 3600 * 8000), 8000))
    (tmp_path / "wav.scp").write_text("a bwe extend --method nbwe a.wav - |\n")
    (tmp_path / "utt2spk").write_text("a a\n")
    peak_memory_script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    result = run_command(
        sys.executable,
        "-c",
        peak_memory_script,
        "bwe",
        "embed",
        "--system",
        work_dir,
        ".",
        "v",
        cwd=tmp_path,
    )
    assert int(result.stdout) * 1024 < 3600 * 16000 * 4
