"""Kaldi data dirs, tables and archives. `trials` imports Arrow, so it is not re-exported."""

from bwe.data.datadir import DataDir
from bwe.data.tables import read_table, write_table

__all__ = ["DataDir", "read_table", "write_table"]
