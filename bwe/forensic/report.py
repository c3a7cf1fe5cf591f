"""The case report: one HTML file with all that is needed to check a comparison."""

import datetime
import math
from importlib.metadata import version
from pathlib import Path

import numpy as np

from bwe.backend.scorer import SCORER_LABELS
from bwe.forensic.comparer import SET_NAMES, Comparer
from bwe.forensic.condition import BANDS
from bwe.forensic.notes import SYNTHETIC_WARNING, collect_notes, list_recordings
from bwe.forensic.plots import LN_10, plot_timeline, plot_validation
from bwe.forensic.recording import COMPARED, Recording
from bwe.forensic.result import Result
from bwe.models.locate import find_backend_directory, list_backend_files
from bwe.util.files import compute_digest, compute_sha256
from bwe.util.pages import write_page

_MAX_TIMELINES = 21
_RESULT_COLUMNS = "No.", "Known speaker", "log₁₀ LR", "Likelihood ratio", "LLR (ln)", "Score"
_FILE_COLUMNS = "File", "Length, s", "Net speech, s", "Rate, Hz"
_CONDITION_COLUMNS = "Band", "Codec", "SNR, dB", "Clipped", "Treatment"


def write_case_report(
    path: Path,
    comparer: Comparer,
    questioned: Recording,
    results: list[Result],
    *,
    command: str = "",
    case_id: str | None = None,
) -> None:
    """With no `case_id`, the case is named by its files' checksums."""
    recordings, labelled = list_recordings(questioned, results), _label_results(results)
    groups: dict[object, dict[str, Result]] = {}
    for label, result in labelled.items():
        if not result.parts and comparer.get_pairing(result):
            groups.setdefault(result.variants, {})[label] = result
    sets = [clips for name in SET_NAMES if (clips := comparer.sets.get(name))]
    now = datetime.datetime.now().astimezone()
    write_page(
        path,
        "forensic/case.html",
        warning=SYNTHETIC_WARNING if comparer.rater.is_synthetic else "",
        case_id=case_id or compute_digest([recording.sha256 for recording in recordings])[:12],
        created=f"{now:%Y-%m-%d %H:%M %Z}, by bwe {version('bwe')}",
        command=command,
        questioned=questioned,
        population=comparer.sets.get("calibration"),
        results=[_RESULT_COLUMNS, *(_format_result_row(*item) for item in labelled.items())],
        notes=collect_notes(comparer, questioned, results),
        timeline=plot_timeline(recordings[:_MAX_TIMELINES]),
        times=[("File", "Compared speech, s"), *map(_format_times, recordings)],
        omitted_timeline_count=len(recordings[_MAX_TIMELINES:]),
        has_rttm=bool(comparer.rttm),
        conditions=[
            _FILE_COLUMNS + _CONDITION_COLUMNS,
            *(_format_recording_row(comparer, recording) for recording in recordings),
        ],
        validations=[_build_validation_section(comparer, group) for group in groups.values()],
        system=(comparer.system or comparer.embedder.extractor.path).absolute().name,
        scoring=SCORER_LABELS[comparer.rater.backends.base_scorer.scorer_type],
        sets=[("Set", "From", "Size"), *((s.name, s.origin, s.describe()) for s in sets)],
        checksums=[
            ("File", "SHA-256"),
            *((recording.file, recording.sha256) for recording in recordings),
            *((file.name, compute_sha256(file)) for file in _list_system_files(comparer)),
        ],
    )


def _list_system_files(comparer: Comparer) -> list[Path]:
    embedder = comparer.embedder
    backend = find_backend_directory(comparer.system) if comparer.system else None
    files = [*embedder.extractor.list_files(), *(list_backend_files(backend) if backend else ())]
    files += embedder.extender.list_model_paths() if embedder.uses_extender else []
    return files + ([comparer.rttm] if comparer.rttm and comparer.rttm.is_file() else [])


def _label_results(results: list[Result]) -> dict[str, Result]:
    """Label the results by rank, and a directory's recordings as 1.1, 1.2 and so on."""
    labelled = {}
    for rank, result in enumerate(results, 1):
        labelled[str(rank)] = result
        labelled |= {f"{rank}.{index}": part for index, part in enumerate(result.parts, 1)}
    return labelled


