import struct

import av
import numpy as np
import pytest
import soundfile

from bwe.audio import Audio, decode_audio, encode_audio, read_audio
from bwe.errors import BweError


@pytest.mark.parametrize(
    ("name", "subtype", "container"),
    [
        ("a.wav", "PCM_24", "WAV"),
        ("a.WAV", "PCM_32", "WAV"),
        ("a.wav", "FLOAT", "WAVEX"),
        ("a.flac", "PCM_16", "FLAC"),
        ("a.sph", "PCM_16", "NIST"),
    ],
)
@pytest.mark.parametrize("audio_channel_count", [1, 2])
def test_lossless_formats_preserve_samples(
    tmp_path, speech, name, subtype, container, audio_channel_count
):
    samples = np.stack([speech.samples] * audio_channel_count, axis=1)
    soundfile.write(tmp_path / name, samples, speech.rate, subtype, format=container)
    np.testing.assert_array_equal(read_audio(tmp_path / name).samples, speech.samples)


def test_reads_m4a(tmp_path, speech):
    frame = av.AudioFrame.from_ndarray(speech.samples[None], format="fltp", layout="mono")
    frame.sample_rate = speech.rate
    with av.open(tmp_path / "a.m4a", "w") as container:
        stream = container.add_stream("aac", speech.rate, layout="mono")
        container.mux(stream.encode(frame) + stream.encode(None))
    audio = read_audio(tmp_path / "a.m4a")
    assert audio.rate == speech.rate
    assert audio.duration_seconds == pytest.approx(speech.duration_seconds, abs=0.15)
    assert audio.samples.std() == pytest.approx(speech.samples.std(), rel=0.1)


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_reads_wav_with_placeholder_size(speech, size):
    data = encode_audio(speech)
    streamed = data[:40] + struct.pack("<I", size) + data[44:]
    np.testing.assert_array_equal(decode_audio(streamed, "a")[0].samples, speech.samples)


@pytest.mark.parametrize("container", ["WAV", "FLAC"])
def test_rejects_truncated_file(speech, container):
    data = encode_audio(speech, container=container)
    with pytest.raises(BweError, match="clip: is truncated"):
        decode_audio(data[: len(data) // 2], "clip")


@pytest.mark.parametrize("data", [b"", b"hello" * 100, b"RIFF" + bytes(60)])
def test_rejects_non_audio_bytes(data):
    with pytest.raises(BweError, match="clip: is not audio"):
        decode_audio(data, "clip")


def test_rejects_stereo_with_different_audio_channels(tmp_path, speech):
    soundfile.write(tmp_path / "a.wav", np.stack([speech.samples, speech.samples[::-1]], 1), 16000)
    with pytest.raises(BweError, match="2 different audio channels"):
        read_audio(tmp_path / "a.wav")


def test_to_pcm16_attenuates_instead_of_clipping():
    samples = np.array([2, -1, 0.5, 0], np.float32)
    np.testing.assert_allclose(Audio(samples, 8000).to_pcm16(), samples * 32767 / 2, atol=0.51)
