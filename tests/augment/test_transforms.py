import io
from contextlib import suppress
from pathlib import Path

import av
import numpy as np
import pytest
import scipy.signal

from bwe.audio import Audio, decode_audio, read_audio, write_audio
from bwe.augment import CHANNELS, Mix, Narrow, Reverb, Speed, synthetic
from bwe.augment.amr import find_amr_encoder
from bwe.errors import BweError


def test_reverb_matches_wav_reverberate(tmp_path, speech, run_command):
    room = synthetic.generate_room(0)
    write_audio(tmp_path / "room.wav", Audio(np.roll(room.samples, 37), room.rate))
    write_audio(tmp_path / "a.wav", speech)
    run_command("wav-reverberate", "--impulse-response=room.wav", "a.wav", "b.wav", cwd=tmp_path)
    actual = Reverb(str(tmp_path / "room.wav"))(speech).samples
    reference = read_audio(tmp_path / "b.wav").samples
    assert np.corrcoef(actual, reference)[0, 1] > 0.9999
    assert actual.std() == pytest.approx(speech.samples.std(), rel=1e-3)


@pytest.mark.parametrize("snr_db", [0, 13])
def test_mix_has_specified_snr(tmp_path, speech, snr_db):
    write_audio(tmp_path / "noise.wav", synthetic.generate_noise(0))
    mixed = Mix(str(tmp_path / "noise.wav"), snr_db, start=0.8, gap=1)(speech).samples
    signal = speech.samples * (mixed @ speech.samples) / (speech.samples @ speech.samples)
    assert 20 * np.log10(signal.std() / (mixed - signal).std()) == pytest.approx(snr_db, abs=0.3)
    assert (mixed - signal)[17000:31000].std() < 0.05 * (mixed - signal).std()  # Within the gap.


def test_mix_rejects_silent_noise(tmp_path, speech):
    write_audio(tmp_path / "noise.wav", Audio(np.zeros(100, np.float32), 16000))
    with pytest.raises(BweError, match=r"noise\.wav: is silent"):
        Mix(str(tmp_path / "noise.wav"))(speech)


def test_speed_scales_pitch_and_length():
    faster = Speed(1.1)(Audio(np.sin(np.arange(17600, dtype=np.float32) * np.pi / 8), 16000))
    assert len(faster.samples) == 16000
    assert abs(np.fft.rfft(faster.samples)).argmax() == 1100


@pytest.mark.parametrize("channel", CHANNELS)
def test_channels_preserve_length_and_timing(request, speech, narrowband_speech, channel):
    if channel == "amr":
        request.getfixturevalue("amr_encoder")
    output = Narrow(channel)(speech)
    assert (output.rate, len(output.samples)) == (8000, len(speech.samples) // 2)
    correlation = scipy.signal.correlate(output.samples, narrowband_speech.samples)
    lag = correlation.argmax() - len(output.samples) + 1
    assert abs(lag) <= 1


def test_amr_matches_across_encoders_and_reports_missing_encoder(
    amr_encoder, speech, tmp_path, monkeypatch
):
    programs = [Path("/usr/bin", name) for name in ("sox", "ffmpeg")]
    expected = Narrow("amr")(speech).samples
    monkeypatch.setenv("PATH", str(tmp_path))
    find_amr_encoder.cache_clear()
    with pytest.raises(BweError, match="apt install sox"):
        Narrow("amr")(speech)
    for program in filter(Path.exists, programs):
        (link := tmp_path / program.name).symlink_to(program)
        with suppress(BweError):  # Not every FFmpeg has the encoder.
            np.testing.assert_array_equal(Narrow("amr")(speech).samples, expected)
        link.unlink()
        find_amr_encoder.cache_clear()


def test_g726_noise_level_matches_ffmpeg(speech):
    clean = Narrow("telephone")(speech)
    frame = av.AudioFrame.from_ndarray(clean.to_pcm16()[None], format="s16", layout="mono")
    frame.sample_rate, file = 8000, io.BytesIO()
    with av.open(file, "w", "wav") as container:
        stream = container.add_stream("g726", 8000, layout="mono", bit_rate=32000)
        container.mux(stream.encode(frame) + stream.encode(None))
    reference = decode_audio(file.getvalue(), "")[0].samples[: len(clean.samples)]
    noise_levels = [np.std(x - clean.samples) for x in (reference, Narrow("g726")(speech).samples)]
    assert noise_levels[1] == pytest.approx(noise_levels[0], rel=0.05)


def test_telephone_channel_frequency_response():
    noise = Audio(np.random.default_rng(0).normal(0, 0.1, 160000).astype(np.float32), 16000)
    hz, plain_power = scipy.signal.welch(Narrow()(noise).samples, 8000)
    gain_db = 10 * np.log10(
        scipy.signal.welch(Narrow("telephone")(noise).samples, 8000)[1] / plain_power
    )
    assert abs(gain_db[(hz > 400) & (hz < 3300)]).max() < 0.1
    assert gain_db[(hz == 62.5) | (hz == 3625)].max() < -30


@pytest.mark.parametrize("start", [0, 0.5, 0.99])
def test_mix_with_seeked_wav_matches_decoded_flac(tmp_path, speech, start):
    noise = Audio(np.random.default_rng(0).normal(0, 0.1, 40 * 16000).astype(np.float32), 16000)
    for name in ("a.wav", "a.flac"):
        write_audio(tmp_path / name, noise)
    from_wav, from_flac = (
        Mix(str(tmp_path / n), 5, start, gap=1)(speech) for n in ("a.wav", "a.flac")
    )
    np.testing.assert_array_equal(from_wav.samples, from_flac.samples)
