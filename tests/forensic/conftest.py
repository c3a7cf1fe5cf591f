from itertools import product

import numpy as np
import pytest

from bwe.audio import Audio, write_audio
from bwe.audio.spectra import power_spectra
from bwe.forensic.comparer import Comparer
from bwe.recipe.corpora.demo import synthesise_clip


@pytest.fixture(scope="session")
def embed_spectrum():
    """A fast extractor that a shared distortion deceives: the ripple of the long-term spectrum."""

    def embed_spectrum(samples):
        levels = np.log(power_spectra(samples, 512, 256).mean(axis=0)[:240] + 1e-7)
        return np.diff(levels.reshape(-1, 2).mean(axis=1))

    return embed_spectrum


@pytest.fixture(scope="session")
def calibration_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("calibration")
    for speaker, session in product(range(12), range(2)):
        clip = synthesise_clip(speaker + 100, session, 0, 2)
        write_audio(directory / f"s{speaker}/{session}/0.wav", clip)
    return directory


@pytest.fixture(scope="session")
def comparer(embed_spectrum, calibration_directory):
    return Comparer.load(embed_spectrum, calibration=calibration_directory)


@pytest.fixture(scope="session")
def call_comparer(call_factory, tmp_path_factory):
    """An accurate system, calibrated on single sides of generated calls."""
    directory = tmp_path_factory.mktemp("call_calibration")
    for speaker, take in product(range(100, 112), range(2)):
        speech = Audio(call_factory.synthesise_speech(speaker, take), 8000)
        write_audio(directory / f"s{speaker}/{take}/0.wav", speech)
    return Comparer.load(call_factory.teacher, calibration=directory)


@pytest.fixture
def save_call(call_factory, save_audio):
    """Write 4 s of each (speaker, take) in turn, for `call_comparer`."""

    def save_call(name, *turns):
        samples = np.concatenate([call_factory.synthesise_speech(*turn) for turn in turns])
        return save_audio(name, Audio(samples, 8000))

    return save_call


@pytest.fixture
def save_audio(tmp_path, monkeypatch):
    """Write audio under a name that is relative to the working directory, and return the name."""
    monkeypatch.chdir(tmp_path)

    def save_audio(name, audio):
        write_audio(tmp_path / name, audio)
        return name

    return save_audio


@pytest.fixture
def compare_pair(comparer, save_audio):
    def compare_pair(first, second, comparer=comparer):
        return comparer.compare(save_audio("a.wav", first), [save_audio("b.wav", second)])[1][0]

    return compare_pair
