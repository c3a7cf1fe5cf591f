"""Python API of `bwe apply`."""

from bwe.commands.apply import apply_to_data_dir

__all__ = ["apply_to_data_dir"]
