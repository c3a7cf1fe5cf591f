import numpy as np
import pytest
import torch
from speechmos import dnsmos

from bwe.audio import Audio, write_audio
from bwe.augment import NoiseCorpus
from bwe.augment.synthetic import generate_noise, generate_room
from bwe.commands.scoring import read_labelled_embeddings
from bwe.data import DataDir, read_table
from bwe.enhance import Enhance, networks
from bwe.enhance.examples import NoisyChunkSampler
from bwe.enhance.settings import EnhanceSettings
from bwe.enhance.train import train_enhancer
from bwe.models.losses import SpeakerLoss
from bwe.pipe.clips import load_clips
from bwe.pipe.entry import Pipe
from bwe.recipe.report.results import read_tsv
from bwe.recipe.studies import distortions


def test_untrained_autoencoder_is_identity(speech):
    network = networks.Dae(4)
    torch.nn.init.zeros_(network.last.bias)
    error = network.enhance_samples(speech.samples) - speech.samples
    assert error.std() < 0.01 * speech.samples.std()  # Only the bin at 8 kHz is lost.


@pytest.mark.parametrize("network_class", [networks.Mask, networks.Dae])
def test_output_is_invariant_to_block_size_and_gain(speech, monkeypatch, network_class):
    torch.manual_seed(0)
    network = network_class(4)
    torch.nn.init.normal_(network.last.weight, std=0.05)
    expected = network.enhance_samples(speech.samples)
    monkeypatch.setattr(networks, "_BLOCK_SAMPLES", 70 * networks.HOP_SIZE)
    np.testing.assert_allclose(network.enhance_samples(speech.samples / 8) * 8, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("noise_type", "snr_db"), [("noise", 0), ("music", 15), ("babble", 5), ("babble", -5)]
)
def test_sampled_corruption_has_specified_snr(tmp_path, speech, noise_type, snr_db):
    for seed in range(40):
        write_audio(
            tmp_path / f"{seed}.wav",
            Audio(np.random.default_rng(seed).normal(0, 0.1, 99999), 16000),
        )
    noise_paths = {
        noise_type: sorted(map(str, tmp_path.iterdir()))
        for noise_type in ("noise", "music", "babble")
    }
    noisy = speech
    for step in distortions.sample_corruption(
        distortions.Distortion(noise_type, snr_db), noise_paths, np.random.default_rng(0)
    ):
        noisy = step(noisy)
    speech_fraction = np.corrcoef(noisy.samples, speech.samples)[0, 1] ** 2
    assert 10 * np.log10(speech_fraction / (1 - speech_fraction)) == pytest.approx(snr_db, abs=0.2)


@pytest.mark.parametrize("noise_type", ["noise", "music", "reverb"])
def test_training_pairs_are_seeded_aligned_and_within_snr_range(tmp_path, speech, noise_type):
    write_audio(
        tmp_path / "a.wav", generate_room(0) if noise_type == "reverb" else generate_noise(0)
    )
    settings = EnhanceSettings(batch_size=40, seconds=1, clean_share=0)
    noises = NoiseCorpus({noise_type: [str(tmp_path / "a.wav")]})
    sampler = NoisyChunkSampler([speech.to_pcm16()], np.zeros(1, int), noises, settings)
    (noisy, clean, _), (repeated, _, _) = (sampler(np.random.default_rng(0)) for _ in range(2))
    np.testing.assert_array_equal(noisy, repeated)
    np.testing.assert_allclose(noisy.std(axis=1), clean.std(axis=1), rtol=0.02)
    speech_fractions = np.array(
        [np.corrcoef(*pair)[0, 1] ** 2 for pair in zip(noisy, clean, strict=True)]
    )
    snrs_db = 10 * np.log10(speech_fractions / (1 - speech_fractions))
    assert -3 < np.median(snrs_db) < 12
    assert snrs_db.max() < 19


def test_mask_training_reduces_speaker_loss(tmp_path, work_dir):
    write_audio(tmp_path / "noise/a.wav", generate_noise(0))
    labelled_embeddings = read_labelled_embeddings(
        work_dir / "exp/wide/xvectors_train_aug/xvector.scp", work_dir / "data/train_aug/utt2spk"
    )
    loss = SpeakerLoss(work_dir, *labelled_embeddings)
    speakers = read_table(work_dir / "data/train/utt2spk").values()
    settings = EnhanceSettings(
        mask_channels=4, steps=60, batch_size=8, seconds=1, learning_rate=0.02
    )
    sampler = NoisyChunkSampler(
        load_clips(work_dir / "data/train"),
        np.array([loss.speaker_indices[s] for s in speakers]),
        NoiseCorpus.from_directory(tmp_path),
        settings,
    )
    mask = train_enhancer(sampler, loss)
    batches = [[*map(torch.tensor, sampler(np.random.default_rng([9, n])))] for n in range(10)]
    loss_before, loss_after = (
        sum(loss(f(x), labels).item() for x, _, labels in batches) for f in (torch.clone, mask)
    )
    assert loss_after < loss_before


