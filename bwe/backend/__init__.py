"""Scoring of speaker embeddings: centring, LDA, length normalisation, PLDA and cosine."""

from bwe.backend.model import Backend, BackendSettings
from bwe.backend.plda import Plda

__all__ = ["Backend", "BackendSettings", "Plda"]
