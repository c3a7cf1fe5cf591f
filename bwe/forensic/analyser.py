"""From a loaded case file to the analysis of one speaker's speech."""

from dataclasses import dataclass, replace

import numpy as np

from bwe.audio import Audio
from bwe.embed.extractor import NoSpeechError
from bwe.errors import BweError, add_error_context
from bwe.forensic.analysis import EmbeddedSpeech, SpeechAnalysis
from bwe.forensic.condition import RecordingCondition
from bwe.forensic.embedder import Embedder
from bwe.forensic.plausibility import describe_implausible_speech
from bwe.forensic.recording import COMPARED, SHARED, LoadedFile, Recording
from bwe.forensic.sets import ClipSet
from bwe.forensic.speakers import SpeakerFinder, format_speakers, select_speakers
from bwe.forensic.speech import MIN_RATIO_SECONDS, MIN_SCORE_SECONDS, NO_SPEECH
from bwe.forensic.variants import SetVariant


@dataclass(frozen=True)
class FileOptions:
    """The examiner's options for one file.

    `channel` applies to narrowband audio only, unless `forces_channel`. `speaker_option` names the
    option that sets `speaker`, for messages.
    """

    channel: str = ""
    forces_channel: bool = False
    speaker: str = ""
    speaker_option: str = "--questioned-speaker LABEL"


@dataclass(frozen=True)
class Analyser:
    """`sets` are keyed by their name. `domain_set` is the user's adaptation set, if any."""

    embedder: Embedder
    speaker_finder: SpeakerFinder
    sets: dict[str, ClipSet]
    domain_set: ClipSet | None

    def analyse(self, loaded: LoadedFile, options: FileOptions, shared: np.ndarray) -> Recording:
        """Select one speaker's speech outside the seconds `shared`, then measure and embed it."""
        recording, speech = loaded.recording, loaded.speech.select_seconds(shared, invert=True)
        timeline = recording.timeline | {SHARED: loaded.speech.select_seconds(shared).to_seconds()}
        with add_error_context(recording.file):
            speakers = self.speaker_finder.find_speakers(
                recording.file, speech, recording.audio_channel
            )
            certain = [label for label, speaker in speakers.items() if speaker.is_certain]
            labels = options.speaker or ",".join(certain)
            speech = select_speakers(speech, speakers, labels)
        timeline |= {f"speaker {label}": speaker.turns for label, speaker in speakers.items()}
        recording = replace(recording, speakers=speakers)
        if len(certain) > 1 and not options.speaker:
            problem = (
                f"has {len(speakers)} speakers ({format_speakers(speakers)}); listen, and select "
                f"one with {options.speaker_option}, or give their turns in --rttm"
            )
            return replace(recording, timeline=timeline, problem=problem, needs_speaker=True)
        try:
            analysis = self._analyse_speech(loaded, speech.concatenate(), options)
        except NoSpeechError as error:
            return replace(recording, timeline=timeline, problem=str(error))
        self._require_not_in_sets(loaded, analysis)
        timeline[COMPARED] = speech.to_seconds()
        speaker = labels if speakers else ""
        return replace(recording, timeline=timeline, speaker=speaker, speech=analysis)

    def _analyse_speech(
        self, loaded: LoadedFile, speech: Audio, options: FileOptions
    ) -> SpeechAnalysis:
        seconds, problem = speech.duration_seconds, ""
        if seconds < MIN_SCORE_SECONDS:
            raise NoSpeechError(NO_SPEECH)
        if seconds < MIN_RATIO_SECONDS:
            problem = f"has {seconds:.1f} s of speech, and a ratio needs {MIN_RATIO_SECONDS} s"
        elif not loaded.is_synthetic:
            problem = describe_implausible_speech(speech, loaded.recording.rate)
        condition = RecordingCondition.measure(speech, loaded.recording.codec)
        if options.channel and (options.forces_channel or condition.is_narrowband):
            condition = condition.override_channel(options.channel)

        calibration = self.sets.get("calibration")
        segment_count = calibration.count_segments(seconds) if calibration else 1
        variants = [
            calibration.select_variant(matched, seconds) if calibration else SetVariant(matched)
            for matched in self._match_conditions(condition.quantise())
        ]
        embedded = {
            variant: EmbeddedSpeech.from_audio(speech, variant, segment_count, self.embedder)
            for variant in set(variants)
        }
        wideband, narrowband = (embedded[variant] for variant in variants)
        return SpeechAnalysis(
            seconds, condition, loaded.is_synthetic, problem, wideband, narrowband
        )

    def _match_conditions(self, condition: RecordingCondition) -> list[RecordingCondition]:
        """Return the conditions of the sets against a wideband file, and against a narrowband one.

        Handsets on one phone system measure as different bands and codecs. Simulating those
        differences would lower the set's scores, but not the case's, and overstate the ratios.
        """
        calibration = self.sets.get("calibration")
        if calibration and calibration.has_channel(condition):
            return [condition.to_recorded_channel()] * 2
        if condition.is_call and self.domain_set and self.domain_set.has_calls:
            return [condition.to_telephone_band()] * 2
        if calibration and condition.band == "narrow" and not condition.file_codec:
            return [condition, condition.to_telephone_band()]
        return [condition] * 2

    def _require_not_in_sets(self, loaded: LoadedFile, analysis: SpeechAnalysis) -> None:
        if analysis.problem:  # It gets no ratio, so no set is embedded for it.
            return
        embedded = analysis.against_narrowband
        for name in ("calibration", "validation"):
            clips = self.sets.get(name)
            if clips and (clip := clips.find_duplicate(embedded, loaded.hashes)):
                raise BweError(
                    f"{loaded.recording.file}: is in the {name} set ({clips.origin}), as {clip}; "
                    f"pass a set without the case's speakers as --{name}"
                )
