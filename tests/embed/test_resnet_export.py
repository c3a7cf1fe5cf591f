"""A ResNet's ONNX export must run in ONNX Runtime, in ncnn and in the PyTorch interpreter."""

import numpy as np
import onnx
import pytest
import torch

from bwe.embed.formats.resnet_onnx import convert_resnet_to_onnx
from bwe.embed.networks.resnet import Resnet
from bwe.embed.settings import ResnetSettings
from bwe.graphs.runtime import OnnxGraph
from bwe.graphs.split import SplitGraph
from bwe.graphs.torch_module import OnnxModule


@pytest.mark.parametrize("extractor_type", ["resnet34", "se-res2net"])
@torch.no_grad()
def test_export_matches_pytorch(tmp_path, capfd, extractor_type):
    torch.manual_seed(0)
    uses_ncnn = extractor_type == "resnet34"
    settings = ResnetSettings(width=64, blocks=(2,) if uses_ncnn else (1,))
    module = Resnet(extractor_type, 24, settings).eval()
    for parameter in module.parameters():
        if parameter.ndim == 1:  # A batch-norm scale of zero would hide its block.
            parameter.uniform_(0.3, 0.7)
    onnx.save(convert_resnet_to_onnx(module, 24), path := tmp_path / "model.onnx")
    assert capfd.readouterr() == ("", "")
    assert b"resnet.py" not in path.read_bytes()
    graphs = [OnnxGraph(path), *([SplitGraph.from_file(path, "embs")] if uses_ncnn else [])]
    for shape in (1, 3, 24), (3, 57, 24), (1, 400, 24):
        feats = torch.randn(shape)
        outputs = [graph.run(["embs"], {"feats": feats.numpy()})[0] for graph in graphs]
        for actual in (*outputs, OnnxModule(path, "embs")({"feats": feats})[0]):
            np.testing.assert_allclose(actual, module(feats), atol=1e-4)
