"""The notes that accompany a comparison's results."""

from bwe.forensic.comparer import Comparer
from bwe.forensic.condition import BANDS
from bwe.forensic.pairing import Pairing
from bwe.forensic.recording import COMPARED, ECHO, SHARED, Recording
from bwe.forensic.result import Result, format_pairing
from bwe.forensic.speakers import format_speakers
from bwe.forensic.variants import VariantPair

SYNTHETIC_WARNING = (
    "this system was trained on the demo's synthetic speakers, and is UNFIT FOR REAL SPEECH"
)
_MIN_RELIABLE_SPEAKERS = 12
_MIN_NOTED_SECONDS = 0.5


def list_recordings(questioned: Recording, results: list[Result]) -> list[Recording]:
    """Return every file of the case, the questioned one first."""
    references = (pair.reference for result in results for pair in result.pairs)
    return [questioned, *(r for r in references if isinstance(r, Recording))]


def collect_notes(comparer: Comparer, questioned: Recording, results: list[Result]) -> list[str]:
    """Return each note once: on the system, the files, the calibrations and the results."""
    recordings = list_recordings(questioned, results)
    notes = [SYNTHETIC_WARNING] if comparer.rater.is_synthetic else []
    notes += filter(None, [comparer.embedder.extractor.assumptions])
    notes += [f"{r.file}: {text}" for r in recordings for text in _list_file_notes(r)]
    conditions = [recording.speech.condition for recording in recordings if recording.speech]
    for band, (title, _) in list(BANDS.items())[1:]:
        if matching := [condition for condition in conditions if condition.band == band]:
            treatment = comparer.embedder.describe_treatment(matching[0])
            notes.append(f"{len(matching)} file(s) contain {title} audio: {treatment}")
    options, has_calls = comparer.options[0], any(c.is_narrowband for c in conditions)
    if options.channel and not options.forces_channel and conditions and not has_calls:
        notes.append(
            f"--channel {options.channel} applies to no file, since all are wideband; "
            "`--channel A,B` overrides the measured band"
        )
    pairs = [pair for result in results for pair in result.pairs]
    pairings = {p.variants: pairing for p in pairs if (pairing := comparer.get_pairing(p))}
    for variants, pairing in pairings.items():
        assert variants
        notes += _list_calibration_notes(comparer, variants, pairing)
    if not questioned.speech:
        return list(dict.fromkeys([*notes, f"{questioned.file}: {questioned.problem}"]))
    for result in results:
        for part in (result, *result.parts):
            notes += [f"{part.reference.file}: {text}" for text in _list_result_notes(part)]
    return list(dict.fromkeys(notes))


def _list_file_notes(recording: Recording) -> list[str]:
    notes = [f"only audio channel {recording.audio_channel} is used"] * bool(
        recording.audio_channel
    )
    for cause in (ECHO, SHARED):
        if (seconds := recording.sum_seconds(cause)) >= _MIN_NOTED_SECONDS:
            notes.append(f"{seconds:.1f} s of speech are excluded as {cause}")
    if recording.speaker:
        seconds = recording.sum_seconds(COMPARED)
        notes.append(f"only speaker {recording.speaker} is compared, on {seconds:.1f} s of speech")
        if len(speakers := recording.speakers) > 1:
            notes.append(f"has {format_speakers(speakers)}")
    return notes


def _list_result_notes(result: Result) -> list[str]:
    withheld = "gets no score" if result.score is None else "gets no LLR"
    return [*result.notes, f"{withheld}: {result.reason}"] if result.reason else [*result.notes]


def _list_calibration_notes(
    comparer: Comparer, variants: VariantPair, pairing: Pairing
) -> list[str]:
    clips, is_target = comparer.sets["calibration"], pairing.scores.is_target
    (low, high), speaker_count = pairing.calibration.bounds, pairing.scores.speaker_count
    notes = [
        f"{format_pairing(variants)} is calibrated on {is_target.sum()} same-speaker and "
        f"{(~is_target).sum()} different-speaker pairs of {speaker_count} speakers, which support "
        f"LLRs from {low:.2f} to {high:.2f}; on other speakers it gives {pairing.validation}"
    ]
    if pairing.calibration.shift:
        notes.append(
            "the calibration set's channel is simulated, so positive LLRs are lowered to allow for "
            "a real one; a set of calls like the case's needs no such allowance"
        )
    if pairing.clips[1].has_one_session:
        notes.append(
            "the calibration set has a single session for each speaker, which overstates the "
            "ratios; pass it as <speaker>/<session>/<clip>, or with a utt2session"
        )
    if speaker_count < _MIN_RELIABLE_SPEAKERS:
        notes.append(
            f"the calibration set has {speaker_count} speakers, too few to rely on its validation"
        )
    if comparer.rater.backends.has_case_channel(variants):
        notes.append("a set's calls stand for the case's channel, so no distortion was probed for")
    elif not clips.can_be_probed:
        cause = "has too few speakers" if clips.sources else "has no audio"
        notes.append(f"the calibration set {cause}, so no hidden distortion was probed for")
    for clip_set in comparer.sets.values():
        if keys := " ".join(clip_set.speechless_keys):
            notes.append(f"the {clip_set.name} set excludes these clips with no speech: {keys}")
    return notes
