"""Auto-encoders that reduce the dimension of the narrowband input x. y is the high band."""

import torch
from torch import nn
from torch.nn.functional import mse_loss

from bwe.extend.cvae.model import Encoder
from bwe.extend.cvae.settings import CvaeSettings


def _build_mlp(input_dim: int, hidden_dim: int, output_dim: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(input_dim, hidden_dim),
        nn.ReLU(),
        nn.Linear(hidden_dim, hidden_dim),
        nn.ReLU(),
        nn.Linear(hidden_dim, output_dim),
    )


def _sample_latent(moments: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Sample the Gaussian with `moments` (mean, log variance). Also return its KL to N(0, I)."""
    mean, log_variance = moments.chunk(2, dim=1)
    divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
    return mean + torch.randn_like(mean) * (log_variance / 2).exp(), divergence


class AutoEncoder(nn.Module):
    """The network of `settings.reducer`. `forward` returns its training loss."""

    def __init__(self, x_dim: int, y_dim: int, settings: CvaeSettings) -> None:
        super().__init__()
        self.settings = settings
        reducer, dim, hidden_dim = settings.reducer, settings.dim, settings.hidden
        code_dim = 2 * dim if reducer in ("vae", "cvae") else dim
        self.encode_x = _build_mlp(x_dim, hidden_dim, code_dim)
        if reducer == "cvae":
            self.encode_y = _build_mlp(y_dim, hidden_dim, 2 * dim)
            self.decode_y = _build_mlp(2 * dim, hidden_dim, y_dim)
        else:
            self.decode_x = _build_mlp(dim, hidden_dim, x_dim)
        if reducer == "ssae":
            self.decode_y = _build_mlp(dim, hidden_dim, y_dim)

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        code, weight = self.encode_x(x), self.settings.reconstruction_weight
        match self.settings.reducer:
            case "sae":
                return mse_loss(self.decode_x(code), x)
            case "ssae":
                return mse_loss(self.decode_x(code), x) + mse_loss(self.decode_y(code), y)
            case "vae":
                z, divergence = _sample_latent(code)
                return mse_loss(self.decode_x(z), x) * x.shape[1] + divergence
        # Information on y that the condition lacks must pass through z, and is penalised by its KL.
        condition, condition_divergence = _sample_latent(code)
        z, divergence = _sample_latent(self.encode_y(y))
        error = mse_loss(self.decode_y(torch.cat([z, condition], dim=1)), y)
        return weight * error + divergence + 0.01 * condition_divergence

    def export_encoder(self) -> Encoder:
        """Return the layers from x to the bottleneck, or to its mean."""
        linear_layers = [layer for layer in self.encode_x if isinstance(layer, nn.Linear)]
        layers = [torch.vstack([m.weight.T, m.bias]).detach().cpu().numpy() for m in linear_layers]
        return [*layers[:-1], layers[-1][:, : self.settings.dim]]
