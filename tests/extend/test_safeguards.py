"""Clipped input, and outputs that must not be replaced or resumed silently."""

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from bwe.audio import Audio, write_audio
from bwe.audio.bandwidth import is_narrowband
from bwe.augment import Narrow
from bwe.cli import bwe
from bwe.errors import BweError, BweWarning
from bwe.recipe.corpora.demo import synthesise_clip
from bwe.training import loop
from bwe.training.lock import lock_output


def invoke_command(*args):
    return CliRunner().invoke(bwe, list(map(str, args)), catch_exceptions=False)


def clip_audio(audio, gain_db):
    """Amplify `audio` to `gain_db` above full scale at 16 kHz, and clip it."""
    samples = audio.resample(16000).samples
    amplified = samples * np.float32(10 ** (gain_db / 20) / np.abs(samples).max())
    return Audio(amplified.clip(-1, 1), 16000).quantise()


@pytest.mark.parametrize("gain_db", [10, 15, 25])
def test_clipping_does_not_change_bandwidth(gain_db):
    for speaker in range(5):
        wideband = synthesise_clip(speaker, 0, 0, 3)
        assert is_narrowband(clip_audio(Narrow("g711")(wideband), gain_db))
        assert not is_narrowband(clip_audio(wideband, gain_db))


def test_shipped_mask_warns_in_help_and_on_every_run(tmp_path, narrowband_speech):
    write_audio(tmp_path / "a.wav", Audio(narrowband_speech.samples[:4000], 8000))
    (tmp_path / "data").mkdir()
    (tmp_path / "data/wav.scp").write_text(f"a {tmp_path}/a.wav\n")
    (tmp_path / "data/utt2spk").write_text("a a\n")
    assert "harms pretrained models" in invoke_command("enhance", "--help").stdout
    for args in (
        ["enhance", tmp_path / "a.wav", tmp_path / "b.wav"],
        ["apply", "--enhance", "shipped", tmp_path / "data", tmp_path / "enhanced"],
    ):
        assert "raises the EER of pretrained extractors" in invoke_command(*args).stderr


@pytest.mark.parametrize("name", ["", "a.wav"])
def test_replacing_earlier_output_prints_note(tmp_path, speech, name):
    write_audio(tmp_path / "in/a.wav", speech)
    args = "narrow", tmp_path / "in" / name, tmp_path / "out" / name
    assert "replaced" not in invoke_command(*args).stderr
    assert "replaced" in invoke_command(*args).stderr.rpartition(": ")[2]


def test_export_does_not_replace_another_model(pretrained_model, tmp_path):
    (path := tmp_path / "speaker.onnx").write_bytes(pretrained_model.read_bytes())
    with pytest.raises(BweError, match="did not write it"):
        invoke_command("export-extender", path)
    assert path.read_bytes() == pretrained_model.read_bytes()


def test_train_extender_rejects_output_of_running_command(tmp_path):
    with (
        lock_output(tmp_path / "model", tmp_path / ".model.lock"),
        pytest.raises(BweError, match="another run is writing it"),
    ):
        invoke_command("train-extender", tmp_path / "speech", tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_checkpoint_of_other_data_is_not_resumed(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)

    def count_trained_steps(gain):
        model, steps = torch.nn.Linear(2, 2), []
        loop.train_model(
            model,
            lambda rng: [gain * rng.standard_normal(2, np.float32)],
            lambda training_fraction, batch: model(batch).sum(),
            step_count=3,
            learning_rate=0.1,
            weight_decay=0,
            seed=0,
            checkpoint_path=tmp_path / "checkpoint",
            progress=lambda step, *_: steps.append(step),
        )
        return len(steps)

    assert [count_trained_steps(1), count_trained_steps(1)] == [3, 0]
    with pytest.warns(BweWarning, match="trained on other data"):
        assert count_trained_steps(2) == 3
