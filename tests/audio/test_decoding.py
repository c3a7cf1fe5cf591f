"""Decoding returns every sample or raises an error, for each container and codec."""

import contextlib
import io
import os
import struct
import warnings

import av
import numpy as np
import pytest
import soundfile

from bwe.audio import (
    Audio,
    decode_audio,
    encode_audio,
    list_audio_paths,
    read_audio,
    read_audio_channels,
    write_audio,
)
from bwe.errors import BweError, BweWarning
from bwe.pipe.entry import Pipe

pytestmark = pytest.mark.filterwarnings("error::bwe.errors.BweWarning")


def encode_with_sndfile(audio, container, subtype=None):
    soundfile.write(file := io.BytesIO(), audio.to_pcm16(), audio.rate, subtype, format=container)
    return file.getvalue()


def encode_with_ffmpeg(tracks, container, codec, *, seekable=True, title=None, **settings):
    """Encode `tracks`. With `seekable=False`, the muxer cannot update the header, as in a pipe."""
    file = io.BytesIO()
    target = file if seekable else type("Pipe", (), {"write": file.write})()
    with av.open(target, "w", container, options=settings.pop("options", {})) as muxer:
        muxer.metadata.update({"title": title} if title else {})
        streams = [muxer.add_stream(codec, t.rate, layout="mono", **settings) for t in tracks]
        for stream, track in zip(streams, tracks, strict=True):
            frame = av.AudioFrame.from_ndarray(track.to_pcm16()[None], format="s16", layout="mono")
            frame.sample_rate, frame.pts = track.rate, 0
            muxer.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def compute_peak_correlation(actual, expected):
    """Return the peak normalised cross-correlation, which is independent of codec delay."""
    x, y = actual.samples, expected.resample(actual.rate).samples
    size = 1 << (len(x) + len(y)).bit_length()
    correlation = np.fft.irfft(np.fft.rfft(x, size) * np.fft.rfft(y, size).conj())
    return correlation.max() / np.linalg.norm(x) / np.linalg.norm(y)


def reverse_audio(audio):
    return Audio(audio.samples[::-1].copy(), audio.rate)


LOSSLESS_ENCODERS = {
    container: lambda audio, container=container: encode_with_sndfile(audio, container, "PCM_16")
    for container in ("WAV", "RF64", "W64", "FLAC", "AIFF", "AU", "CAF", "NIST")
} | {
    "streamed WAV": lambda audio: encode_with_ffmpeg([audio], "wav", "pcm_s16le", seekable=False),
    "streamed RF64": lambda audio: encode_with_ffmpeg(
        [audio], "wav", "pcm_s16le", seekable=False, options={"rf64": "always"}
    ),
    "streamed FLAC": lambda audio: encode_with_ffmpeg([audio], "flac", "flac", seekable=False),
    "Matroska": lambda audio: encode_with_ffmpeg([audio], "matroska", "flac"),
}
LOSSY_ENCODERS = {
    "MP3": lambda audio: encode_with_sndfile(audio, "MP3"),
    "tagged MP3": lambda audio: (
        encode_with_ffmpeg([audio], "mp3", "mp3", bit_rate=32000) + b"TAG".ljust(128)
    ),
    "Vorbis": lambda audio: encode_with_sndfile(audio, "OGG"),
    "Opus": lambda audio: encode_with_sndfile(audio, "OGG", "OPUS"),
    "m4a": lambda audio: encode_with_ffmpeg([audio], "mp4", "aac"),
    "WebM": lambda audio: encode_with_ffmpeg([audio], "webm", "libopus"),
}


@pytest.mark.parametrize("format_name", LOSSLESS_ENCODERS)
def test_concatenated_lossless_files_preserve_all_samples(narrowband_speech, format_name):
    rng = np.random.default_rng(list(LOSSLESS_ENCODERS).index(format_name))
    for cut_count in range(4):
        cut_indices = np.sort(
            rng.choice(
                np.arange(100, len(narrowband_speech.samples), 100), cut_count, replace=False
            )
        )
        parts = [
            LOSSLESS_ENCODERS[format_name](Audio(segment, 8000))
            for segment in np.split(narrowband_speech.samples, cut_indices)
        ]
        np.testing.assert_array_equal(
            decode_audio(b"".join(parts), "a")[0].samples, narrowband_speech.samples
        )


