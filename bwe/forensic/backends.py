"""Scorers, calibrations and screens for each pair of variants, fitted on first use."""

from dataclasses import dataclass, field

from bwe.backend.scorer import Scorer
from bwe.forensic.condition import RecordingCondition
from bwe.forensic.mismatch import SIMULATION_SHIFT
from bwe.forensic.pairing import AdaptedBackend, Pairing, SetPair
from bwe.forensic.screening import DistortionDetectors, PairScreen
from bwe.forensic.sets import ClipSet
from bwe.forensic.variants import ConditionNotCovered, SetVariant, VariantPair


@dataclass
class BackendCache:
    """`sets` are keyed by their name, and `base_scorer` is the system's unadapted back end."""

    base_scorer: Scorer
    sets: dict[str, ClipSet]
    domain_set: ClipSet | None
    """The user's adaptation set. The recipe's is training data, which clean pairs do not need."""
    _scorers: dict[VariantPair, Scorer] = field(default_factory=dict)
    _pairings: dict[VariantPair, Pairing | str] = field(default_factory=dict)
    _screens: dict[SetVariant, DistortionDetectors] = field(default_factory=dict)
    _shared_screens: dict[VariantPair, PairScreen] = field(default_factory=dict)

    def get_scorer(self, variants: VariantPair) -> Scorer:
        """Return the adapted back end, or `base_scorer` if the sets do not cover `variants`."""
        if variants not in self._scorers:
            try:
                self._scorers[variants] = self._build_backend(variants).fit_scorer()
            except ConditionNotCovered:
                self._scorers[variants] = self.base_scorer
        return self._scorers[variants]

    def get_pairing(self, variants: VariantPair) -> Pairing | str:
        """Return the calibration and its validation, or the reason why there is none."""
        if variants not in self._pairings:
            try:
                self._pairings[variants] = self._fit_pairing(variants)
            except ConditionNotCovered as error:
                self._pairings[variants] = str(error)
        return self._pairings[variants]

    def get_screen(self, variants: VariantPair) -> PairScreen | None:
        """Return the screen for unmeasured distortions, if the calibration set can be probed."""
        clips = self.sets["calibration"]
        if not clips.can_be_probed or self.has_case_channel(variants):
            return None
        if variants not in self._shared_screens:
            for variant in set(variants) - self._screens.keys():
                self._screens[variant] = DistortionDetectors.fit(
                    clips, variant, self.get_scorer((variant, variant))
                )
            enrol, test = (self._screens[variant] for variant in variants)
            self._shared_screens[variants] = PairScreen.fit(enrol, test, self.get_scorer(variants))
        return self._shared_screens[variants]

    def has_case_channel(self, variants: VariantPair) -> bool:
        """Return whether calls of a set stand for the pair's channel, so it is not probed."""
        is_recorded = all(variant.condition.is_recorded_channel for variant in variants)
        return is_recorded or self._adapts_to_calls(variants)

    def _adapts_to_calls(self, variants: VariantPair) -> bool:
        """Return whether `domain_set` has the channel of a pair that the calibration simulates."""
        has_calls = self.domain_set is not None and self.domain_set.has_calls
        return has_calls and all(map(_is_simulated_call, variants))

    def _fit_pairing(self, variants: VariantPair) -> Pairing:
        clips = self._embed_set("calibration", variants)
        assert clips
        backend = self._build_backend(variants)
        calls = backend.adaptation if self._adapts_to_calls(variants) else None
        shift = SIMULATION_SHIFT if all(map(_is_simulated_call, variants)) else 0
        return Pairing.fit(backend, clips, self._embed_set("validation", variants), calls, shift)

    def _embed_set(self, name: str, variants: VariantPair) -> SetPair | None:
        if name not in self.sets:
            return None
        embedded = {variant: self.sets[name].get_embeddings(variant) for variant in set(variants)}
        return embedded[variants[0]], embedded[variants[1]]

    def _build_backend(self, variants: VariantPair) -> AdaptedBackend:
        uncut = SetVariant(variants[0].condition), SetVariant(variants[1].condition)
        is_clean = set(uncut) == {SetVariant(RecordingCondition())}
        needs_adaptation = self.domain_set or not is_clean
        adaptation = self._embed_set("adaptation", uncut) if needs_adaptation else None
        return AdaptedBackend(self.base_scorer, adaptation, self._embed_set("reference", uncut))


def _is_simulated_call(variant: SetVariant) -> bool:
    return variant.condition.is_narrowband and not variant.condition.is_recorded_channel
