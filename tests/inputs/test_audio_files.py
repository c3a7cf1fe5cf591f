"""Valid, corrupt and speechless audio files, through every command that takes audio."""

import json
import struct

import av
import numpy as np
import pytest
import soundfile
from click.testing import CliRunner

from bwe.audio import Audio, encode_audio, read_audio, read_audio_channels
from bwe.audio.signal import compute_active_level
from bwe.cli import bwe
from bwe.data import DataDir
from bwe.data.ark import read_array, read_embeddings
from bwe.errors import BweError
from bwe.metrics.quality import compute_lsd
from bwe.pipe.entry import Pipe
from bwe.recipe.corpora.demo import synthesise_clip

CLEAN, OTHER_SPEAKER = (synthesise_clip(speaker, 0, 0, 3).quantise() for speaker in (0, 5))
SAMPLES = CLEAN.samples


def make_writer(samples=SAMPLES, subtype=None, container=None, rate=16000):
    def write_file(path):
        columns = np.atleast_2d(np.float32(samples))
        columns = [Audio(column, 16000).resample(rate).samples for column in columns]
        soundfile.write(path, np.transpose(columns), rate, subtype, format=container)

    return write_file


def write_m4a(path):
    frame = av.AudioFrame.from_ndarray(SAMPLES[None], format="fltp", layout="mono")
    frame.sample_rate = 16000
    with av.open(path, "w", "mp4", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("aac", 16000, layout="mono", bit_rate=64000)
        container.mux(stream.encode(frame) + stream.encode(None))


def make_editing_writer(write_file, edit):
    return lambda path: (write_file(path), path.write_bytes(edit(path.read_bytes())))


def make_data_size_writer(size):
    return make_editing_writer(
        make_writer(), lambda data: data[:40] + struct.pack("<I", size) + data[44:]
    )


def make_truncating_writer(write_file):
    return make_editing_writer(write_file, lambda data: data[: len(data) * 2 // 3])


LOSSLESS = {
    "stereo.wav": make_writer([SAMPLES, SAMPLES]),
    "silent right.wav": make_writer([SAMPLES, 0 * SAMPLES]),
    "panned.wav": make_writer([-0.3 * SAMPLES, SAMPLES]),
    "24.wav": make_writer(subtype="PCM_24"),
    "32.wav": make_writer(subtype="PCM_32"),
    "float.wav": make_writer(subtype="FLOAT"),
    "rf64.wav": make_writer(container="RF64"),
    "a.flac": make_writer(),
    "a.aiff": make_writer(),
    "a.sph": make_writer(container="NIST"),
    "UPPER.WAV": make_writer(),
    "flac inside.wav": make_writer(container="FLAC"),
    "size 0.wav": make_data_size_writer(0),
    "size unknown.wav": make_data_size_writer(0xFFFFFFFF),
    'it\'s a "$HOME" `é` JOB;.wav': make_writer(),
}
# Values are (writer, minimum cosine to the clean embedding). Another speaker's is under 0.5.
LOSSY = {
    "8.wav": (make_writer(subtype="PCM_U8"), 0.7),
    "mu.wav": (make_writer(subtype="ULAW"), 0.95),
    "44.wav": (make_writer(rate=44100), 0.99),
    "48 stereo.flac": (make_writer([SAMPLES, SAMPLES], rate=48000), 0.99),
    "a.opus": (make_writer(subtype="OPUS", container="OGG"), 0.9),
    "a.ogg": (make_writer(), 0.9),
    "a.mp3": (make_writer(), 0.9),
    "a.m4a": (write_m4a, 0.9),
    "clipped.wav": (make_writer(np.clip(SAMPLES * 1.5 / abs(SAMPLES).max(), -1, 0.9999)), 0.9),
    "quiet.wav": (make_writer(SAMPLES * 10 ** (-55 / 20) / compute_active_level(CLEAN)), 0.9),
    "quiet float.wav": (make_writer(SAMPLES * 1e-5, "FLOAT"), 0.98),
}
CORRUPT = {
    "truncated.wav": (make_truncating_writer(make_writer()), "is truncated"),
    "truncated.flac": (make_truncating_writer(make_writer()), "is truncated"),
    "truncated.sph": (make_truncating_writer(make_writer(container="NIST")), "is truncated"),
    "truncated.aiff": (make_truncating_writer(make_writer()), "is truncated"),
    "truncated.opus": (
        make_truncating_writer(make_writer(subtype="OPUS", container="OGG")),
        "is truncated",
    ),
    "truncated.mp3": (make_truncating_writer(make_writer()), "is truncated"),
    "truncated.m4a": (make_truncating_writer(write_m4a), "truncated or corrupt"),
    "empty.wav": (lambda path: path.touch(), "is not audio"),
    "header.wav": (make_writer(SAMPLES[:0]), "contains no samples"),
    "text.wav": (lambda path: path.write_text("a page of text"), "is not audio"),
    "nan.wav": (make_writer(np.append(SAMPLES, np.float32("nan")), "FLOAT"), "NaN"),
    "1 Hz.wav": (
        make_editing_writer(make_writer(), lambda d: d[:24] + struct.pack("<I", 1) + d[28:]),
        "rate of 1",
    ),
}
SPEECHLESS = {
    "10 ms.wav": make_writer(SAMPLES[8000:8160]),
    "one sample.wav": make_writer(SAMPLES[8000:8001], rate=16000),
    "silent.wav": make_writer(0 * SAMPLES),
    "dither.wav": make_writer(np.random.default_rng(0).integers(-1, 2, len(SAMPLES)) / 32768),
}
COMMANDS = ("extend", "enhance", "apply", "features", "embed", "quality", "compare")


def invoke_cli(*args):
    return CliRunner().invoke(bwe, list(map(str, args)), catch_exceptions=False).stdout


class CommandRunner:
    """Runs commands on one audio file, and returns their outputs."""

    def __init__(self, directory, work_dir, name, write_file, options=()):
        self.work_dir, self.options, self.output_dir = work_dir, options, directory / "out"
        self.path, self.clean_path = directory / name, directory / "clean.wav"
        self.data_dir = directory / "data"
        write_file(self.path)
        self.clean_path.write_bytes(encode_audio(CLEAN))
        DataDir({"wav.scp": {"u": str(self.path)}, "utt2spk": {"u": "s"}}).write(self.data_dir)

    def run(self, command):
        return getattr(self, f"run_{command}")()

    def _run_transform(self, *command):
        invoke_cli(*command, *self.options, self.path, self.output_dir / "a.wav")
        return read_audio(self.output_dir / "a.wav").samples

    def run_extend(self):
        return self._run_transform("extend", "--method", "nbwe")

    def run_enhance(self):
        return self._run_transform("enhance")

    def run_apply(self):
        invoke_cli(
            "apply",
            "--method",
            "lpas",
            "--channel",
            "plain",
            *self.options,
            self.data_dir,
            self.output_dir,
        )
        return Pipe.parse(DataDir.read(self.output_dir).wav["u"]).load_audio().samples

    def run_features(self):
        conf = self.work_dir / "exp/wide/conf"
        configs = "--mfcc-config", conf / "mfcc.conf", "--vad-config", conf / "vad.conf"
        invoke_cli("features", *configs, *self.options, self.data_dir, self.output_dir)
        return read_array(DataDir.read(self.output_dir).tables["feats.scp"]["u"])

    def run_embed(self):
        invoke_cli(
            "embed", "--system", self.work_dir, *self.options, self.data_dir, self.output_dir
        )
        embedding = read_embeddings(self.output_dir / "xvector.scp")[1][0]
        embedding -= read_array(self.work_dir / "exp/wide/mean.vec")
        return embedding / np.linalg.norm(embedding)

    def run_quality(self):
        return json.loads(
            invoke_cli("quality", "--json", *self.options, self.clean_path, self.path)
        )["stoi"]

    def run_compare(self):
        paths = self.path, self.clean_path
        stdout = invoke_cli("compare", "--json", "--system", self.work_dir, *self.options, *paths)
        return json.loads(stdout)[0]["score"]


@pytest.fixture(scope="module")
def clean_outputs(tmp_path_factory, work_dir):
    runner = CommandRunner(tmp_path_factory.mktemp("clean"), work_dir, "a.wav", make_writer())
    return {name: runner.run(name) for name in COMMANDS}


@pytest.mark.parametrize("name", LOSSLESS)
def test_lossless_format_gives_identical_output(tmp_path, work_dir, clean_outputs, name):
    runner = CommandRunner(tmp_path, work_dir, name, LOSSLESS[name])
    for command in COMMANDS:
        np.testing.assert_array_equal(runner.run(command), clean_outputs[command], command)


@pytest.mark.parametrize("name", LOSSY)
def test_lossy_format_gives_similar_output(tmp_path, work_dir, clean_outputs, name):
    write_file, min_cosine = LOSSY[name]
    runner = CommandRunner(tmp_path, work_dir, name, write_file)
    assert runner.run_embed() @ clean_outputs["embed"] > min_cosine
    assert runner.run_compare() > 0
    assert runner.run_quality() > 0.9
    for command in ("extend", "enhance", "apply", "features"):
        result = runner.run(command)
        assert np.isfinite(result).all()
        assert len(result) == pytest.approx(len(clean_outputs[command]), rel=0.03)


@pytest.mark.parametrize("name", CORRUPT)
@pytest.mark.parametrize("command", COMMANDS)
def test_corrupt_file_error_names_file(tmp_path, work_dir, name, command):
    write_file, cause = CORRUPT[name]
    with pytest.raises(BweError, match=f"{name}: .*{cause}.*; "):
        CommandRunner(tmp_path, work_dir, name, write_file).run(command)
    assert not [path for path in tmp_path.glob("out/**/*") if path.is_file()]


@pytest.mark.parametrize("name", SPEECHLESS)
def test_speechless_file_is_transformed_but_not_scored(tmp_path, work_dir, name):
    runner = CommandRunner(tmp_path, work_dir, name, SPEECHLESS[name])
    for command in ("extend", "enhance", "apply"):
        assert np.isfinite(runner.run(command)).all()
    assert np.isfinite(runner.run_features()).all()
    for command in ("embed", "compare"):
        with pytest.raises(BweError, match=f"{name}: .*(speech|silence).*; "):
            runner.run(command)


def test_stereo_call_requires_audio_channel_and_uses_only_it(tmp_path, work_dir, clean_outputs):
    write_file = make_writer([OTHER_SPEAKER.samples, SAMPLES])
    unselected = CommandRunner(tmp_path, work_dir, "call.wav", write_file)
    for command in COMMANDS[2:]:
        with pytest.raises(BweError, match=r"call\.wav: has 2 different .* --audio-channel"):
            unselected.run(command)
    invoke_cli("enhance", unselected.path, tmp_path / "both.wav")
    np.testing.assert_array_equal(
        read_audio_channels(tmp_path / "both.wav")[1].samples, clean_outputs["enhance"]
    )
    right = CommandRunner(tmp_path, work_dir, "call.wav", write_file, ["--audio-channel", 2])
    for command in COMMANDS:
        np.testing.assert_array_equal(right.run(command), clean_outputs[command], command)
    left = CommandRunner(tmp_path, work_dir, "call.wav", write_file, ["--audio-channel", 1])
    assert left.run_embed() @ clean_outputs["embed"] < 0.5
    assert compute_lsd(left.run_extend(), OTHER_SPEAKER.samples) == 0
    with pytest.raises(BweError, match="has only 2 audio channels"):
        CommandRunner(
            tmp_path, work_dir, "call.wav", write_file, ["--audio-channel", 3]
        ).run_embed()


def test_compares_two_audio_channels_of_one_call(tmp_path, work_dir):
    path = CommandRunner(
        tmp_path, work_dir, "call.wav", make_writer([OTHER_SPEAKER.samples, SAMPLES])
    ).path
    options = "--json", "--system", work_dir, "--questioned-channel", 1, "--audio-channel", 2
    (tmp_path / "left.wav").write_bytes(encode_audio(OTHER_SPEAKER))
    separate_stdout = invoke_cli(
        "compare", *options[:3], tmp_path / "left.wav", tmp_path / "clean.wav"
    )
    stereo_stdout = invoke_cli("compare", *options, path, path)
    assert json.loads(stereo_stdout)[0]["llr"] == json.loads(separate_stdout)[0]["llr"]


def test_audio_channel_selection_matches_in_shell(tmp_path, run_command):
    make_writer([OTHER_SPEAKER.samples, SAMPLES])(tmp_path / "call.wav")
    for source in (f"{tmp_path}/call.wav", f"cat {tmp_path}/call.wav |"):
        pipe = Pipe(source, audio_channel=2)
        assert Pipe.parse(str(pipe)) == pipe
        assert run_command("bash", "-c", str(pipe)[:-1]).stdout == encode_audio(CLEAN)