def test_noise_study_end_to_end(
    tmp_path,
    repo_root,
    run_tiny_recipe,
    write_conf_dir,
    run_command,
    read_eer_table,
    narrowband_speech,
):
    study_dir = tmp_path / "work"
    conf_dir = write_conf_dir(
        recipe="--noise-study=true --noise-snrs=0 --down=false "
        "--mos=dnsmos --mos-clips=1 --cosine=false --adaptation-clips=0 --calibration-clips=0",
        augment="--kinds=noise,reverb --speeds=",
        bwe="--method=up",
        tdnn="--min-steps=60",
        # DNSMOS doubles a clip until it passes 9 s: 2.3 s fills one window, and 2 s seven.
        demo="--eval-speakers=5 --dev-speakers=2 --train-speakers=10 --seconds=2.3",
    )
    run_tiny_recipe(study_dir, "--conf-dir", conf_dir)
    rows = read_eer_table(study_dir, "noise.tsv")
    assert len(rows) == 4 * 3 * 2
    assert rows["org+none+augmented"]["eer"] == read_eer_table(study_dir)["J"]["eer"]
    mos = {row["condition"]: row["mos"] for row in read_tsv(study_dir / "exp/results/mos.tsv")}
    assert mos.keys() == rows.keys() | set("AEJ")
    assert all(0.5 < value < 5 for value in mos.values())
    for data_name, conditions in {
        "eval": ["J", "org+none+clean", "org+none+augmented"],
        "eval_up": ["A", "E"],
        "eval_noise0": ["noise0+none+clean", "noise0+none+augmented"],
        "eval_large-room_dae": ["large-room+dae+clean", "large-room+dae+augmented"],
    }.items():
        # The oracle is the speechmos package, on the one clip that --mos-clips=1 selects.
        entry = DataDir.read(study_dir / "data" / data_name).wav["synth0000-0-0"]
        expected_mos = dnsmos.run(*Pipe.parse(entry).load_audio())["ovrl_mos"]
        for condition in conditions:
            assert mos[condition] == pytest.approx(expected_mos, abs=0.005), condition
    assert mos["noise0+none+clean"] < mos["J"] - 1  # 1.11 against 2.76; neither needs training.
    page = (study_dir / "exp/results/report.html").read_text()
    assert "small-room" in page
    assert "Predicted MOS against EER" in page

    def list_noise_paths(*names):
        entries = (
            e for name in names for e in DataDir.read(study_dir / "data" / name).wav.values()
        )
        return {step.file for e in entries for step in Pipe.parse(e).steps if hasattr(step, "file")}

    assert not list_noise_paths("train_aug") & list_noise_paths(
        "eval_noise0", "eval_small-room", "eval_large-room"
    )
    assert not list_noise_paths("eval_small-room") & list_noise_paths("eval_large-room")

    # A noisy call: enhanced, then extended, by commands and by a wav.scp pipe.
    model = study_dir / "exp/enhance/dae.safetensors"
    write_audio(tmp_path / "call.wav", narrowband_speech)
    enhanced = run_command("bwe", "enhance", "--model", model, tmp_path / "call.wav", "-").stdout
    DataDir({"wav.scp": {"a": str(tmp_path / "call.wav")}, "utt2spk": {"a": "a"}}).write(
        tmp_path / "in"
    )
    args = "--method", "nbwe", "--enhance", model, tmp_path / "in", tmp_path / "piped"
    run_command(repo_root / "local/bwe_apply.py", *args)
    piped = run_command("bash", "-c", DataDir.read(tmp_path / "piped").wav["a"][:-1]).stdout
    extended = run_command("bwe", "extend", "--method", "nbwe", "-", "-", stdin=enhanced).stdout
    assert extended == piped
    assert Enhance(str(model))(narrowband_speech).rate == 8000


def test_pretrained_mask_attenuates_and_preserves_length(speech):
    enhanced = Enhance()(speech)
    assert (len(enhanced.samples), enhanced.rate) == (len(speech.samples), 16000)
    assert 0.01 < enhanced.samples.std() / speech.samples.std() < 1
