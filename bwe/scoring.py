"""Python API of `bwe train-backend` and `bwe score`."""

from bwe.commands.scoring import score_trials, train_backend

__all__ = ["score_trials", "train_backend"]
