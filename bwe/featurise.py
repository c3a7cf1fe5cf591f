"""Python API of `bwe features`."""

from bwe.commands.featurise import write_features

__all__ = ["write_features"]
