import json

import numpy as np
import pesq
import pystoi
import pytest
import scipy.signal
from click.testing import CliRunner

from bwe.audio import Audio, write_audio
from bwe.cli import bwe
from bwe.errors import BweError
from bwe.metrics import pesq_child
from bwe.metrics.quality import compute_high_band_distances, compute_lsd, quality, quality_of_paths


def test_distances_match_closed_form_for_constant_gain(speech):
    loud = 30 * speech.samples  # Well above the power floor.
    assert compute_lsd(loud, 10 * loud) == pytest.approx(2, abs=1e-3)
    expected = {"hb_lsd_db": 10 * np.log10(4), "cosh": (4 + 1 / 4) / 2 - 1}
    assert compute_high_band_distances(loud, 2 * loud) == pytest.approx(expected, rel=1e-3)


def test_command_matches_reference_libraries(tmp_path, speech, narrowband_speech, monkeypatch):
    monkeypatch.chdir(tmp_path)
    upsampled = narrowband_speech.resample(16000).quantise()
    write_audio(tmp_path / "ref/a.flac", speech)
    write_audio(tmp_path / "deg/a.wav", upsampled)
    x, y = speech.samples, upsampled.samples
    spectra = (256 * scipy.signal.stft(s, 1, "hann", 512, 384, boundary=None)[2] for s in (x, y))
    a, b = (np.log10(np.maximum(abs(spectrum) ** 2, 1e-8)) for spectrum in spectra)
    expected = {
        "pesq": pesq.pesq(16000, x, y, "wb"),
        "stoi": pystoi.stoi(x, y, 16000),
        "lsd": np.sqrt(((a - b) ** 2).mean(axis=0)).mean(),
    }
    for pair in (("ref/a.flac", "deg/a.wav"), ("ref", "deg")):
        result = CliRunner().invoke(bwe, ["quality", *pair, "--json"], catch_exceptions=False)
        assert json.loads(result.stdout) == pytest.approx(expected, abs=1e-3)


def test_silent_reference_is_skipped_and_counted(tmp_path, speech):
    clip, notes = Audio(speech.samples[:24000], 16000), []
    dither = np.random.default_rng(0).integers(-1, 2, 24000, np.int16)
    for name, samples in {"a": clip.samples, "silent": 0 * dither, "dither": dither}.items():
        write_audio(tmp_path / f"ref/{name}.wav", Audio(samples, 16000))
        write_audio(tmp_path / f"deg/{name}.wav", clip)
    result = quality_of_paths(f"{tmp_path}/ref", f"{tmp_path}/deg", notes.append)
    assert result == pytest.approx({"pesq": 4.64, "stoi": 1, "lsd": 0, "left_out": 2}, abs=0.01)
    assert [note.partition(",")[0] for note in notes] == ["2 of 3 pairs are skipped"]
    with pytest.raises(BweError, match=r"dither\.wav: is silent"):
        quality_of_paths(tmp_path / "ref/dither.wav", tmp_path / "deg/dither.wav")


def test_short_clip_has_no_pesq_or_stoi(speech):
    short_clip = Audio(speech.samples[:160], 16000)
    assert quality(short_clip, short_clip) == {"pesq": None, "stoi": None, "lsd": 0}


def test_rejects_mismatched_lengths(speech):
    with pytest.raises(BweError, match="time-aligned"):
        quality(speech, Audio(speech.samples[:16000], 16000))


def test_pesq_child_crash_loses_only_one_segment(speech):
    pesq_child._start_child_process().kill()
    assert np.isnan(pesq_child.compute_segment_pesq(speech.samples, speech.samples))
    assert pesq_child.compute_segment_pesq(speech.samples, speech.samples) > 4.5
