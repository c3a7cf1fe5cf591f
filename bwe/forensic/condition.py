"""A recording's measured condition, and the channel that gives other speech that condition."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bwe.audio import NARROWBAND_RATE, WIDEBAND_RATE, Audio, Transform
from bwe.audio.bandwidth import BandEdges, compute_frame_spectra, has_energy_in_band, is_narrowband
from bwe.audio.blocks import split_blocks
from bwe.augment.channel import CHANNELS, TELEPHONE_BAND, TELEPHONE_CODECS, Channel
from bwe.augment.codecs import Codec
from bwe.augment.stages import AddNoise, BandPass, ClipPeaks
from bwe.forensic.codec import TRANSPARENT_KBPS

SIMULATION_VERSION = 3
"""Raise this when `build_channel` gives other samples, so that cached embeddings are redone."""


class Band(NamedTuple):
    title: str
    edge_hz: int


BANDS = {
    "wide": Band("wideband", 8000),
    "6500": Band("band to 6.5 kHz", 6500),
    "5000": Band("band to 5 kHz", 5000),
    "narrow": Band("narrowband", 4000),
    "telephone": Band("telephone band", 3400),
    "2500": Band("band to 2.5 kHz", 2500),
}
"""From the widest to the narrowest."""
_LOW_PASS_BANDS = "6500", "5000", "2500"
DEFAULT_TELEPHONE_CODEC = "g711"
"""Assumed for telephone-band audio whose codec is unknown."""
_UNKNOWN_CODEC = "unknown low-rate codec"
_RECORDED_CODEC = "as recorded"
"""Stands for the channel of a set of calls, which is used with no filter or codec added."""
_SIMULATED_CODECS = TELEPHONE_CODECS | {_UNKNOWN_CODEC: TELEPHONE_CODECS["gsm"]}
_CLEAN_SNR_DB = 21
_SNR_STEP_DB, _SLOPE_STEP_DB = 6, 3
_CLIPPED_FRACTIONS = np.array([0.004, 0.025, 0.12])  # The first counts as unclipped.
_MILD_SNR_DB = 18
_COLOURS: dict[float, str] = {0: "white", -3: "pink", -6: "brown"}  # By dB per octave.
_NOISE_BINS = np.array([10, 16, 24, 34, 48, 66, 86, 109])  # Seven bands of 300–3400 Hz.


@dataclass(frozen=True)
class Noise:
    """Stationary noise: its SNR in 300–3400 Hz, and its spectral slope per octave."""

    snr_db: float
    slope_db: float

    @classmethod
    def measure(cls, speech: Audio) -> Noise:
        """Estimate the noise from the quietest frames of each band."""
        spectra = compute_frame_spectra(speech, NARROWBAND_RATE)[:, : _NOISE_BINS[-1]]
        bands = np.add.reduceat(spectra, _NOISE_BINS[:-1], axis=1) + 1e-20
        smooth = (bands[:-2] + bands[1:-1] + bands[2:]) / 3
        floor = 1.5 * np.percentile(smooth, 5, axis=0)  # That percentile lies under the mean.
        snr = max(bands.mean(axis=0).sum() / floor.sum() - 1, 0.1)
        octaves = np.log2(_NOISE_BINS[1:] + _NOISE_BINS[:-1])
        slope = np.polyfit(octaves, 10 * np.log10(floor / np.diff(_NOISE_BINS)), 1)[0]
        return cls(float(10 * np.log10(snr)), float(slope))

    def quantise(self) -> Noise:
        """Round the SNR to its step, and the slope to that of white, pink or brown noise."""
        slope = np.clip(round(self.slope_db / _SLOPE_STEP_DB), -2, 0) * _SLOPE_STEP_DB
        return Noise(round(self.snr_db / _SNR_STEP_DB) * _SNR_STEP_DB, int(slope))


@dataclass(frozen=True)
class RecordingCondition:
    """Bandwidth, codecs, noise and clipping. The defaults describe clean wideband speech.

    `band` is a key of `BANDS`. `file_codec` is the lossy codec that the file is stored in.
    """

    band: str = "wide"
    telephone_codec: str = ""
    file_codec: Codec | None = None
    noise: Noise | None = None
    clipped_fraction: float = 0

    @classmethod
    def from_band(cls, band: str) -> RecordingCondition:
        return cls(band, DEFAULT_TELEPHONE_CODEC if band == "telephone" else "")

    @classmethod
    def measure(cls, speech: Audio, codec: Codec | None = None) -> RecordingCondition:
        """Estimate the condition of `speech`, from a file that is stored in `codec`."""
        telephone_codec = codec.name if codec and codec.is_telephone else ""
        file_codec = (
            codec if codec and not telephone_codec and codec.kbps < TRANSPARENT_KBPS else None
        )
        condition = replace(
            cls.from_band(_measure_band(speech, bool(file_codec))), file_codec=file_codec
        )
        if telephone_codec and condition.is_narrowband:
            condition = replace(condition, telephone_codec=telephone_codec)
        if condition == cls.from_band("telephone") and BandEdges.from_audio(speech).has_codec_noise:
            condition = replace(condition, telephone_codec=_UNKNOWN_CODEC)
        return replace(
            condition, noise=Noise.measure(speech), clipped_fraction=_measure_clipping(speech)
        )

    def override_channel(self, channel: str) -> RecordingCondition:
        """Apply the examiner's `--channel`. A codec keeps a measured narrow band."""
        if channel in TELEPHONE_CODECS:
            return replace(
                self, band=self.band if self.is_narrowband else "telephone", telephone_codec=channel
            )
        return replace(self, band="narrow" if channel == "plain" else channel, telephone_codec="")

    def quantise(self) -> RecordingCondition:
        """Round noise and clipping to coarse steps, so that cases share cached embeddings."""
        noise = self.noise.quantise() if self.noise and self.noise.snr_db < _CLEAN_SNR_DB else None
        step = abs(np.log(_CLIPPED_FRACTIONS / max(self.clipped_fraction, 1e-9))).argmin()
        return replace(
            self, noise=noise, clipped_fraction=float(_CLIPPED_FRACTIONS[step]) if step else 0
        )

    def to_telephone_band(self) -> RecordingCondition:
        """Return it in the telephone band, with the default codec unless one is known."""
        is_known = self.telephone_codec not in ("", _UNKNOWN_CODEC)
        codec = self.telephone_codec if is_known else DEFAULT_TELEPHONE_CODEC
        return replace(self, band="telephone", telephone_codec=codec)

    def to_recorded_channel(self) -> RecordingCondition:
        return replace(self, band="telephone", telephone_codec=_RECORDED_CODEC, file_codec=None)

    def find_nearest_clean(self) -> RecordingCondition:
        """Return the nearest of `CLEAN_CONDITIONS`, or the recorded channel."""
        if self.is_recorded_channel:
            return RecordingCondition().to_recorded_channel()
        band = {"6500": "wide", "5000": "wide", "2500": "telephone"}.get(self.band, self.band)
        return self.from_band(band)

    @property
    def is_recorded_channel(self) -> bool:
        return self.telephone_codec == _RECORDED_CODEC

    @property
    def channel_label(self) -> str:
        return str(replace(self, noise=None, clipped_fraction=0))

    @property
    def is_call(self) -> bool:
        return self.band in ("narrow", "telephone")

    @property
    def edge_hz(self) -> int:
        return BANDS[self.band].edge_hz

    @property
    def is_narrowband(self) -> bool:
        return self.edge_hz <= NARROWBAND_RATE / 2

    @property
    def is_nearly_clean(self) -> bool:
        """Whether `find_nearest_clean` can replace it for a set whose audio is missing."""
        return (
            self.band in ("wide", "6500", "narrow", "telephone")
            and self.telephone_codec in ("", DEFAULT_TELEPHONE_CODEC)
            and not (self.file_codec or self.clipped_fraction)
            and (not self.noise or self.noise.snr_db >= _MILD_SNR_DB)
        )

    def can_simulate(self, other: RecordingCondition) -> bool:
        """Return whether its band covers that of `other`. 6.5 kHz counts as wideband."""
        return other.is_recorded_channel or self.edge_hz >= min(
            other.edge_hz, BANDS["6500"].edge_hz
        )

    def limit_band(self, audio: Audio) -> Audio:
        """Filter out what lies outside the band, so that all recordings of one band match there."""
        audio = audio.resample(NARROWBAND_RATE if self.is_narrowband else WIDEBAND_RATE)
        is_default_call = (self.band, self.telephone_codec) == (
            "telephone",
            DEFAULT_TELEPHONE_CODEC,
        )
        if self.band in _LOW_PASS_BANDS:
            audio = BandPass(0, self.edge_hz)(audio)
        elif is_default_call and not BandEdges.from_audio(audio).is_sharp:
            audio = CHANNELS["telephone"](audio)
        return audio.quantise()

    def build_channel(self, source: RecordingCondition, seed: int) -> Channel:
        """Return the channel that degrades audio of the condition `source` to this condition."""
        if self.is_recorded_channel:
            if not source.is_narrowband:
                return replace(self, telephone_codec=DEFAULT_TELEPHONE_CODEC).build_channel(
                    source, seed
                )
            target = replace(self, band=source.band, telephone_codec="")
            return target.build_channel(source, seed)
        stages: list[Transform] = []
        if self.noise and source.noise and self.noise.snr_db < source.noise.snr_db:
            missing_power = 10 ** (-self.noise.snr_db / 10) - 10 ** (-source.noise.snr_db / 10)
            stages.append(AddNoise(-10 * np.log10(missing_power), self.noise.slope_db, seed))
        if needs_filter := self.band == "telephone" and source.band != "telephone":
            stages += TELEPHONE_BAND
        if self.clipped_fraction > 3 * source.clipped_fraction:
            stages.append(ClipPeaks(self.clipped_fraction))
        if self.telephone_codec and (
            needs_filter or source.telephone_codec not in (self.telephone_codec, _UNKNOWN_CODEC)
        ):
            stages.append(_SIMULATED_CODECS[self.telephone_codec])
        if self.file_codec and self.file_codec != source.file_codec:
            stages.append(self.file_codec)
        return Channel(tuple(stages))

    def __str__(self) -> str:
        parts = [BANDS[self.band].title, self.telephone_codec, str(self.file_codec or "")]
        if self.noise:
            colour = _COLOURS[self.noise.quantise().slope_db]
            parts.append(f"{colour} noise at {self.noise.snr_db:.0f} dB SNR")
        if self.clipped_fraction:
            parts.append(f"{self.clipped_fraction:.1%} clipped")
        return ", ".join(filter(None, parts))


CLEAN_CONDITIONS = [RecordingCondition.from_band(band) for band in ("wide", "narrow", "telephone")]
"""The conditions in which the recipe stores its sets."""


def _measure_band(speech: Audio, is_lossy: bool) -> str:
    """Return a key of `BANDS` from the spectrum, whatever the sampling rate.

    A low-rate codec also attenuates the top of the band, so `is_lossy` requires sharp edges.
    """
    if not is_narrowband(speech):
        if has_energy_in_band(speech, 7200, 7500):
            return "wide"
        return "6500" if has_energy_in_band(speech, 5700, 6000) else "5000"
    if not has_energy_in_band(speech, 3050, 3350):
        return "2500"
    edges = BandEdges.from_audio(speech)
    is_call = edges.is_sharp if is_lossy else edges.is_telephone_band
    return "telephone" if is_call else "narrow"


def _measure_clipping(speech: Audio) -> float:
    """Return the fraction of samples near the peak level, which includes limited ones."""
    peak = max(float(abs(block).max()) for block in split_blocks(speech.samples))
    near_peak_count = sum(
        np.count_nonzero(abs(block) >= 0.85 * peak) for block in split_blocks(speech.samples)
    )
    return float(near_peak_count / len(speech.samples))