@pytest.mark.parametrize("format_name", LOSSY_ENCODERS)
@pytest.mark.parametrize("rate", [8000, 16000])
def test_concatenated_lossy_files_decode_both_parts(narrowband_speech, format_name, rate):
    first, second = Audio(narrowband_speech.samples[:12000], 8000), reverse_audio(narrowband_speech)
    (actual,) = decode_audio(
        LOSSY_ENCODERS[format_name](first) + LOSSY_ENCODERS[format_name](second.resample(rate)), "a"
    )
    assert actual.duration_seconds == pytest.approx(5.5, abs=0.3)
    head, tail = np.split(actual.samples, [round(1.5 * actual.rate)])
    assert compute_peak_correlation(Audio(head, actual.rate), first) > 0.8
    assert compute_peak_correlation(Audio(tail, actual.rate), second) > 0.8


@pytest.mark.parametrize(
    "format_name",
    [
        format_name
        for format_name in LOSSLESS_ENCODERS | LOSSY_ENCODERS
        if "streamed" not in format_name
    ],
)
def test_rejects_file_shorter_than_declared_length(narrowband_speech, format_name):
    data = (LOSSLESS_ENCODERS | LOSSY_ENCODERS)[format_name](narrowband_speech)
    with pytest.raises(BweError, match="a: is truncated"):
        decode_audio(data[: len(data) * 3 // 4], "a")


def test_vbr_mp3_without_xing_header_decodes_fully(narrowband_speech):
    # Trailing silence makes the first frames the largest, so the duration is underestimated.
    padded = Audio(np.pad(narrowband_speech.samples, (0, 24000)), 8000)
    data = encode_with_sndfile(padded, "MP3")
    headerless = data[data.index(data[:2], data.index(b"Xing") + 120) :]
    assert soundfile.info(io.BytesIO(headerless)).duration < 6
    assert decode_audio(headerless, "a")[0].duration_seconds == pytest.approx(7, abs=0.3)


@pytest.mark.parametrize(
    ("container", "codec"), [("mp4", "aac"), ("matroska", "flac"), ("ogg", "libopus")]
)
def test_tracks_are_read_as_audio_channels(tmp_path, speech, narrowband_speech, container, codec):
    tracks = [Audio(narrowband_speech.samples[:20000], 8000), reverse_audio(speech)]
    (path := tmp_path / "two_tracks").write_bytes(encode_with_ffmpeg(tracks, container, codec))
    for audio_channel, track in enumerate(tracks, 1):
        assert compute_peak_correlation(read_audio(path, audio_channel), track) > 0.8
    with pytest.raises(BweError, match="2 different audio channels or tracks"):
        read_audio(path)


@pytest.mark.parametrize(
    ("suffix", "sox_type"),
    [("ulaw", "ul"), ("PCMU", "ul"), ("al", "al"), ("sln", "sln"), ("vox", "vox")],
)
def test_headerless_files_match_sox(tmp_path, narrowband_speech, run_command, suffix, sox_type):
    path = tmp_path / f"a.{suffix}"
    run_command("sox", "-", "-t", sox_type, path, "pad", 0.1, stdin=encode_audio(narrowband_speech))
    pcm = run_command("sox", "-t", sox_type, "-r", 8000, "-c", 1, path, "-t", "s16", "-").stdout
    actual = read_audio(path)
    assert actual.rate == 8000
    np.testing.assert_array_equal(actual.to_pcm16(), np.frombuffer(pcm, np.int16))


def test_decodes_other_headerless_codecs(speech, narrowband_speech):
    files = {
        "a.sln16": (speech, speech.to_pcm16().tobytes()),
        "a.gsm": (narrowband_speech, encode_with_sndfile(narrowband_speech, "RAW", "GSM610")),
        "a.g722": (speech, encode_with_ffmpeg([speech], "g722", "g722")),
        "a.g723": (
            narrowband_speech,
            encode_with_ffmpeg([narrowband_speech], "g723_1", "g723_1", bit_rate=6300),
        ),
        "a.g726-24": (
            narrowband_speech,
            encode_with_ffmpeg([narrowband_speech], "g726le", "g726le", bit_rate=24000),
        ),
        "misnamed.ulaw": (speech, encode_audio(speech)),
    }
    for name, (original, data) in files.items():
        (actual,) = decode_audio(data, name)
        assert (actual.rate, round(actual.duration_seconds, 1)) == (original.rate, 4), name
        assert compute_peak_correlation(actual, original) > 0.7, name


@pytest.mark.parametrize("tag", [0x83, 0x133])
def test_raw_g729_matches_g729_in_wav(tag):
    frames = np.random.default_rng(0).bytes(1000)  # There is no encoder; any bits decode.
    header = b"RIFF", 1036, b"WAVEfmt ", 16, tag, 1, 8000, 1000, 10, 0, b"data", 1000
    (raw,) = decode_audio(frames, "a.g729")
    assert raw.duration_seconds == 1
    (wrapped,) = decode_audio(struct.pack("<4sI8sIHHIIHH4sI", *header) + frames, "a.wav")
    np.testing.assert_array_equal(wrapped.samples, raw.samples)


def test_decodes_mp3_in_wav_with_latin_1_title(narrowband_speech):
    data = encode_with_ffmpeg([narrowband_speech], "wav", "mp3", title="Jose", bit_rate=16000)
    assert (
        compute_peak_correlation(
            decode_audio(data.replace(b"Jose", b"Jos\xe9"), "a")[0], narrowband_speech
        )
        > 0.9
    )


@pytest.mark.parametrize("size_error", [1, 44, -48000])
def test_wrong_declared_size_warns_and_decodes_all_samples(narrowband_speech, size_error):
    data = encode_audio(narrowband_speech)
    corrupted = data[:40] + struct.pack("<I", len(data) - 44 + size_error) + data[44:]
    with pytest.warns(BweWarning, match=f"a: its header declares {64000 + size_error} bytes"):
        np.testing.assert_array_equal(
            decode_audio(corrupted, "a")[0].samples, narrowband_speech.samples
        )


@pytest.mark.parametrize(
    ("container", "trailer"),
    [
        ("FLAC", b"TAG".ljust(128)),
        ("WAV", b"TAG".ljust(128)),
        ("WAV", b"ID3\x03\0\0\0\0\x08\0" + bytes(1024) + b"TAG".ljust(128)),
        ("WAV", b"LIST\0\x04\0\0" + b"INFO".ljust(1024)),
        ("WAV", bytes(9000)),
    ],
    ids=lambda value: str(value[:4]),
)
def test_ignores_trailing_tags_and_padding(narrowband_speech, container, trailer):
    (actual,) = decode_audio(encode_audio(narrowband_speech, container=container) + trailer, "a")
    np.testing.assert_array_equal(actual.samples, narrowband_speech.samples)


@pytest.mark.parametrize("format_name", LOSSLESS_ENCODERS | LOSSY_ENCODERS)
def test_mutated_headers_do_not_crash_decoder(narrowband_speech, format_name):
    rng = np.random.default_rng(0)
    data = (LOSSLESS_ENCODERS | LOSSY_ENCODERS)[format_name](
        Audio(narrowband_speech.samples[8000:10000], 8000)
    )
    for offset in rng.integers(120, size=15):
        for mutated in (data[:offset], data[:offset] + rng.bytes(2) + data[offset + 2 :]):
            with contextlib.suppress(BweError), warnings.catch_warnings(action="ignore"):
                assert np.isfinite(decode_audio(mutated, "a")[0].samples).all()


def test_unsupported_encoding_error_includes_hint(narrowband_speech):
    wav = encode_audio(narrowband_speech)
    sphere = encode_with_sndfile(narrowband_speech, "NIST", "ULAW")
    shorten_header = sphere[:1024].replace(b"-s4 ulaw", b"-s27 ulaw,embedded-shorten-v2.00")
    for name, data, hint in [
        ("a.sph", shorten_header[:1024] + b"ajkg" + sphere[1024:], "shorten.*sph2pipe"),
        ("a.wav", wav[:20] + b"\x99\x09" + wav[22:], "export it as PCM"),
        ("a.raw", wav[44:], r"\.sln"),
        ("a.dat", sphere[1024:], r"\.ulaw"),
        ("a.siren7", wav[44:], "file convert"),
    ]:
        with pytest.raises(BweError, match=f"{name}: .*{hint}") as caught:
            decode_audio(data, name)
        assert "truncated or corrupt" not in str(caught.value)


def test_reads_offsets_into_kaldi_wav_archive(tmp_path, speech, narrowband_speech, run_command):
    clips = {"a": narrowband_speech, "b": speech, "c": reverse_audio(narrowband_speech)}
    for key, clip in clips.items():
        write_audio(tmp_path / f"{key}.wav", clip, tag="bwe test")
    (tmp_path / "in.scp").write_text("".join(f"{k} {tmp_path}/{k}.wav\n" for k in clips))
    run_command("wav-copy", "scp:in.scp", f"ark,scp:{tmp_path}/wav.ark,wav.scp", cwd=tmp_path)
    entries = dict(map(str.split, (tmp_path / "wav.scp").read_text().splitlines()))
    for key, clip in clips.items():
        np.testing.assert_array_equal(Pipe.parse(entries[key]).load_audio().samples, clip.samples)
    with pytest.raises(BweError, match=r"wav\.ark:3: no complete WAV"):
        Pipe(f"{tmp_path}/wav.ark:3").load_audio()


def test_list_audio_paths_reports_skipped_files(tmp_path, narrowband_speech):
    wav = encode_audio(narrowband_speech)
    audio_names = ["1.WAV", "1700000000.42", "2.gsm", "3.3gp", "4.mka", "5.wav49", "6.spx", "7.raw"]
    for name in (*audio_names, "._1.WAV", "1.txt"):
        (tmp_path / name).write_bytes(wav)
    (tmp_path / "LICENSE").write_text("text\n")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert [path.name for path in list_audio_paths(str(tmp_path))] == audio_names
    for name, data in {".8.wav": wav, "1.WAV.bak": wav, "9.dat": wav[44:]}.items():
        (tmp_path / name).write_bytes(data)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert len(list_audio_paths(tmp_path)) == len(audio_names)
    (note,) = caught
    assert "3 file(s) are skipped" in str(note.message)
    assert ".8.wav, 1.WAV.bak, 9.dat" in str(note.message)


def test_latin_1_path_round_trip(tmp_path, narrowband_speech):
    write_audio(path := os.fsdecode(bytes(tmp_path) + b"/Jos\xe9/caf\xe9.flac"), narrowband_speech)
    assert list(map(str, list_audio_paths(tmp_path))) == [path]
    np.testing.assert_array_equal(read_audio_channels(path)[0].samples, narrowband_speech.samples)


def test_integer_samples_are_normalised_by_full_scale(narrowband_speech):
    for dtype in ("int16", "int32"):
        audio = Audio(*soundfile.read(io.BytesIO(encode_audio(narrowband_speech)), dtype=dtype))
        np.testing.assert_array_equal(audio.samples, narrowband_speech.samples)
    assert Audio(np.uint8([0, 128, 192]), 8000).samples.tolist() == [-1, 0, 0.5]
    for samples, cause in (
        ([1, 2], "full scale is unknown"),
        (np.zeros((9, 2)), "one audio channel"),
    ):
        with pytest.raises(BweError, match=cause):
            Audio(samples, 8000)
