"""Speaker classification heads, used only during training."""

import torch
from torch import nn
from torch.nn import functional

from bwe.embed.networks.tdnn import build_batch_norm
from bwe.embed.settings import TdnnSettings


class Softmax(nn.Module):
    """Kaldi's head: tdnn6's ReLU and batch normalisation, then tdnn7 and a softmax."""

    def __init__(self, speaker_count: int, settings: TdnnSettings) -> None:
        super().__init__()
        dim = settings.embedding_dim
        self.layers = nn.Sequential(
            nn.ReLU(),
            build_batch_norm(dim),
            nn.Linear(dim, dim),
            nn.ReLU(),
            build_batch_norm(dim),
            nn.Linear(dim, speaker_count),
        )

    def forward(
        self, embeddings: torch.Tensor, labels: torch.Tensor, progress_fraction: float
    ) -> torch.Tensor:
        return functional.cross_entropy(self.layers(embeddings), labels)


class AmSoftmax(nn.Module):
    """Additive-margin softmax (Wang et al., 2018). Margin warm-up takes the first 30% of steps."""

    def __init__(self, speaker_count: int, settings: TdnnSettings) -> None:
        super().__init__()
        self.settings = settings
        self.norm = build_batch_norm(settings.embedding_dim)
        self.centres = nn.Parameter(0.05 * torch.randn(speaker_count, settings.embedding_dim))

    def forward(
        self, embeddings: torch.Tensor, labels: torch.Tensor, progress_fraction: float
    ) -> torch.Tensor:
        cosines = functional.normalize(self.norm(embeddings)) @ functional.normalize(self.centres).T
        margin = self.settings.margin * min(progress_fraction / 0.3, 1)
        cosines = cosines - margin * functional.one_hot(labels, len(self.centres))
        return functional.cross_entropy(self.settings.scale * cosines, labels)


LOSSES = {"softmax": Softmax, "am-softmax": AmSoftmax}
