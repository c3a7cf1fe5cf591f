"""Notes and warnings about input that gives unreliable results. Paths are passed as `str`."""

import numpy as np
import pytest

from bwe.audio import Audio, write_audio
from bwe.backend import BackendSettings
from bwe.commands.apply import apply_to_data_dir
from bwe.commands.embed import embed_data_dir
from bwe.commands.scoring import score_trials, train_backend
from bwe.data import DataDir, tools, write_table
from bwe.data.ark import ArkWriter, read_embeddings
from bwe.data.trials import Trials
from bwe.errors import BweWarning
from bwe.extend import Extender
from bwe.models.load import load_scorer

pytestmark = pytest.mark.filterwarnings("error::bwe.errors.BweWarning")


def test_notes_count_short_and_narrowband_clips(
    tmp_path, speech, narrowband_speech, pretrained_model
):
    def collect_notes(**clips):
        for name, audio in clips.items():
            write_audio(f"{tmp_path}/clips/{name}.wav", audio)
        notes, directories = [], (f"{tmp_path}/clips", f"{tmp_path}/embeddings")
        embed_data_dir(str(pretrained_model), *directories, notes.append, all_frames=True)
        return [note for note in notes if " clips (" in note]

    assert collect_notes(a=speech, b=speech, c=speech) == []
    short_note, narrowband_note = collect_notes(
        d=Audio(speech.samples[16000:24000], 16000),
        e=narrowband_speech,
        f=narrowband_speech.resample(16000),
    )
    assert "1 of 6 clips (d.wav) are shorter than" in short_note
    assert "2 of 6 clips (e.wav, f.wav) are narrowband" in narrowband_note
    assert len(read_embeddings(f"{tmp_path}/embeddings/xvector.scp")[0]) == 6


def test_backend_training_warns_about_few_embeddings(tmp_path):
    def train_random_backend(speaker_count):
        rng, ark = np.random.default_rng(0), tmp_path / "a.ark"
        utt2spk = {f"{s}-{clip}": s for s in range(speaker_count) for clip in range(4)}
        with ark.open("wb") as file:
            writer = ArkWriter(file, ark)
            for utt in utt2spk:
                writer.write(utt, rng.normal(size=8).astype(np.float32))
        write_table(scp, writer.index)
        write_table(f"{tmp_path}/utt2spk", utt2spk)
        train_backend(scp, f"{tmp_path}/utt2spk", f"{tmp_path}/{speaker_count}", BackendSettings())

    scp = f"{tmp_path}/a.scp"
    with pytest.warns(BweWarning, match="20 embeddings of 5 speakers may be too few"):
        train_random_backend(5)
    train_random_backend(60)
    symmetric_trials = Trials.from_pairs(["0-0", "1-0"], ["1-0", "0-0"], [False, False])
    forward_score, reverse_score = score_trials(
        load_scorer(f"{tmp_path}/60"), symmetric_trials, scp, scp
    )
    assert forward_score == pytest.approx(reverse_score, abs=1e-4)


def test_data_dir_functions_accept_str_paths(tmp_path, data_dir):
    apply_to_data_dir(str(data_dir), output_directory := f"{tmp_path}/out", Extender())
    assert tools.fix(output_directory) == []
    assert tools.validate(output_directory).utt2spk == DataDir.read(str(data_dir)).utt2spk
    assert tools.combine([output_directory]).wav == DataDir.read(output_directory).wav