def _format_result_row(label: str, result: Result) -> list[str]:
    score = "none" if result.score is None else f"{result.score:.2f}"
    if result.llr is None:
        return [label, result.reference.file, "none", f"withheld: {result.reason}", "none", score]
    ratio, hypothesis = float(f"{math.exp(abs(result.llr)):.2g}"), "H1" if result.llr > 0 else "H2"
    text = f"{ratio:,.10g} times, for {hypothesis}" if ratio > 1 else "1: neutral"
    text += " (bounded)" if result.bounded else ""
    text += "; see its note" if result.notes and not result.parts else ""
    log10, llr = f"{result.log10_lr:+.2f}", f"{result.llr:+.2f}"
    return [label, result.reference.file, log10, text, llr, score]


def _format_times(recording: Recording) -> tuple[str, str]:
    spans = recording.timeline.get(COMPARED, ())
    return recording.file, ", ".join(f"{start:.2f}–{end:.2f}" for start, end in spans) or "none"


def _format_recording_row(comparer: Comparer, recording: Recording) -> list[str]:
    speech, codec = recording.speech, recording.codec
    seconds = f"{speech.seconds:.1f}" if speech else "none compared"
    cells = [recording.file, f"{recording.seconds:.1f}", seconds, str(recording.rate)]
    if not speech:
        return cells + [""] * len(_CONDITION_COLUMNS)
    condition = speech.condition
    codecs = condition.telephone_codec, str(codec) if codec and not codec.is_telephone else ""
    return [
        *cells,
        BANDS[condition.band].title,
        ", ".join(filter(None, codecs)) or "none found",
        f"{condition.noise.snr_db:.0f}" if condition.noise else "",
        f"{condition.clipped_fraction:.1%}" if condition.quantise().clipped_fraction else "no",
        comparer.embedder.describe_treatment(condition) if condition.is_narrowband else "none",
    ]


def _build_validation_section(comparer: Comparer, results: dict[str, Result]) -> dict[str, object]:
    """Return the section on one pairing of conditions, which `results` share."""
    first = next(iter(results.values()))
    pairing = comparer.get_pairing(first)
    assert pairing
    assert first.variants
    validation, (low, high) = pairing.validation, pairing.calibration.bounds
    rows = {}
    for index, (variant, clips) in enumerate(zip(first.variants, pairing.clips, strict=True), 1):
        seconds = np.median(clips.seconds) * variant.averaged_count
        rows[f"Side {index}"] = (
            f"{variant}: {clips.describe()}, typically {seconds:.1f} s of speech"
        )
    source = (
        "folds of the calibration set" if validation.is_cross_validated else "the validation set"
    )
    rows |= {
        "Validated on": f"{source}: {validation.llrs.speaker_count} speakers",
        "Distinct same-speaker pairs": str(len(validation.target_llrs)),
        "Distinct different-speaker pairs": str(len(validation.nontarget_llrs)),
        "Cost": f"{validation}; minCllr {validation.metrics['min_cllr']:.2f}",
        "Same-speaker pairs that support H2": _format_misleading(-validation.target_llrs),
        "Different-speaker pairs that support H1": _format_misleading(validation.nontarget_llrs),
        "Bounds of log₁₀ LR": f"{low / LN_10:+.2f} to {high / LN_10:+.2f}",
    }
    if rise := pairing.calibration.shift * pairing.calibration.nontarget_deviation:
        rows["Allowance for the simulated channel"] = (
            f"a score that supports H1 is first lowered by {rise:.3f}, in the validation too"
        )
    if pairing.is_cross_fitted:
        rows["Shared speakers"] = "each score comes from a back end fitted without its speakers"
    plot = plot_validation(pairing, results)
    return {"title": first.band_names, "labels": list(results), "rows": rows, "plot": plot}


def _format_misleading(llrs: np.ndarray) -> str:
    return f"{np.mean(llrs > 0):.1%}; by more than 10 times, {np.mean(llrs > LN_10):.1%}"
