"""Batched inference against single clips (with a mocked GPU), and ncnn against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from bwe.audio import Audio
from bwe.embed import batching, extractor
from bwe.embed.pipeline import EmbeddingInput, embed_clips
from bwe.errors import BweError
from bwe.graphs import split
from bwe.graphs.split import SplitGraph
from bwe.models.load import load_extractor


class RandomResNet(nn.Module):
    """Residual blocks of random shapes. The pooling takes two block outputs and the input."""

    def __init__(self, rng):
        super().__init__()

        def sample_pair(*choices):
            return tuple(int(n) for n in rng.choice(choices, 2))

        self.first = nn.Conv2d(
            1, 64, sample_pair(1, 3, 5), sample_pair(1, 2), sample_pair(0, 1, 2), sample_pair(1, 2)
        )
        self.blocks = nn.ModuleList(nn.Conv2d(64, 64, 3, padding=1, bias=n % 2) for n in range(4))

    def forward(self, feats):
        feature_maps = [self.first(feats.transpose(1, 2)[:, None])]
        for block in self.blocks:
            feature_maps.append((block(feature_maps[-1].relu()) + feature_maps[-1]).relu())
        return torch.cat(
            [feature_maps[2].mean((2, 3)), feature_maps[-1].std((2, 3)), feats.mean(1)], dim=1
        )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(12))
def test_ncnn_matches_onnx_runtime(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(split, "_TILE_FRAMES", [2048, 16, 7][seed % 3])
    rng, path = np.random.default_rng(seed), tmp_path / "net.onnx"
    torch.manual_seed(seed)
    io_names = {"input_names": ["feats"], "output_names": ["embs"]}
    axes = {"feats": {0: "B", 1: "T"}}
    example = torch.zeros(1, 30, 23)
    torch.onnx.export(RandomResNet(rng), example, path, dynamo=False, dynamic_axes=axes, **io_names)
    feed = {"feats": rng.normal(size=(2, rng.integers(15, 90), 23)).astype(np.float32)}
    expected = onnxruntime.InferenceSession(path).run(None, feed)
    np.testing.assert_allclose(
        SplitGraph.from_file(path, "embs").run(["embs"], feed), expected, atol=1e-5
    )


@pytest.mark.parametrize("extractor_type", ["tdnn", "onnx"])
def test_embedding_is_independent_of_batch(
    monkeypatch, speech, work_dir, pretrained_model, extractor_type
):
    system = work_dir if extractor_type == "tdnn" else pretrained_model
    lengths = [32000, 3300, 48000, 32000, 20000, 32000, 48000]
    clips = [Audio(speech.samples[999 * n :][:size], 16000) for n, size in enumerate(lengths, 1)]
    expected = list(map(load_extractor(system, all_frames=True), clips))
    monkeypatch.setattr(extractor, "has_gpu", lambda: True)
    monkeypatch.setattr(batching, "_MAX_BUFFER_CLIPS", 6)
    batched, batch_sizes = load_extractor(system, all_frames=True), []
    network = batched.batch_network
    batched.batch_network = network._replace(
        run=lambda b: batch_sizes.append(len(b)) or network.run(b)
    )
    inputs = (EmbeddingInput(index, batched, clip) for index, clip in enumerate(clips))
    keys, embeddings = zip(*((key, e.embedding) for key, e in embed_clips(inputs)), strict=True)
    assert keys == tuple(range(len(clips)))
    assert max(batch_sizes) >= 3
    np.testing.assert_allclose(embeddings, expected, atol=1e-4 * abs(np.array(expected)).max())

    batched.batch_network = network._replace(run=lambda b: network.run(b) * np.nan)
    with pytest.raises(BweError, match=r"^first: .*NaN"):
        list(embed_clips([EmbeddingInput("first", batched, clips[0])]))
