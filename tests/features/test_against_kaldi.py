from dataclasses import replace

import kaldi_io
import numpy as np
import pytest
import torch

from bwe.audio import Audio, write_audio
from bwe.features import EnergyVad, Mfcc, Normaliser, add_deltas
from bwe.features.differentiable import (
    compute_chunk_features,
    compute_power_spectra,
    compute_spectra_and_energies,
)
from bwe.util.options import build_settings, read_options, to_args


@pytest.fixture
def run_kaldi(tmp_path, run_command):
    """Run a Kaldi binary on one matrix or waveform."""

    def run_kaldi(value, *command, read=kaldi_io.read_mat_ark):
        if isinstance(value, Audio):
            write_audio(tmp_path / "a.wav", value)
            source = "scp:echo a a.wav |"
        else:
            kaldi_io.write_mat(str(tmp_path / "in.ark"), value, "a")
            source = "ark:in.ark"
        run_command(*command, source, "ark:out.ark", cwd=tmp_path)
        return dict(read(str(tmp_path / "out.ark")))["a"]

    return run_kaldi


@pytest.mark.parametrize("conf_name", ["mfcc.conf", "mfcc_8k.conf"])
@pytest.mark.parametrize("length", [401, 1679, 1680, 32000])
def test_mfcc_matches_kaldi_with_default_conf(run_kaldi, repo_root, speech, conf_name, length):
    mfcc = replace(build_settings(Mfcc, read_options(repo_root / "conf" / conf_name)), dither=0)
    audio = speech.resample(mfcc.sample_frequency).quantise()
    audio = Audio(audio.samples[:length], audio.rate)
    expected = run_kaldi(
        audio, "compute-mfcc-feats", f"--config={repo_root / 'conf' / conf_name}", "--dither=0"
    )
    np.testing.assert_allclose(mfcc(audio), expected, atol=5e-3)  # float32; values reach 100


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window_type": "hamming", "frame_length": 32, "high_freq": -200},
        {"frame_shift": 20, "snip_edges": False, "use_energy": False, "cepstral_lifter": 0},
    ],
)
def test_mfcc_matches_kaldi_with_other_options(run_kaldi, speech, options):
    mfcc = Mfcc(dither=0, **options)
    np.testing.assert_allclose(
        mfcc(speech), run_kaldi(speech, "compute-mfcc-feats", *to_args(mfcc)), atol=5e-3
    )


def test_dither_is_deterministic_and_matches_kaldi_energy(run_kaldi):
    silence = Audio(np.zeros(160000, np.float32), 16000)
    np.testing.assert_array_equal(Mfcc()(silence), Mfcc()(silence))
    expected = run_kaldi(silence, "compute-mfcc-feats").mean(axis=0)
    assert Mfcc()(silence)[:, 0].mean() == pytest.approx(expected[0], abs=0.03)


@pytest.mark.parametrize(
    "vad", [EnergyVad(), EnergyVad(5.5, 0.5, 2, 0.12), EnergyVad(9, 0.5, 5, 0.5)]
)
def test_vad_matches_kaldi(run_kaldi, vad):
    energy = np.random.default_rng(0).normal(7, 5, (600, 2)).astype(np.float32)
    energy[:300] += 8
    expected = run_kaldi(energy, "compute-vad", *to_args(vad), read=kaldi_io.read_vec_flt_ark)
    assert 0 < expected.mean() < 1
    np.testing.assert_array_equal(vad(energy), expected)


@pytest.mark.parametrize("frame_count", [1, 150, 300, 301, 900])
def test_cmn_and_deltas_match_kaldi(run_kaldi, frame_count):
    features = np.random.default_rng(frame_count).normal(5, 10, (frame_count, 4)).astype(np.float32)
    expected = run_kaldi(features, "apply-cmvn-sliding", "--center=true", "--cmn-window=300")
    np.testing.assert_allclose(Normaliser()(features), expected, atol=1e-4)
    np.testing.assert_allclose(
        add_deltas(features, 2), run_kaldi(features, "add-deltas"), atol=1e-4
    )


def test_differentiable_front_end_matches_numpy(speech):
    mfcc, normaliser = Mfcc(dither=0), Normaliser(delta_order=1)
    audio = Audio(speech.samples[:32000], speech.rate)
    actual = compute_chunk_features(
        mfcc, normaliser, *compute_spectra_and_energies(mfcc, torch.from_numpy(audio.samples)[None])
    )
    np.testing.assert_allclose(actual[0], normaliser(mfcc(audio)), atol=5e-3)


def test_power_gradient_matches_finite_differences():
    frames = torch.randn(3, 12, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    assert torch.autograd.gradcheck(lambda x: compute_power_spectra(x, 16), frames.requires_grad_())
