"""The measured condition of a recording, against the channel that produced it."""

import io

import numpy as np
import pytest
import soundfile

from bwe.audio import Audio
from bwe.audio.bandwidth import is_narrowband
from bwe.augment import Narrow
from bwe.augment.channel import Channel
from bwe.augment.codecs import Codec
from bwe.errors import BweError
from bwe.forensic.codec import probe_codec
from bwe.forensic.condition import Noise, RecordingCondition
from bwe.forensic.speech import find_speech
from bwe.recipe.corpora.demo import synthesise_clip

NOISE = np.random.default_rng(0).standard_normal(64000, np.float32)


def join_samples(*parts):
    return Audio(np.concatenate(parts).astype(np.float32), 16000).quantise()


def clip_peaks(samples, fraction):
    limit = np.quantile(abs(samples), 1 - fraction)
    return samples.clip(-limit, limit)


DISTORTED_CALLS = {
    "clipped": lambda call: join_samples(clip_peaks(call.resample(16000).samples, 0.002)),
    "after a burst": lambda call: join_samples(NOISE[:2400] / 20, call.resample(16000).samples),
    "held": lambda call: join_samples(call.samples.repeat(2)),
    "interpolated": lambda call: join_samples(
        np.interp(np.arange(64000) / 2, range(32000), call.samples)
    ),
}


@pytest.mark.parametrize("name", DISTORTED_CALLS)
def test_artefacts_above_4_khz_leave_a_call_narrowband(narrowband_speech, name):
    assert is_narrowband(DISTORTED_CALLS[name](narrowband_speech))


def test_clipped_wideband_speech_keeps_its_high_band(speech):
    assert not is_narrowband(join_samples(clip_peaks(speech.samples, 0.1)))


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
@pytest.mark.parametrize(("channel", "band"), [("plain", "narrow"), ("g711", "telephone")])
def test_measures_band_at_any_sample_rate(speech, rate, channel, band):
    assert (
        RecordingCondition.measure(Narrow(channel)(speech).resample(rate).quantise()).band == band
    )


@pytest.mark.parametrize(
    ("rate", "band"), [(6000, "2500"), (11025, "5000"), (14000, "6500"), (16000, "wide")]
)
def test_limits_band_to_the_step_below_its_edge(speech, rate, band):
    condition = RecordingCondition.measure(speech.resample(rate).resample(48000).quantise())
    assert condition.band == band
    limited = condition.limit_band(speech)
    power = abs(np.fft.rfft(limited.samples * np.hanning(len(limited.samples)))) ** 2
    outside = np.fft.rfftfreq(len(limited.samples), 1 / limited.rate) > condition.edge_hz + 300
    assert power[outside].sum() < 1e-6 * power.sum()


@pytest.mark.parametrize("seed", range(4))
def test_noise_is_added_and_measured_at_its_snr_and_slope(seed):
    rng, clean = np.random.default_rng(seed), synthesise_clip(seed, 0, 0, 4)
    expected = Noise(rng.uniform(0, 10), rng.choice([0, -3, -6]))
    source = RecordingCondition(noise=Noise(np.inf, 0))
    noisy = RecordingCondition(noise=expected).build_channel(source, seed)(clean)
    speech, noise = (  # At 4 s, 300–3400 Hz are these bins.
        np.sum(abs(np.fft.rfft(part)[1200:13600]) ** 2)
        for part in (clean.samples, noisy.samples - clean.samples)
    )
    assert 10 * np.log10(speech / noise) == pytest.approx(expected.snr_db, abs=0.5)
    assert Noise.measure(noisy).snr_db == pytest.approx(expected.snr_db, abs=3)  # Half a step.
    assert Noise.measure(noisy).quantise().slope_db == expected.slope_db


def test_clipping_is_measured_and_simulated(speech):
    source = RecordingCondition.measure(speech)
    case = RecordingCondition.measure(join_samples(clip_peaks(speech.samples, 0.1))).quantise()
    assert (source.quantise().clipped_fraction, case.clipped_fraction) == (0, 0.12)
    channel = RecordingCondition(clipped_fraction=case.clipped_fraction).build_channel(source, 0)
    magnitudes = abs(channel(speech).samples)
    assert np.mean(magnitudes == magnitudes.max()) == pytest.approx(0.12, abs=0.005)


def test_matching_clip_is_not_degraded(speech):
    call = Narrow("gsm")(speech)
    source = RecordingCondition.measure(call)
    assert source.telephone_codec == "unknown low-rate codec"
    assert RecordingCondition("telephone", "gsm").build_channel(source, 0) == Channel()
    channel = RecordingCondition("telephone", "g711").build_channel(RecordingCondition(), 0)
    np.testing.assert_array_equal(channel(speech).samples, Narrow("g711")(speech).samples)


def test_file_codec_is_detected_and_simulated(speech, narrowband_speech):
    def probe_encoded(audio, **options):
        soundfile.write(file := io.BytesIO(), audio.samples, audio.rate, **options)
        file.seek(0)
        return probe_codec(file, "a")

    assert probe_encoded(speech, format="FLAC") is None
    assert probe_encoded(narrowband_speech, format="WAV", subtype="GSM610").name == "gsm"
    assert probe_codec(io.BytesIO(), "call.ULAW").name == "g711"
    mp3 = probe_encoded(speech, format="MP3", bitrate_mode="CONSTANT", compression_level=0.95)
    assert mp3 == Codec("mp3", 16000, 16)
    assert mp3(speech).duration_seconds == speech.duration_seconds
    with pytest.raises(BweError, match="g729 at 8 kbit/s cannot be encoded"):
        Codec("g729", 8000, 8)(narrowband_speech)


def test_silence_and_ringing_are_excluded(speech):
    ring = sum(np.sin(2 * np.pi * hz * np.arange(32000) / 16000) for hz in (440, 480)) / 10
    detected = find_speech(
        join_samples(ring, np.zeros(64000), ring, speech.samples, np.zeros(32000))
    )
    assert detected.is_synthetic
    assert detected.segments.duration_seconds == pytest.approx(speech.duration_seconds, abs=0.15)
    assert not find_speech(join_samples(ring, np.zeros(64000), ring)).segments.duration_seconds


def test_coded_ringing_and_silence_do_not_make_speech_synthetic(speech):
    ring = np.sin(2 * np.pi * 425 * np.arange(64000) / 16000) / 5
    dispersed = np.convolve(speech.samples[:32000], NOISE[:160] / 10)  # No zero phase is left.
    assert not find_speech(
        Narrow("gsm")(join_samples(ring, np.zeros(96000), dispersed))
    ).is_synthetic
