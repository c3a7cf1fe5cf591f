"""ResNet-34 (He et al., 2016) and SE-Res2Net (Gao et al., 2021; Hu et al., 2018) on filterbanks."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from bwe.embed.frame_extractor import average_chunk_embeddings
from bwe.embed.settings import ResnetSettings

_RES2NET_SCALE = 4
_SE_REDUCTION = 4


def _build_conv_bn(
    in_dim: int, out_dim: int, kernel_size: int, stride: int | tuple[int, int] = 1
) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_dim, out_dim, kernel_size, stride, kernel_size // 2, bias=False),
        nn.BatchNorm2d(out_dim),
    )


def _zero_init_norm(conv_bn: nn.Sequential) -> nn.Sequential:
    """Zero the batch-norm scale, so a block starts as its shortcut and converges faster."""
    nn.init.zeros_(conv_bn.get_parameter("1.weight"))
    return conv_bn


def _build_shortcut(in_dim: int, out_dim: int, stride: int) -> nn.Module:
    if (stride, in_dim) == (1, out_dim):
        return nn.Identity()
    return _build_conv_bn(in_dim, out_dim, 1, stride)


class _BasicBlock(nn.Module):
    """A residual block of two 3×3 convolutions."""

    def __init__(self, in_dim: int, out_dim: int, stride: int) -> None:
        super().__init__()
        self.first = _build_conv_bn(in_dim, out_dim, 3, stride)
        self.last = _zero_init_norm(_build_conv_bn(out_dim, out_dim, 3))
        self.shortcut = _build_shortcut(in_dim, out_dim, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.last(self.first(x).relu_()) + self.shortcut(x)).relu_()


class _SeRes2Block(nn.Module):
    """A Res2Net block, whose chained channel groups widen the receptive field, with an SE gate."""

    def __init__(self, in_dim: int, out_dim: int, stride: int) -> None:
        super().__init__()
        group_dim = out_dim // _RES2NET_SCALE
        self.first = _build_conv_bn(in_dim, out_dim, 3, stride)
        self.last = _zero_init_norm(_build_conv_bn(out_dim, out_dim, 1))
        self.chain = nn.ModuleList(
            _build_conv_bn(group_dim, group_dim, 3) for _ in range(_RES2NET_SCALE - 1)
        )
        self.gate = nn.Sequential(
            nn.Linear(out_dim, out_dim // _SE_REDUCTION),
            nn.ReLU(),
            nn.Linear(out_dim // _SE_REDUCTION, out_dim),
            nn.Sigmoid(),
        )
        self.shortcut = _build_shortcut(in_dim, out_dim, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        groups = list(self.first(x).relu_().chunk(_RES2NET_SCALE, dim=1))
        for i, conv_bn in enumerate(self.chain, 1):
            groups[i] = conv_bn(groups[i] + groups[i - 1] if i > 1 else groups[i]).relu_()
        y = self.last(torch.cat(groups, dim=1))
        gate = self.gate(y.mean((2, 3)))[..., None, None]
        return torch.addcmul(self.shortcut(x), y, gate).relu_()


BLOCK_CLASSES = {"resnet34": _BasicBlock, "se-res2net": _SeRes2Block}


class Resnet(nn.Module):
    """Maps (clips, frames, filterbanks) to (clips, embedding)."""

    def __init__(self, extractor_type: str, bin_count: int, settings: ResnetSettings) -> None:
        super().__init__()
        dim, strides = settings.width, (settings.frame_stride, settings.bin_stride)
        layers: list[nn.Module] = [
            _build_conv_bn(1, dim, max(strides) + 1 | 1, strides),
            nn.ReLU(inplace=True),
        ]
        bin_count = -(-bin_count // settings.bin_stride)
        for stage, block_count in enumerate(settings.blocks):  # Later stages halve both axes.
            for stride in [2 if stage else 1] + [1] * (block_count - 1):
                in_dim, dim = dim, settings.width << stage
                layers.append(BLOCK_CLASSES[extractor_type](in_dim, dim, stride))
                bin_count = -(-bin_count // stride)
        self.trunk = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        self.frames = nn.Linear(dim * bin_count, settings.pooled_width)
        self.attention = nn.Sequential(
            nn.Linear(settings.pooled_width, 64), nn.Tanh(), nn.Linear(64, settings.heads)
        )
        self.embedding = nn.Linear(2 * settings.pooled_width, settings.embedding_dim)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.pool(self.compute_frame_outputs(x))

    def compute_frame_outputs(self, x: torch.Tensor) -> torch.Tensor:
        return self.frames(self.trunk(x[:, None]).permute(0, 2, 3, 1).flatten(2)).relu().float()

    def pool(self, frames: torch.Tensor) -> torch.Tensor:
        weights = self.attention(frames).float().softmax(1)[..., None]  # (clips, frames, heads, 1)
        frames = frames.unflatten(2, (weights.shape[2], -1))  # One channel group per head.
        mean = (weights * frames).sum(1)
        variance = (weights * frames * frames).sum(1) - mean * mean
        return self.embedding(torch.cat([mean, variance.clamp(min=1e-5).sqrt()], dim=2).flatten(1))


class FrozenResnet:
    """A trained `Resnet` for inference on NumPy arrays."""

    def __init__(self, module: Resnet) -> None:
        self.module = module.eval().requires_grad_(False)

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        return average_chunk_embeddings(lambda chunk: self.embed_batch([chunk])[0], frames)

    @torch.inference_mode()
    def embed_batch(self, clips: Sequence[np.ndarray]) -> np.ndarray:
        """Return (clips, dim) for equal-length `clips`. Column 0, the VAD's energy, is dropped."""
        batch = self.module.embedding.weight.new_tensor(np.stack(clips)[..., 1:])
        return self.module(batch).cpu().numpy()
