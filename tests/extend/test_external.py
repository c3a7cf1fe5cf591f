"""User-defined extenders: a shell command, a Python class or an ONNX graph."""

import numpy as np
import pytest

from bwe.errors import BweError
from bwe.extend import compute_extender_identity, read_config
from bwe.pipe.entry import Pipe

MODULE_SOURCE = """
import numpy as np, soxr
from bwe.extend.nbwe import Nbwe

class ShortDelay:
    lag = 160
    def __call__(self, samples):
        return np.roll(soxr.resample(samples, 8000, 16000), self.lag) / 2

class LongDelay(ShortDelay):
    lag = 8000
"""


@pytest.fixture
def build_extender(tmp_path, monkeypatch, repo_root):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{repo_root}/.kaldi/bin", prepend=":")
    (tmp_path / "custom.py").write_text(MODULE_SOURCE)

    def build_extender(option):
        (tmp_path / "bwe.conf").write_text(f"--method=my-gan\n--my-gan-{option}\n")
        config = read_config(tmp_path / "bwe.conf")
        return config.build_extender(*config.methods)

    return build_extender


@pytest.mark.parametrize(
    "option",
    [
        "command=sox -D {in} -r 48k {out} vol 0.5 pad 0.02",
        "command=sox -D - -r 16k -t wav - vol 0.5",
        "class=custom.py:ShortDelay",
        "onnx=half.onnx",
    ],
)
def test_output_is_aligned_and_preserves_length(
    build_extender, tmp_path, write_onnx, narrowband_speech, option
):
    text = "(float[1, 1, T] x) => (float[1, 1, T] y) { y = Mul(x, half) }"
    write_onnx(tmp_path / "half.onnx", text, half=np.float32([0.5]))
    extender, expected = build_extender(option), narrowband_speech.resample(16000).samples / 2
    actual = extender(narrowband_speech)
    assert (actual.rate, len(actual.samples)) == (16000, len(expected))
    np.testing.assert_allclose(actual.samples[200:-200], expected[200:-200], atol=2e-4)
    assert Pipe.parse(str(Pipe("a.wav", (extender,)))).steps == (extender,)


def test_upsampling_onnx_graph_receives_8_khz_input(
    build_extender, tmp_path, write_onnx, narrowband_speech
):
    text = "(float[1, T] x) => (float[1, U] y) { y = Resize(x, , scales) }"
    write_onnx(tmp_path / "hold.onnx", text, scales=np.float32([1, 2]))
    np.testing.assert_array_equal(
        build_extender("onnx=hold.onnx")(narrowband_speech).samples,
        narrowband_speech.samples.repeat(2),
    )


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("command=sox {in} -r 16k {out} trim 1", "returns 3.00 s for 4.00 s"),
        ("command=cat", "returns audio at 8000 Hz"),
        ("command=echo no GPU >&2; exit 3", r"failed with status 3 \(no GPU\)"),
        ("class=custom.py:LongDelay", r"shifts the audio by \+0.50 s"),
        ("class=custom.py:Missing", "cannot be loaded"),
    ],
)
def test_rejects_invalid_output(build_extender, narrowband_speech, option, message):
    with pytest.raises(BweError, match=message):
        build_extender(option)(narrowband_speech)


def test_identity_tracks_source_files_and_method_name_must_be_unique(build_extender, tmp_path):
    for option in ("command=python custom.py --in={in} 2>> log", "class=custom.py:Nbwe"):
        identity = compute_extender_identity(build_extender(option))
        (tmp_path / "log").write_text(option)
        assert compute_extender_identity(build_extender(option)) == identity
        (tmp_path / "custom.py").write_text(option)
        assert compute_extender_identity(build_extender(option)) != identity
    (tmp_path / "bwe.conf").write_text("--nbwe-command=cat\n")
    with pytest.raises(BweError, match=r"bwe\.conf:1: --nbwe-command defines nbwe"):
        read_config(tmp_path / "bwe.conf")
