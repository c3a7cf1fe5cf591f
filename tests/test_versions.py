"""A change in a component's output requires a new version, or work dirs keep stale results.

When a case fails, increment its version, and put the new statistics in versions.json.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from bwe.audio import Audio, write_audio
from bwe.augment import CHANNELS, Mix, Narrow, Resample, Reverb, Speed, synthetic
from bwe.enhance import Enhance
from bwe.extend import METHODS, get_extender_class
from bwe.features import EnergyVad, Fbank, Mfcc, Normaliser
from bwe.features import speech as detector
from bwe.models.load import load_extractor
from bwe.pipe.entry import Pipe
from bwe.pipe.reading import SOURCE_VERSION
from bwe.pipe.transforms import TRANSFORMS, Cut

PINS = json.loads(Path(__file__).with_name("versions.json").read_text())
EXTERNAL_CODECS = {"narrow opus", "narrow amr", "narrow gsm", "narrow g723", "narrow g726"}


def compute_statistics(values, with_projections):
    """Return the size and RMS of `values`, and three random projections if `with_projections`."""
    flat = np.asarray(values, float).ravel()
    projections = np.random.default_rng(0).standard_normal((3 * with_projections, len(flat))) @ flat
    return [len(flat), flat.std(), *projections / np.sqrt(len(flat))]


@pytest.fixture(scope="module")
def cases(tmp_path_factory, speech, narrowband_speech, pretrained_model):
    directory = tmp_path_factory.mktemp("audio")
    padded = Audio(np.pad(speech.samples, 32000), 16000)
    quiet = Audio(speech.samples / 30, 16000)
    for name, audio in {
        "room": synthetic.generate_room(0),
        "noise": synthetic.generate_noise(0),
        "q": quiet,
    }.items():
        write_audio(directory / f"{name}.wav", audio)
    transforms = {
        "cut": Cut(0.5, 1.25),
        "enhance": Enhance(),
        "mix": Mix(str(directory / "noise.wav"), 5, 0.5, 1),
        "resample": Resample(11025),
        "reverb": Reverb(str(directory / "room.wav")),
        "speed": Speed(1.1),
    }
    assert {*transforms, "narrow"} == TRANSFORMS.keys()
    transforms |= {f"narrow {channel}": Narrow(channel) for channel in CHANNELS}
    transform_cases = {n: (t.version, lambda t=t: t(speech).samples) for n, t in transforms.items()}
    extenders = {method: get_extender_class(method)() for method in METHODS}
    transform_cases |= {
        m: (e.version, lambda e=e: e(narrowband_speech).samples) for m, e in extenders.items()
    }
    extractor = load_extractor(pretrained_model, all_frames=True)
    return transform_cases | {
        "source": (
            SOURCE_VERSION,
            lambda: Pipe(str(directory / "q.wav")).load_audio().samples,
        ),
        "mfcc": (Mfcc.version, lambda: Mfcc()(speech)),
        "fbank": (Fbank.version, lambda: Fbank()(speech)),
        "normalised": (Mfcc.version, lambda: Normaliser(2)(Mfcc()(speech))),
        "vad": (EnergyVad.version, lambda: EnergyVad()(Mfcc()(padded))),
        "speech": (
            detector.VERSION,
            lambda: detector.find_speech_spans(sample_speech_probabilities()),
        ),
        "onnx": (extractor.version, lambda: extractor(speech)),
    }


def sample_speech_probabilities():
    return np.random.default_rng(0).random(80).repeat(9) ** 3


def test_every_case_is_pinned(cases):
    assert cases.keys() == PINS.keys()


@pytest.mark.parametrize("name", PINS)
def test_output_matches_pinned_version(request, cases, name):
    if name == "narrow amr":
        request.getfixturevalue("amr_encoder")
    (version, compute_output), (pinned_version, size, rms, *projections) = cases[name], PINS[name]
    # A one-bit difference in the input changes the whole waveform from an external codec.
    actual = compute_statistics(compute_output(), name not in EXTERNAL_CODECS)
    assert (version, actual[0]) == (pinned_version, size)
    tolerance = 0.02 if name in EXTERNAL_CODECS else 0.001
    np.testing.assert_allclose(actual[1:], [rms, *projections], atol=tolerance * rms)
