"""Python API of `bwe train-extender`."""

from bwe.commands.train_extender import train_extender

__all__ = ["train_extender"]
