"""Wrappers for Kaldi's binaries: the recipe's second engine, and the benchmarks' baseline."""

from bwe.kaldi.binaries import Kaldi

__all__ = ["Kaldi"]
