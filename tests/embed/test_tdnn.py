import kaldi_io
import numpy as np
import pytest
import torch
from torch.nn import functional

from bwe.audio import Audio, write_audio
from bwe.data import DataDir, read_table
from bwe.data.ark import read_array
from bwe.embed.networks.tdnn import Tdnn, TorchXVector
from bwe.embed.networks.xvector import XVector
from bwe.embed.settings import TdnnSettings
from bwe.embed.training.chunks import ChunkSampler
from bwe.features import Normaliser
from bwe.models.load import load_extractor
from bwe.training.loop import to_arrays


@pytest.fixture
def network():
    torch.manual_seed(0)
    network = Tdnn(5, TdnnSettings(width=8, pooled_width=6, embedding_dim=4))
    network(torch.randn(4, 50, 5))  # Updates the batch-norm statistics.
    return network.eval().requires_grad_(False)


def test_network_equals_dilated_convolutions(network):
    x = torch.randn(2, 40, 5)
    h = x.mT
    for layer, dilation in zip(list(network.children())[:5], (1, 2, 3, 1, 1), strict=True):
        kernel = layer.affine.weight.unflatten(1, (len(layer.offsets), -1)).mT
        h = layer.norm(functional.conv1d(h, kernel, layer.affine.bias, dilation=dilation).relu())
    assert h.shape[2] == 40 - 14
    expected = network.tdnn6(torch.cat([h.mean(2), h.std(2, correction=0)], dim=1))
    np.testing.assert_allclose(network(x), expected, atol=1e-4)


@pytest.mark.parametrize("stride", [3, 6])
@pytest.mark.parametrize("frame_count", range(30, 37))
def test_stride_subsamples_frame_outputs(network, stride, frame_count):
    x, network = torch.randn(2, frame_count, 5), TorchXVector.from_state(to_arrays(network))
    np.testing.assert_allclose(
        network.compute_frame_outputs(x, stride),
        network.compute_frame_outputs(x)[:, ::stride],
        atol=1e-5,
    )


@pytest.mark.parametrize("frame_count", [*range(25, 50), 2013, 2014, 2015, 4100])
def test_numpy_embedding_matches_pytorch(network, frame_count):
    x = torch.randn(1, frame_count, 5)
    np.testing.assert_allclose(
        XVector.from_state(to_arrays(network))(x[0].numpy()), network(x)[0], atol=2e-5
    )


def test_sampler_excludes_and_lists_short_clips_and_rare_speakers(work_dir):
    data = DataDir.read(work_dir / "data/train_aug")
    voiced_counts = data.count_voiced_frames()
    min_frames = int(np.median(list(voiced_counts.values())))
    long_utts = {
        s: [u for u in utts if voiced_counts[u] >= min_frames] for s, utts in data.spk2utt.items()
    }
    used_utts = {utt for utts in long_utts.values() if len(utts) >= 5 for utt in utts}
    sampler = ChunkSampler(
        work_dir / "data/train_aug", Normaliser(), TdnnSettings(min_frames=min_frames, min_clips=5)
    )
    assert sampler.list_unused_utts() == sorted(voiced_counts.keys() - used_utts)
    assert list(sampler.frame_counts) == sorted(voiced_counts[utt] for utt in used_utts)


def test_chunks_are_contiguous_normalised_voiced_frames(work_dir):
    data, normaliser = DataDir.read(work_dir / "data/train_aug"), Normaliser(2, 20)
    feats, vad = data.tables["feats.scp"], data.tables["vad.scp"]
    sampler = ChunkSampler(work_dir / "data/train_aug", normaliser, TdnnSettings(min_chunk=40))
    for chunk, label in zip(*sampler.sample_batch(np.random.default_rng(0), 10, 40), strict=True):
        frames = np.vstack(
            [
                normaliser(read_array(feats[u]))[read_array(vad[u]) > 0]
                for u in data.spk2utt[sampler.speakers[label]]
            ]
        )
        start = abs(frames - chunk[0]).sum(axis=1).argmin()
        np.testing.assert_allclose(chunk, frames[start : start + 40], atol=1e-4)


def test_embed_command_matches_recipe_embeddings(tmp_path, work_dir, run_command):
    run_command("bwe", "embed", "--system", work_dir, work_dir / "data/eval_nbwe", tmp_path)
    actual = dict(kaldi_io.read_vec_flt_ark(str(tmp_path / "xvector.ark")))
    reference = read_table(work_dir / "exp/wide/xvectors_eval_nbwe/xvector.scp")
    assert list(actual) == list(read_table(tmp_path / "xvector.scp")) == list(reference)
    for utt, location in reference.items():
        np.testing.assert_allclose(actual[utt], read_array(location), atol=1e-4)


def test_embed_fails_on_clip_without_speech(tmp_path, data_dir, work_dir, expect_error):
    write_audio(tmp_path / "quiet.wav", Audio(np.zeros(8000, np.float32), 8000))
    for name, value in (("wav.scp", tmp_path / "quiet.wav"), ("utt2spk", "s9")):
        with (data_dir / name).open("a") as file:
            print("s9-0", value, file=file)
    assert f"s9-0: {tmp_path}/quiet.wav: has 0 frames" in expect_error(
        "bwe", "embed", "--system", work_dir, data_dir, tmp_path / "out"
    )
    assert not list((tmp_path / "out").iterdir())


def test_long_input_embedding_is_weighted_mean_of_chunks(work_dir):
    extractor = load_extractor(work_dir)
    features = np.random.default_rng(0).normal(0, 5, (10500, 30)).astype(np.float32)
    x = extractor.front_end.normaliser(features)
    embed_chunk = TorchXVector.from_xvector(extractor.network).embed_chunk
    expected = (20 * embed_chunk(x[:10000]) + embed_chunk(x[10000:])) / 21
    prepared = extractor.prepare_features(features, np.ones(10500, bool))
    np.testing.assert_allclose(prepared.compute_embedding().embedding, expected, atol=1e-4)
