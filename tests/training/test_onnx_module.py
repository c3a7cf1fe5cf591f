"""ONNX graphs in PyTorch, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

from bwe.graphs.runtime import OnnxGraph
from bwe.graphs.torch_module import OnnxModule, TorchConversionError

pytestmark = pytest.mark.filterwarnings("ignore")


class FilterbankNetwork(nn.Module):
    """Uses the operators of ResNets, CAM++ and ERes2Net."""

    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(
            nn.Conv2d(1, 8, 3, (2, 1), 1), nn.BatchNorm2d(8), nn.Hardtanh(0, 20), nn.MaxPool2d(2)
        )
        self.dense = nn.Sequential(nn.ReLU(), nn.BatchNorm1d(40), nn.Conv1d(40, 12, 3, 1, 2, 2))
        self.last = nn.Linear(24, 6)

    def forward(self, x):
        x = self.dense(self.front(x.permute(0, 2, 1)[:, None]).flatten(1, 2))
        segments = functional.avg_pool1d(x, 7, 7, ceil_mode=True)
        context = segments[..., None].expand(*segments.shape, 7).reshape(*x.shape[:2], -1)
        first, second = (x * context[..., : x.shape[2]].sigmoid()).chunk(2, dim=1)
        x = torch.cat([functional.silu(first), second + first], 1)
        return self.last(torch.cat([x.mean(2), x.std(2)], 1))


class MaskedNetwork(nn.Module):
    """Uses the operators of ECAPA-TDNN and TitaNet."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv1d(20, 20, 5, padding=2, groups=20, padding_mode="reflect")
        self.attention = nn.Sequential(nn.Conv1d(40, 8, 1), nn.Tanh(), nn.Conv1d(8, 20, 1))

    def forward(self, x, length):
        x = self.first(x.transpose(1, 2)).relu()
        mask = (torch.arange(x.shape[2]) < length[:, None])[:, None]
        mean = (x * mask).sum(2, keepdim=True) / mask.sum(2, keepdim=True)
        logits = self.attention(torch.cat([x, mean.repeat(1, 1, x.shape[2])], 1))
        weights = logits.masked_fill(~mask, -torch.inf).softmax(2)
        return functional.normalize((weights * x).sum(2).clamp(min=1e-10).sqrt())


class WaveformNetwork(nn.Module):
    """A fixed spectrogram, then the operators of SincNet and transformers."""

    def __init__(self):
        super().__init__()
        self.spectrum = nn.Conv1d(1, 16, 32, 16, bias=False)
        self.norm = nn.Sequential(nn.InstanceNorm1d(16, affine=True), nn.PReLU(), nn.LeakyReLU())
        self.mixer = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU())

    def forward(self, x):
        x = self.norm((self.spectrum(x.flatten(1)[:, None]) ** 2 + 1e-6).log()).transpose(1, 2)
        return (torch.einsum("bic,bjc->bij", x, self.mixer(x)).softmax(2) @ x).flip(1).amax(1)


def export_network(network, path, opset):
    example = {"x": torch.randn(2, 50, 20), "length": torch.tensor([50, 30])}
    names = list(example)[: 1 + isinstance(network, MaskedNetwork)]
    axes = {"x": {0: "B", 1: "T"}, "length": {0: "B"}}
    torch.onnx.export(
        network.eval(),
        tuple(example[name] for name in names),
        path,
        dynamo=False,
        input_names=names,
        output_names=["y"],
        dynamic_axes={name: axes[name] for name in names},
        opset_version=opset,
    )
    feed = {"x": torch.randn(3, 61, 20), "length": torch.tensor([61, 40, 9])}
    return {name: feed[name] for name in names}


@pytest.mark.parametrize("opset", [13, 17, 20])
@pytest.mark.parametrize("network_class", [FilterbankNetwork, MaskedNetwork, WaveformNetwork])
def test_forward_update_and_export_match_onnx_runtime(tmp_path, network_class, opset):
    torch.manual_seed(0)
    feed = export_network(network_class(), path := tmp_path / "net.onnx", opset)
    module, arrays = OnnxModule(path, "y"), {name: x.numpy() for name, x in feed.items()}
    (before,) = module(feed)
    np.testing.assert_allclose(before.detach(), OnnxGraph(path).run(["y"], arrays)[0], atol=1e-4)

    before[:, 0].sum().backward()
    with torch.no_grad():
        for matrix in module.parameters():
            matrix -= 0.01 * matrix.grad.sign()
        (after,) = module(feed)
    assert after[:, 0].sum() < before[:, 0].sum()
    onnx.save(module.to_onnx(), updated_path := tmp_path / "changed.onnx")
    np.testing.assert_allclose(after, OnnxGraph(updated_path).run(["y"], arrays)[0], atol=1e-4)
    assert onnx.load(updated_path).graph.ByteSize() == onnx.load(path).graph.ByteSize()
    if network_class is WaveformNetwork:
        assert len(module.matrices) == 1  # The spectrogram kernel is frozen.


def test_unsupported_operator_error_names_operator(tmp_path, write_onnx):
    path = write_onnx(tmp_path / "n.onnx", "(float[B, T] x) => (float[B, T] y) { y = Atan(x) }")
    with pytest.raises(TorchConversionError, match="uses Atan"):
        OnnxModule(path, "y")
