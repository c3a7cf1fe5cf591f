import os
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner

from bwe.audio import (
    Audio,
    decode_audio,
    encode_audio,
    read_audio,
    read_audio_channels,
    write_audio,
)
from bwe.cli import bwe
from bwe.errors import BweError, format_error
from bwe.extend import METHODS, extend, get_extender_class
from bwe.extend.files import extend_path


@pytest.fixture(autouse=True)
def temp_cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def invoke_cli(*args, stdin=None):
    return CliRunner().invoke(bwe, list(map(str, args)), stdin, catch_exceptions=False)


def compute_expected(audio, method, **settings):
    return Audio(extend(*audio, method, **settings), 16000).quantise().samples


def snapshot_cwd():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_file_pipe_and_directory_outputs_match_python_api(narrowband_speech, run_command):
    write_audio("in/a b/c.FLAC", narrowband_speech)
    command = ["extend", "--method", "nbwe", "--alpha", 1.5]
    invoke_cli(*command, "in/a b/c.FLAC", "new/c.wav")
    invoke_cli(*command, "in", "out")
    extend_path(get_extender_class("nbwe")(alpha=1.5), Path("in"), Path("python"))
    piped = decode_audio(
        run_command("bwe", *command, "-", "-", stdin=encode_audio(narrowband_speech)).stdout, ""
    )[0]
    for audio in (*map(read_audio, ("new/c.wav", "out/a b/c.FLAC", "python/a b/c.FLAC")), piped):
        np.testing.assert_array_equal(
            audio.samples, compute_expected(narrowband_speech, "nbwe", alpha=1.5)
        )


def test_default_method_is_neural(narrowband_speech):
    output = decode_audio(
        invoke_cli("extend", "-", "-", stdin=encode_audio(narrowband_speech)).stdout_bytes, ""
    )[0]
    np.testing.assert_allclose(
        output.samples, compute_expected(narrowband_speech, "neural"), atol=1 / 32768
    )


def test_wideband_input_is_unchanged_with_note(speech):
    result = invoke_cli("extend", "-", "-", stdin=encode_audio(speech))
    assert result.stdout_bytes == encode_audio(speech)
    assert "only resampled" in result.stderr


def test_audio_channels_are_extended_independently(narrowband_speech):
    audio_channels = [narrowband_speech, Audio(narrowband_speech.samples[::-1].copy(), 8000)]
    soundfile.write(
        "a.wav", np.stack([audio_channel.samples for audio_channel in audio_channels], 1), 8000
    )
    invoke_cli("extend", "--method", "lpas", "a.wav", "b.wav")
    for audio_channel, output in zip(audio_channels, read_audio_channels("b.wav"), strict=True):
        np.testing.assert_array_equal(output.samples, compute_expected(audio_channel, "lpas"))


def test_pbx_directory_gives_one_output_per_recording(narrowband_speech, run_command):
    latin_1 = os.fsdecode(b"Jos\xe9")
    Path("in").mkdir()
    for name in ("msg.wav", "msg.wav49", "1700000000.42", f"{latin_1}.wav"):
        Path("in", name).write_bytes(encode_audio(narrowband_speech))
    for name in ("other.sln", "unknown.dat"):
        Path("in", name).write_bytes(narrowband_speech.to_pcm16().tobytes())
    result = run_command("bwe", "extend", "--method", "shift", "in", "out")
    assert result.stderr.startswith(b"note: in: 1 file(s) are skipped")
    outputs = sorted(Path("out").iterdir())
    stems = ["1700000000.42", latin_1, "msg", "msg.wav49", "other"]
    assert [path.name for path in outputs] == [f"{stem}.wav" for stem in stems]
    for path in outputs:
        np.testing.assert_array_equal(
            read_audio(path).samples, compute_expected(narrowband_speech, "shift")
        )


