"""Kaldi's front end: MFCC, energy VAD, deltas and sliding mean normalisation."""

from bwe.features.mfcc import Fbank, Mfcc
from bwe.features.normalise import Normaliser, add_deltas
from bwe.features.vad import EnergyVad

__all__ = ["EnergyVad", "Fbank", "Mfcc", "Normaliser", "add_deltas"]