@pytest.mark.parametrize("suffix", ["wav", "flac"])
@pytest.mark.parametrize("command", [["extend", "--method=shift"], ["enhance"], ["narrow"]])
def test_overwrites_only_previous_output_unless_forced(narrowband_speech, command, suffix):
    first, second, output = (f"{name}.{suffix}" for name in ("calls/1", "calls/2", "out/2"))
    short_clip = Audio(narrowband_speech.samples[:4000], 8000)
    write_audio(first, Audio(narrowband_speech.samples[:8000], 8000))
    write_audio(second, short_clip)
    write_audio(output, short_clip, tag="bwe other")
    before = snapshot_cwd()
    for pair in ((first, second), ("calls", "out"), (second, "out")):
        with pytest.raises(BweError, match=f"2.{suffix}: exists, .*--force"):
            invoke_cli(*command, *pair)
    assert snapshot_cwd() == before
    invoke_cli(*command, "--force", "calls", "out")
    with pytest.raises(BweError, match="is an output of"):
        invoke_cli(*command, f"out/1.{suffix}", output)
    invoke_cli(*command, "calls", "out")
    assert read_audio(output).duration_seconds == 0.5
    invoke_cli(*command, first, output)
    assert read_audio(output).duration_seconds == 1


def test_reads_conf_in_cwd_and_applies_overrides(narrowband_speech):
    write_audio("a.wav", narrowband_speech)
    Path("conf").mkdir()
    Path("conf/bwe.conf").write_text("--method=nbwe,lpas\n--alpha=1.5\n--lpas-order=8\n")
    Path("my.conf").write_text("--beta=50000\n")
    for options, method, settings in [
        ([], "nbwe", {"alpha": 1.5}),
        (["--config", "my.conf"], "nbwe", {"alpha": 1.5, "beta": 50000}),
        (["--alpha", 1.2], "nbwe", {"alpha": 1.2}),
        (["--method", "lpas"], "lpas", {"lpas_order": 8}),
    ]:
        invoke_cli("extend", *options, "a.wav", "b.wav")
        actual = read_audio("b.wav").samples
        np.testing.assert_array_equal(
            actual, compute_expected(narrowband_speech, method, **settings)
        )


def test_rejects_recursive_external_command(narrowband_speech, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    Path("conf").mkdir()
    Path("conf/bwe.conf").write_text("--method=custom\n--custom-command=bwe extend {in} {out}\n")
    with pytest.raises(BweError, match="calls itself"):
        invoke_cli("extend", "-", "b.wav", stdin=encode_audio(narrowband_speech))


@pytest.mark.parametrize("method", [method for method in METHODS if method != "up"])
def test_extends_6_khz_audio(narrowband_speech, method):
    def compute_band_levels_db(audio):
        wide = extend(*audio, method)
        power, hz = abs(np.fft.rfft(wide)) ** 2, np.fft.rfftfreq(len(wide), 1 / 16000)
        bands = (300, 2500), (3000, 3800), (4200, 7000)
        return 10 * np.log10([power[(low < hz) & (hz < high)].sum() for low, high in bands])

    reference_db = compute_band_levels_db(narrowband_speech)
    audio_6k = narrowband_speech.resample(6000).quantise()
    for audio in (audio_6k, audio_6k.resample(16000).quantise()):
        difference = abs(compute_band_levels_db(audio) - reference_db)
        assert difference[0] < 0.1
        assert difference[1:].max() < 12  # An empty band would differ by at least 40 dB.


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["in/a.wav", "in/a.wav"], "is an input"),
        (["--force", "in/a.wav", "in/a.wav"], "is an input"),
        (["in/a.wav", "in/z.wav"], "did not write it"),
        (["in/a.wav", "in"], "is an input"),
        (["in", "in/out"], "inside it"),
        (["in", "out"], "z.wav: is not audio"),
        (["missing.wav", "out/a.wav"], "missing.wav: No such file"),
        (["in/a.wav", "out/a.mp3"], ".wav or .flac"),
        (["--method", "lpsa", "in/a.wav", "out/a.wav"], "did you mean lpas"),
        (["--lpas-order", 8, "in/a.wav", "out/a.wav"], "--lpas-order is an option of lpas"),
    ],
)
def test_invalid_arguments_leave_files_unchanged(narrowband_speech, arguments, message):
    write_audio("in/a.wav", narrowband_speech)
    Path("in/z.wav").write_text("not audio")
    before = snapshot_cwd()
    with pytest.raises((BweError, OSError)) as error:
        invoke_cli("extend", "--method", "nbwe", *arguments)
    assert message in format_error(error.value)
    assert snapshot_cwd() == before
